//! Reading the ledger: which records are alive, and what they say.

use crate::config::{Allowance, Config};
use rungpu_linux::user;
use std::time::Duration;

use anyhow::Result;
use rungpu_linux::life::Liveness;

use super::dir::Ledger;
use super::name::{Name, Phase};
use super::record::Record;
use super::role::Role;
use crate::driver::Host;
use crate::gpu::{Device, Minor};
use crate::request::{Hold, Token};
use crate::share::lease::owner::Owner;
use crate::share::lease::rules::{Claimant, Restrictions, STUCK_AFTER, Stage, Unit};
use crate::state::LEASES;

/// How often a lease is followed from one record to the next during one reading. A member of the
/// group could otherwise keep a reader going for ever.
const MAX_HANDOVERS: usize = 16;

/// A holder or a waiter that is, or may be, alive.
pub struct Entry {
    pub name: Name,
    /// The user whose file it is.
    pub uid: u32,
    pub owner: Owner,
    /// Or why it cannot be read.
    pub record: Result<Record>,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    /// Stopped by a signal, such as Ctrl-Z.
    Stopped,
    /// Its main process is gone or has been killed, but not all of it has ended.
    Ending,
    /// It has been ending for this long, which is too long to wait for.
    Stuck(Duration),
    /// Its record cannot be read.
    Damaged,
}

impl State {
    /// The same, apart from how long it has been so.
    pub fn is_like(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

impl Ledger {
    /// All holders, the oldest first, and then the waiters in their order of arrival.
    pub fn everyone(&self) -> Result<Vec<Entry>> {
        let mut entries = self.entries(|_| true)?;
        entries.sort_by_cached_key(|entry| {
            let began = entry.record().map(|record| record.terms.began);
            (entry.name.arrival().time, began, entry.token())
        });
        self.tidy();
        Ok(entries)
    }

    /// The living records of all that do not wait.
    pub fn holders(&self) -> Result<Vec<Entry>> {
        self.entries(|name| !name.is_waiting())
    }

    /// The living records with these names, one for each lease.
    ///
    /// A lease that passes to another life gets a new record, and then loses its old one. So where
    /// a listed record is gone, the lease may well be there under a name that was not listed.
    pub fn entries(&self, is_wanted: impl Fn(&Name) -> bool) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut unread = self.list()?;
        unread.retain(is_wanted);
        for _ in 0..MAX_HANDOVERS {
            let mut gone = Vec::new();
            for name in unread {
                match self.examine(name.clone()) {
                    Some(entry) => entries.push(entry),
                    None if name.is_waiting() => {}
                    None => gone.push(name),
                }
            }
            if gone.is_empty() {
                break;
            }
            unread = self.list()?;
            unread.retain(|name| gone.iter().any(|old| name.succeeds(old)));
        }
        // For a moment it has both records, and the later one counts.
        entries.sort_by_key(|entry| (entry.token(), entry.uid, std::cmp::Reverse(entry.phase())));
        entries.dedup_by_key(|entry| (entry.token(), entry.uid));
        Ok(entries)
    }

    /// `None` if the record is gone or its life has ended, in which case it is removed.
    pub fn examine(&self, name: Name) -> Option<Entry> {
        let (uid, record) = self.read(&name)?;
        let Some(state) = self.state_of(&name, &record) else {
            self.retire(&name);
            return None;
        };
        let stated_owner = record.as_ref().ok().map(|record| &record.terms.owner);
        Some(Entry { owner: Owner::of_file(uid, stated_owner), state, name, uid, record })
    }

    /// `None` if it has ended.
    fn state_of(&self, name: &Name, record: &Result<Record>) -> Option<State> {
        match record.as_ref().map(|record| record.life.liveness()) {
            Ok(Liveness::Running) => Some(State::Running),
            Ok(Liveness::Stopped) => Some(State::Stopped),
            Ok(Liveness::Ended) => None,
            // A waiter holds nothing, so nothing is lost with its record.
            _ if name.is_waiting() => None,
            // No process of an outside job is its main one.
            Ok(Liveness::Ending) if record.as_ref().is_ok_and(|it| it.role == Role::Outside) => {
                Some(State::Running)
            }
            Ok(Liveness::Ending) => match self.note_ending(name) {
                long if long >= STUCK_AFTER => Some(State::Stuck(long)),
                _ => Some(State::Ending),
            },
            Err(_) => Some(State::Damaged),
        }
    }
}

impl Entry {
    pub fn token(&self) -> Token {
        self.name.token
    }

    /// What root remembers it by. A member can write a record with anybody's token.
    pub fn key(&self) -> String {
        format!("{} {}", self.token(), self.uid)
    }

    /// The id of its job. A damaged record is a job by itself.
    pub fn job_id(&self) -> Token {
        self.record().map_or(self.token(), |record| record.job)
    }

    pub fn hold(&self) -> Hold {
        self.name.hold
    }

    pub fn phase(&self) -> Phase {
        self.name.phase
    }

