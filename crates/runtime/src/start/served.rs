//! Finding a running container again, for `attach`, `detach` and checkpoints. Only root's records
//! are believed.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rungpu_linux::life::Life;

use crate::share::lease::ledger::ended::End;
use crate::share::lease::ledger::{Entry, Lease, Ledger, Phase, Record, containers};
use crate::share::lease::naming::{self, Names};
use crate::share::lease::{Owner, job};
use crate::text::Quoted;

/// A running container of root's that we have given the driver to.
pub struct Served {
    /// The one of its records that the others were added to.
    record: Record,
    pub owner: Owner,
    pub leases: Vec<Lease>,
}

impl Served {
    /// The one with this name, or else with an id that begins so.
    pub fn named(name: &str) -> Result<Self> {
        let ledger = Ledger::open()?;
        let entries = roots_containers(&ledger)?;
        let (named, _) = naming::best(&entries, |entry| Names::of(entry).matches(name));
        let lives = named.iter().filter_map(|entry| Some(entry.record()?.life.fingerprint()));
        let lives = Vec::from_iter(BTreeSet::from_iter(lives));
        let shown = Quoted(name);
        if lives.len() > 1 {
            bail!("{} containers have the name or id {shown}; give more of the id", lives.len());
        }
        let is_meant = |record: &Record| lives.contains(&record.life.fingerprint());
        match Self::among(&ledger, &entries, is_meant) {
            Some(served) => Ok(served),
            None => bail!(
                "rungpu has not given the driver to a running container of root's with the name or \
                 id {shown}; name one that it did not start with --pid. A rootless container \
                 cannot be changed, since nothing filters its devices"
            ),
        }
    }

    /// The one whose record passes this test.
    pub fn find(is_meant: impl Fn(&Record) -> bool) -> Result<Option<Self>> {
        let ledger = Ledger::open()?;
        Ok(Self::among(&ledger, &roots_containers(&ledger)?, is_meant))
    }

    pub fn with_life(life: &Life) -> Result<Option<Self>> {
        Self::find(|record| record.life.is_same_as(life))
    }

    /// The UUIDs of all that the container with this life holds.
    pub fn devices_of(life: &Life) -> Result<Vec<String>> {
        Ok(Self::with_life(life)?.map(|served| served.devices()).unwrap_or_default())
    }

    fn among(
        ledger: &Ledger,
        entries: &[Entry],
        is_meant: impl Fn(&Record) -> bool,
    ) -> Option<Self> {
        let meant = entries.iter().filter(|entry| entry.record().is_some_and(&is_meant));
        let container = job::jobs(meant).into_iter().next()?;
        let with_gpus = container.leases().filter(|entry| !entry.devices().is_empty());
        Some(Self {
            record: container.main().record()?.clone(),
            owner: container.owner().clone(),
            leases: with_gpus.filter_map(|entry| Lease::of(ledger, entry)).collect(),
        })
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The UUIDs of all that it holds.
    pub fn devices(&self) -> Vec<String> {
        let all = BTreeSet::from_iter(self.leases.iter().flat_map(Lease::devices));
        all.into_iter().cloned().collect()
    }

    /// Shrinks its leases by these devices, and keeps it findable.
    pub fn give_back(self, uuids: &[String], end: End) -> Result<()> {
        containers::remember(&self.record);
        for lease in self.leases {
            lease.give_back(uuids, end)?;
        }
        Ok(())
    }
}

fn roots_containers(ledger: &Ledger) -> Result<Vec<Entry>> {
    let mut entries = ledger.entries(|name| matches!(name.phase, Phase::Held { .. }))?;
    entries.retain(|entry| entry.uid == 0 && entry.is_container());
    entries.extend(containers::read_all());
    Ok(entries)
}
