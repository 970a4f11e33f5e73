//! How long a job may run, and how long it may be idle. The quotas are the config's of today.

use std::collections::BTreeMap;
use std::time::Duration;

use super::job::{self, Job};
use super::ledger::extensions::{self, Extension};
use super::ledger::{Entry, Record};
use super::owner::Owner;
use super::rules::{Claimant, Restrictions, Tenant, Turn, Unit, forecast, line_up};
use crate::config::Config;
use crate::driver::Host;
use crate::request::{Hold, Token};

/// A job past its limit goes on until the timer next runs `enforce`.
const TIMER_PERIOD: Duration = Duration::from_secs(60);

/// All that limits follow from, beside the job itself.
pub struct Limiter<'a> {
    config: &'a Config,
    restrictions: &'a Restrictions,
    pub extensions: Vec<Extension>,
}

#[derive(Clone, Default)]
pub struct Limits {
    /// The one that runs out first is the first.
    pub times: Vec<TimeLimit>,
    pub idle: Option<Duration>,
    /// How long ago root extended the job, which restarted its idle time.
    idle_restart: Option<Duration>,
}

#[derive(Clone)]
pub struct TimeLimit {
    pub allowed: Duration,
    pub used: Duration,
    pub source: Source,
    pub outcome: Outcome,
}

/// A waiter at its place in the queue.
pub struct InLine<'a> {
    pub entry: &'a Entry,
    pub turn: Turn,
    /// By when it is served at the latest, where the limits of those ahead say so.
    pub served_within: Option<Duration>,
}

/// Who has set a limit.
#[derive(Clone, PartialEq)]
pub enum Source {
    /// The job itself, or the `attach` that gave it the GPUs.
    Asked,
    Quota,
    /// By `rungpuctl extend`.
    Root,
    Booking {
        owner: String,
    },
}

/// What happens at a limit.
#[derive(Clone, PartialEq)]
pub enum Outcome {
    End,
    /// A container loses the GPUs with these UUIDs, and goes on running.
    Detach {
        uuids: Vec<String>,
        /// The lease that has them, unless it is all of the job's. Another container of the same
        /// job may have the same GPU for longer.
        lease: Option<Token>,
    },
}

impl<'a> Limiter<'a> {
    pub fn new(config: &'a Config, restrictions: &'a Restrictions) -> Self {
        Self { config, restrictions, extensions: extensions::read_all() }
    }

    pub fn limits_of(&self, job: &Job) -> Limits {
        let mut limits = Limits::default();
        let mut idle_times = Vec::new();
        for lease in job.leases() {
            let Some(record) = lease.record() else { continue };
            limits.times.extend(self.times_of(job, lease, record));
            if lease.hold() != Hold::Monitor {
                limits.times.extend(self.bookings_on(lease, record));
                idle_times.extend(lease.owner.limits(self.config).idle);
            }
        }
        limits.times.sort_by_key(|limit| (limit.left(), limit.outcome != Outcome::End));
        limits.idle = idle_times.into_iter().min();
        limits.idle_restart = self.roots_extension(job).map(Extension::age);
        limits
    }

    /// Those that it will have, whichever GPUs it gets.
    pub fn limits_of_waiter(&self, waiter: &Entry) -> Limits {
        let mut limits = self.limits_of(&Job::of_one(waiter));
        limits.times.retain(|limit| !matches!(limit.source, Source::Booking { .. }));
        limits
    }

    fn times_of(&self, job: &Job, lease: &Entry, record: &Record) -> Vec<TimeLimit> {
        let terms = record.terms();
        let used = record.age();
        // An extension is not for GPUs that were attached after it.
        let covers_it = |extension: &&Extension| extension.age() <= used;
        let by_root = self.roots_extension(job).filter(covers_it);
        let mut times = Vec::new();
        if let Some(seconds) = terms.container_time {
            let used = record.life.age();
            let allowed = lengthened(Duration::from_secs(seconds), used, self.roots_extension(job));
            times.push(TimeLimit { allowed, used, source: Source::Asked, outcome: Outcome::End });
        }
        if let Some(extension) = by_root {
            let allowed = used.saturating_add(extension.left());
            times.push(TimeLimit {
                allowed,
                used,
                source: Source::Root,
                outcome: Outcome::of_lease(lease),
            });
            return times;
        }
        if let Some(seconds) = terms.time {
            let by_user = self.users_extension(job).filter(covers_it);
            let allowed = lengthened(Duration::from_secs(seconds), used, by_user);
            times.push(TimeLimit {
                allowed,
                used,
                source: Source::Asked,
                outcome: Outcome::of_lease(lease),
            });
        }
        let only_watches = record.weight() == 0;
        if !only_watches && let Some(allowed) = lease.owner.limits(self.config).time {
            let outcome =
                if job.is_notebook() { Outcome::of_whole(job) } else { Outcome::of_lease(lease) };
            times.push(TimeLimit { allowed, used, source: Source::Quota, outcome });
        }
        times
    }

    /// A job that was running before a booking was made has never been told of it, and goes on.
    fn bookings_on(&self, lease: &Entry, record: &Record) -> Vec<TimeLimit> {
        let used = record.age();
        let mut times = Vec::new();
        for booking in &self.restrictions.bookings {
            let mut booked = record.devices.clone();
            booked.retain(|uuid| booking.overlaps.contains(uuid));
            if booked.is_empty() || lease.owner.is_called(&booking.owner) || used > booking.age {
                continue;
            }
            times.push(TimeLimit {
                allowed: used.saturating_add(booking.starts_in),
                used,
                source: Source::Booking { owner: booking.owner.clone() },
                outcome: Outcome::of_part(lease, booked),
            });
        }
        times
    }

