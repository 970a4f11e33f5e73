//! A lease that this process has taken or found, and the ways in which it can change.

use anyhow::{Result, bail, ensure};
use rungpu_linux::life::Life;

use super::dir::Ledger;
use super::ended::End;
use super::entry::Entry;
use super::name::{self, Name, Phase};
use super::record::{Draft, Record, Terms};
use crate::gpu::{Device, Minor};
use crate::request::{Hold, LeaseKey, Token};
use crate::share::lease::owner::Owner;
use crate::text::cut;

/// Dropping this does not end the lease.
pub struct Lease {
    ledger: Ledger,
    name: Name,
    record: Record,
}

impl Lease {
    /// For a record that has been written under this name.
    pub fn new(ledger: &Ledger, name: Name, record: Record) -> Self {
        Self { ledger: ledger.clone(), name, record }
    }

    /// Its owner is the one that counts, whatever the record says.
    pub fn of(ledger: &Ledger, entry: &Entry) -> Option<Self> {
        let mut record = entry.record()?.clone();
        record.terms.owner = entry.owner.clone();
        Some(Self::new(ledger, entry.name.clone(), record))
    }

    /// The lease that the shim took for the container with this life.
    pub fn of_shim(token: Token, container: &Life) -> Result<Self> {
        let ledger = Ledger::open()?;
        let us = rustix::process::geteuid().as_raw();
        for entry in holders_with(&ledger, token)? {
            // Anyone in the group can write a record with the same token.
            let Some(lease) = Self::of(&ledger, &entry).filter(|_| entry.uid == us) else {
                continue;
            };
            if lease.is_starting() || lease.record.life.is_same_as(container) {
                return Ok(lease);
            }
        }
        bail!(
            "the GPUs in config.json were granted to an earlier start; run this bundle through \
             rungpu, which takes them out again"
        )
    }

    /// The lease of a `rungpuctl run`, for a container to join. `None` if it has ended.
    pub fn of_run(key: &LeaseKey) -> Result<Option<Self>> {
        let ledger = Ledger::open()?;
        let mut found = None;
        for entry in holders_with(&ledger, key.token)?.iter().filter(|entry| entry.is_run()) {
            found = Self::of(&ledger, entry);
            ensure!(
                found.iter().all(|run| key.opens(run.terms().secret.as_deref())),
                "RUNGPU_LEASE lacks the secret of that lease; pass on the whole value that \
                 `rungpuctl run` sets"
            );
        }
        Ok(found)
    }

    /// The record for a container that joins this run with these of its devices.
    pub fn record_for_joining(&self, container: &Draft, devices: &[Device]) -> Record {
        let mut record =
            self.record.with_devices(|uuid| devices.iter().any(|device| device.uuid() == uuid));
        record.label = cut(&container.label, 128);
        record.id = container.id.clone();
        record.life = container.life.clone();
        record.job = self.token();
        record.role = container.role;
        record.wants_all = false;
        let terms = &mut record.terms;
        terms.secret = None;
        terms.slurm_job = container.terms.slurm_job;
        terms.origin = container.terms.origin.clone();
        terms.time = terms.time.into_iter().chain(container.terms.time).min();
        record
    }

    pub fn has_ended(&self) -> Result<bool> {
        Ok(holders_with(&self.ledger, self.token())?.is_empty())
    }

    /// Whether it is still the shim's, which is creating the container.
    fn is_starting(&self) -> bool {
        matches!(self.name.phase, Phase::Starting { .. })
    }

    /// Binds the lease to another life.
    pub fn pass_to(&mut self, life: Life) -> Result<()> {
        let mut record = self.record.clone();
        record.life = life;
        self.replace(record)
    }

    pub fn change_terms(&mut self, change: impl FnOnce(&mut Terms)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record.terms);
        self.replace(record)
    }

    /// Records never change, so this writes the next one. The old goes only once that is there.
    fn replace(&mut self, record: Record) -> Result<()> {
        let name = self.write_next(self.token(), &record)?;
        self.ledger.remove(&self.name);
        self.name = name;
        self.record = record;
        Ok(())
    }

    fn write_next(&self, token: Token, record: &Record) -> Result<Name> {
        let name = Name::new(token, self.hold(), self.name.phase.next(), &record.units);
        self.ledger.write(&name, record)?;
        Ok(name)
    }

    /// Gives back those of its devices that have these UUIDs.
    pub fn give_back(mut self, uuids: &[String], end: End) -> Result<()> {
        let kept = self.record.with_devices(|uuid| !uuids.contains(uuid));
        let mut given_back = self.record.with_devices(|uuid| uuids.contains(uuid));
        if given_back.devices.is_empty() {
            return Ok(());
        }
        if kept.devices.is_empty() {
            self.end_as(&self.name, end);
            return Ok(());
        }
        // For the history they become a lease of their own in the same job, which ends at once.
        given_back.terms.waited = 0;
        let token = name::new_token(&self.owner(), self.terms().share.is_some())?;
        let given_back = self.write_next(token, &given_back)?;
        let replaced = self.replace(kept);
        if replaced.is_ok() {
            self.end_as(&given_back, end);
        } else {
            self.ledger.remove(&given_back);
        }
        replaced
    }

    fn end_as(&self, name: &Name, end: End) {
        end.note_for(name.token, rustix::process::geteuid().as_raw());
        self.ledger.retire(name);
    }

    /// Ends it, although its holder lives on.
    pub fn release(self) {
        self.ledger.retire(&self.name);
    }

    pub fn token(&self) -> Token {
        self.name.token
    }

    /// The token under which its GPUs were granted: that of the run that it joined, or its own.
    pub fn grant(&self) -> Token {
        self.record.grant(self.token())
    }

    pub fn label(&self) -> &str {
        &self.record.label
    }

    pub fn hold(&self) -> Hold {
        self.name.hold
    }

    pub fn owner(&self) -> Owner {
        self.terms().owner.clone()
    }

    pub fn life(&self) -> &Life {
        &self.record.life
    }

    pub fn terms(&self) -> &Terms {
        &self.record.terms
    }

    /// The UUIDs of its GPUs.
    pub fn devices(&self) -> &[String] {
        &self.record.devices
    }

    /// The GPUs of those of its devices that have these UUIDs.
    pub fn minors_of(&self, uuids: &[String]) -> Vec<Minor> {
        let units = self.record.with_devices(|uuid| uuids.contains(uuid)).units;
        units.iter().map(|unit| Minor(unit.minor)).collect()
    }
}

fn holders_with(ledger: &Ledger, token: Token) -> Result<Vec<Entry>> {
    ledger.entries(|name| name.token == token && !name.is_waiting())
}
