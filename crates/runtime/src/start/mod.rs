//! The flow of a start, which every way in shares:
//!
//! ```text
//! Container --read--> Requested --resolve--> Resolved --assign--> Assignment --activate--> GPUs
//!                     what it asks for       plus the host        plus GPUs and lease
//! ```
//!
//! No step changes what an earlier one has found. A way in differs only in the [`Caller`] that it
//! passes, and in where it stops: the shim writes the plan into `config.json` and leaves the last
//! step to its hook, and `explain` prints the plan. `deactivate` takes GPUs away again.

pub mod activate;
mod advice;
pub mod allocator;
mod assign;
pub mod caller;
mod cdi;
pub mod memory;
mod misread;
mod notices;
pub mod owner;
mod planning;
mod read;
mod resolve;
mod scheduler;
pub mod served;
mod stays_ended;
mod terms;
pub mod update;

// The ways in.
pub mod checkpoint;
pub mod failures;
pub mod hook;
pub mod restore;
pub mod shim;

pub use caller::Caller;
pub use read::read;

use crate::cdi::Edits;
use crate::config::Config;
use crate::driver::Host;
use crate::makes;
use crate::request::{Container, Hold, Request, Selection, Token};
use crate::share::lease::ledger::Lease;
use allocator::AllocatedBy;

/// Who is to get the GPUs.
pub enum Subject {
    Container(Box<Container>),
    /// A program on the host.
    Command {
        name: String,
        /// What a container must know to join its lease.
        secret: Option<Token>,
    },
}

pub struct Requested {
    subject: Subject,
    pub request: Request,
    pub config: Config,
    caller: Caller,
    allocated_by: AllocatedBy,
    /// All that the specs say of the CDI devices that it names.
    cdi: Edits,
}

pub struct Resolved {
    pub requested: Requested,
    pub host: Host,
    /// What the request comes to on this host: with the GPUs behind its CDI nodes, the counts that
    /// the config gives it, or the GPUs of its checkpoint.
    pub selection: Selection,
    /// Whether its count is what the config makes of `all`.
    has_default_count: bool,
    /// What its CDI devices give beyond GPUs and the driver.
    extras: Edits,
    /// The lease of the `rungpuctl run` that it joins.
    run: Option<Lease>,
}

pub struct Assignment {
    pub resolved: Resolved,
    /// The UUIDs of its GPUs and MIG devices.
    pub uuids: Vec<String>,
    pub lease: Option<Lease>,
}

impl Requested {
    pub fn for_container(
        container: &Container,
        request: Request,
        config: &Config,
        caller: Caller,
    ) -> Self {
        let allocated_by = AllocatedBy::for_container(container, config);
        Self::new(
            Subject::Container(container.clone().into()),
            request,
            config,
            caller,
            allocated_by,
        )
    }

    pub fn for_command(
        name: String,
        secret: Option<Token>,
        selection: Selection,
        config: &Config,
        caller: Caller,
    ) -> anyhow::Result<Self> {
        let allocated_by = AllocatedBy::for_command(config);
        let usual = match allocated_by.scheduled() {
            Some(scheduled) => scheduled.vendor(config),
            None => makes::first(config),
        };
        let (vendor, selection) = makes::for_list(selection, usual, config)?;
        let request = Request::new(vendor, selection);
        Ok(Self::new(Subject::Command { name, secret }, request, config, caller, allocated_by))
    }

    fn new(
        subject: Subject,
        mut request: Request,
        config: &Config,
        caller: Caller,
        allocated_by: AllocatedBy,
    ) -> Self {
        if let Subject::Container(container) = &subject
            && may_only_watch(container, &request.selection, config)
        {
            request.confine_to_watching(&config.policy);
        }
        let config = if caller.is_preview() { config.without_loading() } else { config.clone() };
        Self { subject, request, config, caller, allocated_by, cdi: Edits::default() }
    }

    pub fn container(&self) -> Option<&Container> {
        match &self.subject {
            Subject::Container(container) => Some(container),
            Subject::Command { .. } => None,
        }
    }
}

/// A monitor gets past every hold, quota and drain, and an image can call itself one. So it must
/// not be able to compute, unless someone other than the image has vouched for it.
fn may_only_watch(container: &Container, selection: &Selection, config: &Config) -> bool {
    let is_vouched_for = container.privileged
        || container.pod().is_some()
        || config.allocator.default_hold == Hold::Monitor;
    // One that joins a run holds its GPUs as the run does.
    selection.hold == Some(Hold::Monitor) && selection.lease.is_none() && !is_vouched_for
}

impl Resolved {
    /// How the GPUs are held. A container that joins a lease holds them as that lease does.
    pub fn hold(&self) -> anyhow::Result<Hold> {
        self.hold_under(&self.requested.config)
    }

    fn hold_under(&self, config: &Config) -> anyhow::Result<Hold> {
        match &self.run {
            Some(run) => Ok(run.hold()),
            None => self.requested.allocated_by.hold_for(&self.selection, config),
        }
    }
}
