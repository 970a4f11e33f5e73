//! A lease or a waiter, with what is shown of it.

use std::time::Duration;

use rungpu_linux::mountinfo;
use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::{Device, Minor};
use rungpu_runtime::makes::nvidia::libraries;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::{Entry, Phase, Record, State};
use rungpu_runtime::share::lease::limits::{Limit, Limiter, Limits};
use rungpu_runtime::share::lease::line_up::InLine;
use rungpu_runtime::share::lease::rules::{Turn, Unit};

use super::Facts;
use super::states::LeaseState;

pub struct Listed<'a> {
    pub entry: &'a Entry,
    /// Its limits and its idle time are those of this job as a whole.
    pub job: Job<'a>,
    /// The GPUs at which it is shown. A run is not shown at those that its containers have.
    pub uuids: Vec<String>,
    units: Vec<Unit>,
    pub limits: Limits,
    pub idle: Option<Duration>,
    /// The limit that its idleness is using up.
    idle_limit: Option<Limit>,
    /// The most bytes that it uses on one of its GPUs, if the driver says.
    pub memory_used: Option<u64>,
    /// `None` for a holder.
    pub turn: Option<Turn>,
    pub served_within: Option<Duration>,
}

impl<'a> Listed<'a> {
    /// What keeps a waiter from its turn, as the JSON of `status` has it.
    pub fn waits_for(&self) -> &'static str {
        match self.turn {
            Some(Turn::OverQuota) => "quota",
            Some(Turn::ShutOut) => "drain",
            _ => "gpus",
        }
    }

    pub(super) fn holders_of(job: &Job<'a>, limiter: &Limiter, facts: &Facts) -> Vec<Self> {
        let limits = limiter.limits_of(job);
        let containers = Vec::from_iter(job.leases().filter(|lease| lease.is_container()));
        let mut holders = Vec::new();
        for entry in job.leases() {
            let mut holder = Self::new(entry, job.clone(), limits.clone());
            if entry.is_run() && !containers.is_empty() {
                holder
                    .uuids
                    .retain(|uuid| containers.iter().all(|it| !it.devices().contains(uuid)));
                holder.units.retain(|unit| containers.iter().all(|it| !it.units().contains(unit)));
                if holder.uuids.is_empty() {
                    continue;
                }
            }
            if let Some(since) = facts.activity.idle_since(job) {
                holder.idle = Some(facts.activity.idle_time(limiter.idle_start(job, since)));
                holder.idle_limit = limiter.idle_limit(job, since);
            }
            let own = facts.host.devices().filter(|device| holder.names(device));
            holder.memory_used = own.filter_map(|device| memory_used(job, &device)).max();
            holders.push(holder);
        }
        holders
    }

    pub(super) fn waiter(
        InLine { entry, turn, served_within }: InLine<'a>,
        limiter: &Limiter,
    ) -> Self {
        let job = Job::of_one(entry);
        let limits = limiter.limits_of_waiter(entry);
        Self { turn: Some(turn), served_within, ..Self::new(entry, job, limits) }
    }

    fn new(entry: &'a Entry, job: Job<'a>, limits: Limits) -> Self {
        Self {
            entry,
            job,
            uuids: entry.devices().to_vec(),
            units: entry.units(),
            limits,
            idle: None,
            idle_limit: None,
            memory_used: None,
            turn: None,
            served_within: None,
        }
    }

    /// Whether it has or wants this very device, rather than its GPU or a part of it.
    pub fn names(&self, device: &Device) -> bool {
        self.units.contains(&Unit::of(device))
    }

    pub fn overlaps(&self, device: &Device) -> bool {
        self.units.iter().any(|unit| unit.overlaps(&Unit::of(device)))
    }

    pub fn has_part_of(&self, gpu: Minor) -> bool {
        self.units.iter().any(|unit| unit.minor == gpu.0)
    }

    pub fn age(&self) -> Option<Duration> {
        self.entry.record().map(Record::age)
    }

    pub fn share(&self) -> Option<u64> {
        self.entry.record()?.terms.share
    }

    pub fn is_over_share(&self) -> bool {
        self.memory_used.zip(self.share()).is_some_and(|(used, share)| used > share)
    }

    pub fn time_limit(&self) -> Option<&Limit> {
        self.limits.time_of(self.entry)
    }

    /// A waiter's time has not begun.
    pub fn time_left(&self) -> Option<Duration> {
        if self.entry.is_waiting() { None } else { self.time_limit().map(|limit| limit.left) }
    }

    /// The limit that it reaches first, if it stays as idle as it is.
    pub fn first_limit(&self) -> Option<&Limit> {
        self.time_limit().into_iter().chain(&self.idle_limit).min_by_key(|limit| limit.left)
    }

    /// The first limit that it has been warned of, and what it was told.
    pub fn warning(&self) -> Option<(&Limit, &str)> {
        let limits = self.limits.times.iter().chain(&self.idle_limit);
        let warned =
            limits.filter_map(|limit| Some((limit, limit.warning.as_ref()?.text.as_str())));
        warned.min_by_key(|(limit, _)| limit.left)
    }

    pub fn state(&self) -> LeaseState {
        match (self.entry.state, self.entry.phase()) {
            (State::Damaged, _) => LeaseState::Damaged,
            (State::Stuck(_), _) => LeaseState::Stuck,
            (State::Ending, _) => LeaseState::Ending,
            (State::Stopped, Phase::Waiting { .. }) => LeaseState::Stopped,
            (_, Phase::Waiting { .. }) => LeaseState::Waiting,
            (_, Phase::Starting { .. }) => LeaseState::Starting,
            (_, Phase::Held { .. }) => LeaseState::Running,
        }
    }

    /// The driver's files that are mounted in its container now. The driver may have been upgraded
    /// since.
    pub fn driver_files(&self, host: &Host) -> Vec<String> {
        let container = self.entry.record().filter(|record| record.role.is_container());
        let Some(record) = container else { return Vec::new() };
        let Some(pid) = record.life.pid() else { return Vec::new() };
        let is_drivers = |mount: &mountinfo::Mount| {
            let name = mount.root.file_name().unwrap_or_default();
            libraries::looks_like_one(name.as_encoded_bytes())
                || host.files.iter().any(|file| file.path.file_name() == Some(name))
        };
        let mounts = mountinfo::of(pid).into_iter().filter(is_drivers);
        mounts.map(|mount| mount.point.display().to_string()).collect()
    }
}

fn memory_used(job: &Job, device: &Device) -> Option<u64> {
    let own = device.usage().processes.iter().filter(|process| job.includes(process.pid));
    own.filter_map(|process| process.memory).reduce(u64::saturating_add)
}
