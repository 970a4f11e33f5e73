//! Who holds which GPU.
//!
//! A lease is a file that lists its holder's processes, and perhaps their cgroup. We call that list
//! the holder's life. The lease has ended when all of them are gone, whether or not the file is. So
//! nothing needs to run when a container stops, and nothing leaks when a start is killed.

mod cgroup;
mod choice;
mod decide;
mod ledger;
mod life;
mod name;
mod refusal;
mod survey;
mod ticket;

use anyhow::{Context, Result, ensure};

pub use decide::{Policy, Want};
pub use ledger::{DIR, Ledger};
pub use life::{Life, State};
pub use name::Phase;
pub use refusal::{Refusal, short};
pub use survey::{Entry, everyone};
pub use ticket::{Ticket, Waiting};

use crate::request::{Hold, Token};
use ledger::Record;
use name::Name;

/// Who a lease is for.
pub struct Holder {
    /// The name that its user knows it by.
    pub label: String,
    /// The container's id. A command on the host has none.
    pub id: Option<String>,
    pub life: Life,
    /// The phase that its lease begins in. `None` if it only wants to know what it would get.
    pub phase: Option<Phase>,
}

/// A lease that this process has taken or found. Dropping this does not end it.
pub struct Lease {
    ledger: Ledger,
    name: Name,
    record: Record,
}

impl Lease {
    /// The living lease of this name.
    fn find(token: Token) -> Result<Option<Self>> {
        let ledger = Ledger::open()?;
        let names =
            ledger.list()?.into_iter().filter(|name| name.token == token && !name.is_waiting());
        let living = names
            .filter_map(|name| survey::examine(&ledger, name))
            .find(|entry| entry.record.is_ok());
        Ok(living
            .and_then(|entry| Some(Self { name: entry.name, record: entry.record.ok()?, ledger })))
    }

    /// Moves the lease that the shim took to the container.
    pub fn adopt(token: Token, life: Life) -> Result<()> {
        let lease =
            Self::find(token)?.filter(|lease| matches!(lease.name.phase, Phase::Reserved { .. }));
        let mut lease = lease.context(
            "the GPUs in config.json were granted to an earlier start; run this bundle through \
             rungpu, which takes them out again",
        )?;
        lease.pass_to(life)
    }

    /// The lease of a `rungpuctl run`, for a container to join.
    pub fn of_run(token: Token) -> Result<Self> {
        Self::find(token)?.filter(|lease| lease.record.is_run).with_context(|| {
            format!(
                "RUNGPU_LEASE names {token}, but no `rungpuctl run` holds that (see `rungpuctl \
                 status`)"
            )
        })
    }

    /// Gives `holder` a lease of its own on all of this one's GPUs, so that they stay held until
    /// both have ended.
    pub fn join(self, holder: &Holder, want: &Want) -> Result<Option<Self>> {
        let Some(phase) = holder.phase else { return Ok(None) };
        let name = Name::new(self.name.hold, phase, &self.record.units)?;
        let (devices, units) = (self.record.devices.clone(), self.record.units.clone());
        let count = want.count.unwrap_or(devices.len());
        let record = Record { devices, units, count, ..Record::new(holder, want, &[]) };
        self.ledger.require_access()?;
        ticket::wait_for_bundle(&self.ledger, &name)?;
        self.ledger.write(&name, &record)?;
        // Whoever finds that lease ended from now on also finds ours.
        ensure!(
            Self::find(self.name.token)?.is_some(),
            "the `rungpuctl run` of RUNGPU_LEASE has ended; keep it running until the container \
             has started"
        );
        Ok(Some(Self { name, record, ..self }))
    }

    /// Binds the lease to another life. The old record goes only once the new one is there.
    pub fn pass_to(&mut self, life: Life) -> Result<()> {
        let old = self.name.clone();
        self.name.phase = old.phase.next();
        self.record.life = life;
        self.ledger.write(&self.name, &self.record)?;
        self.ledger.remove(&old);
        Ok(())
    }

    /// For a container that lives on although it never got its GPUs.
    pub fn release(self) {
        self.ledger.retire(&self.name);
    }

    pub fn hold(&self) -> Hold {
        self.name.hold
    }

    pub fn token(&self) -> Token {
        self.name.token
    }

    /// The UUIDs of its GPUs.
    pub fn devices(&self) -> &[String] {
        &self.record.devices
    }
}