    pub fn is_waiting(&self) -> bool {
        self.name.is_waiting()
    }

    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref().ok()
    }

    pub fn label(&self) -> &str {
        self.record().map_or("an unknown holder", |record| &record.label)
    }

    pub fn container_id(&self) -> Option<&str> {
        self.record()?.id.as_deref()
    }

    pub fn path(&self) -> String {
        format!("{LEASES}/{}", self.name)
    }

    pub fn is_run(&self) -> bool {
        self.record().is_some_and(Record::is_run)
    }

    pub fn is_container(&self) -> bool {
        self.record().is_some_and(|record| record.role.is_container())
    }

    pub fn is_attached(&self) -> bool {
        // Only root attaches. A member could otherwise say so to be spared at a limit.
        self.uid == 0 && self.record().is_some_and(|record| record.role.is_attached())
    }

    pub fn slurm_job(&self) -> Option<u32> {
        self.record()?.terms.slurm_job
    }

    /// The UUIDs of what it has or wants.
    pub fn devices(&self) -> &[String] {
        self.record().map_or(&[], |record| &record.devices)
    }

    /// What it has or wants. Of a damaged record only the name is known, which has whole GPUs.
    pub fn units(&self) -> Vec<Unit> {
        match self.record() {
            Some(record) => record.units.clone(),
            None => self.name.minors.iter().map(|&minor| Unit { minor, mig: None }).collect(),
        }
    }

    /// Whether it has or wants this very device, rather than its GPU or a part of it.
    pub fn names(&self, device: &Device) -> bool {
        self.units().contains(&Unit::of(device))
    }

    /// Whether it has or wants this device, its GPU or a part of it.
    pub fn overlaps(&self, device: &Device) -> bool {
        self.units().iter().any(|unit| unit.overlaps(&Unit::of(device)))
    }

    /// Whether it is root's record of processes that compute without a lease.
    pub fn is_outside(&self) -> bool {
        let is_roots = || self.uid == 0 || user::is_unmapped(self.uid);
        self.record().is_some_and(|record| record.role == Role::Outside) && is_roots()
    }

    /// Whether it is a monitor. An outside job blocks nobody either, but it computes.
    pub fn is_monitor(&self) -> bool {
        self.hold() == Hold::Monitor && !self.is_outside()
    }

    /// Whether the config has limits end it. They end no process of root's or of a system account's that has no lease.
    fn is_under_limits(&self, config: &Config) -> bool {
        !self.is_outside()
            || config.allocator.limit_outside && self.outside_user().is_none_or(user::is_a_persons)
    }

    /// The user whose processes an outside job is.
    pub fn outside_user(&self) -> Option<u32> {
        self.record().filter(|_| self.is_outside())?.terms.outside_user
    }

    /// The quota that limits its time.
    pub fn allowance(&self, config: &Config) -> Allowance {
        if self.is_under_limits(config) {
            self.owner.allowance(config)
        } else {
            Allowance::default()
        }
    }

    /// What a listing calls its hold.
    pub fn hold_name(&self) -> &'static str {
        if self.is_outside() { "outside" } else { self.hold().name() }
    }

    pub fn has_part_of(&self, gpu: Minor) -> bool {
        self.name.minors.contains(&gpu.0)
    }

    /// The token under which its GPUs were granted: that of the run that it joined, or its own.
    pub fn grant(&self) -> Token {
        self.record().map_or(self.token(), |record| record.grant(self.token()))
    }

    /// As [`Self::claimant`], with the GPUs that have been opened to a waiter since it last looked.
    /// Otherwise they would go to whichever waiter happens to look first.
    pub fn claimant_under(&self, restrictions: &Restrictions, host: &Host) -> Claimant {
        let mut claimant = self.claimant();
        let Some(record) = self.record().filter(|_| self.is_waiting()) else { return claimant };
        let time = record.terms.time.map(Duration::from_secs);
        for device in record.terms.kept_from.iter().filter_map(|uuid| host.device(uuid)) {
            if restrictions.admits(&device, &self.owner, time) {
                claimant.units.push(Unit::of(&device));
            }
        }
        if record.wants_all {
            claimant.stage = Stage::Waiting(claimant.units.len().max(record.count));
        }
        claimant
    }

    pub fn claimant(&self) -> Claimant {
        let record = self.record();
        let stage = match record {
            Some(record) if self.is_waiting() => Stage::Waiting(record.count),
            _ if self.state == State::Ending => Stage::Ending,
            _ => Stage::Holding,
        };
        Claimant {
            hold: self.hold(),
            units: self.units(),
            reserved: Vec::new(),
            stage,
            share: record.and_then(|record| record.terms.share),
            owner: self.owner.key(),
            weight: record.map_or(0, Record::weight),
            max_gpus: record.and_then(|record| record.terms.max_gpus),
            grant: self.grant(),
            arrival: self.name.arrival(),
            is_overdue: self.name.is_overdue,
        }
    }
}