    pub fn roots_extension(&self, job: &Job) -> Option<&Extension> {
        self.extensions
            .iter()
            .find(|extension| extension.job == job.id() && extension.user.is_none())
    }

    /// Anyone in the group can write one. It counts if it is the owner's, and only ever lengthens
    /// the time that the job itself asked for.
    fn users_extension(&self, job: &Job) -> Option<&Extension> {
        let is_owners = |uid| Owner::user(uid).key() == job.owner().key();
        self.extensions.iter().find(|it| it.job == job.id() && it.user.is_some_and(is_owners))
    }

    /// The waiters among these entries in their order, each with its forecast.
    pub fn line_up<'e>(&self, entries: &'e [Entry], host: &Host) -> Vec<InLine<'e>> {
        let reserved = self.restrictions.reserved(host);
        let claimant = |entry: &Entry| reserved.mark(entry.claimant_under(self.restrictions, host));
        let claimants = Vec::from_iter(entries.iter().map(claimant));
        let waiters = entries.iter().filter(|entry| entry.is_waiting());
        let by_token = BTreeMap::from_iter(waiters.map(|entry| (entry.token(), entry)));
        let mut queue = Vec::new();
        for place in line_up(&Vec::from_iter(&claimants), self.config.allocator.order) {
            if let Some(&entry) = by_token.get(&place.waiter.arrival.token) {
                queue.push((entry, place.turn));
            }
        }
        let holders = job::jobs(entries.iter().filter(|entry| !entry.is_waiting()));
        let times = self.forecast(&holders, &queue, host);
        let in_line = |((entry, turn), served_within)| InLine { entry, turn, served_within };
        queue.into_iter().zip(times).map(in_line).collect()
    }

    fn forecast(
        &self,
        holders: &[Job],
        queue: &[(&Entry, Turn)],
        host: &Host,
    ) -> Vec<Option<Duration>> {
        let slack = TIMER_PERIOD.saturating_add(self.config.allocator.grace);
        let tenant = |lease: &Entry, limit: Option<Duration>| Tenant {
            claimant: lease.claimant_under(self.restrictions, host),
            time: limit.map(|limit| limit.saturating_add(slack)),
        };
        let mut tenants = Vec::new();
        for job in holders {
            let limits = self.limits_of(job);
            tenants
                .extend(job.leases().map(|it| tenant(it, limits.time_of(it).map(TimeLimit::left))));
        }
        let waiter = |&(entry, turn): &(&Entry, Turn)| {
            let asked = entry.record().and_then(|it| it.terms().time).map(Duration::from_secs);
            (tenant(entry, asked.or(entry.owner.limits(self.config).time)), turn)
        };
        let closes_in = |waiter: &Claimant, unit: &Unit| {
            let device = host.devices().find(|device| Unit::of(device) == *unit)?;
            let mut bookings = self.restrictions.future_bookings(&device);
            bookings.find(|it| it.owner.to_lowercase() != waiter.owner).map(|it| it.starts_in)
        };
        forecast(tenants, &Vec::from_iter(queue.iter().map(waiter)), closes_in)
    }
}

impl Outcome {
    /// At a limit on the job as a whole.
    pub fn of_whole(job: &Job) -> Self {
        if job.is_notebook() {
            Self::Detach { uuids: job.devices(), lease: None }
        } else {
            Self::End
        }
    }

    /// At a limit on these GPUs of a lease. Where they were attached, it is not the container's.
    fn of_part(lease: &Entry, uuids: Vec<String>) -> Self {
        if lease.is_attached() {
            Self::Detach { uuids, lease: Some(lease.token()) }
        } else {
            Self::End
        }
    }

    fn of_lease(lease: &Entry) -> Self {
        Self::of_part(lease, lease.devices().to_vec())
    }

    /// The UUIDs of the GPUs that this lease of the job loses.
    pub fn taken_from(&self, entry: &Entry) -> Vec<String> {
        let mut taken = entry.devices().to_vec();
        if let Self::Detach { uuids, lease } = self {
            let is_meant = lease.is_none_or(|lease| lease == entry.token());
            taken.retain(|uuid| is_meant && uuids.contains(uuid));
        }
        taken
    }
}

fn lengthened(allowed: Duration, used: Duration, extension: Option<&Extension>) -> Duration {
    match extension {
        Some(extension) => allowed.max(used.saturating_add(extension.left())),
        None => allowed,
    }
}

impl Limits {
    /// The first limit at which this lease of the job loses a GPU.
    pub fn time_of(&self, lease: &Entry) -> Option<&TimeLimit> {
        let ends_it =
            |outcome: &Outcome| *outcome == Outcome::End || !outcome.taken_from(lease).is_empty();
        self.times.iter().find(|limit| ends_it(&limit.outcome))
    }

    /// How long the job counts as idle, if its GPUs have been so for `measured`.
    pub fn idle_time(&self, measured: Duration) -> Duration {
        self.idle_restart.map_or(measured, |restart| measured.min(restart))
    }
}

impl TimeLimit {
    pub fn left(&self) -> Duration {
        self.allowed.saturating_sub(self.used)
    }
}
