//! Which limits a job has, from its records, the config of today, the bookings and the extensions.
//! What follows from a limit is in `rules/deadline.rs`.

mod limit;
#[cfg(test)]
mod tests;

pub use limit::{Limit, Limits, Outcome, Source};

use std::time::Duration;

use rungpu_linux::clock::since_boot;
use rungpu_linux::user::{self, Lookup};

use super::job::Job;
use super::ledger::extensions::{self, Extension};
use super::ledger::watch::{SeenQuota, Watch};
use super::ledger::{Entry, Record};
use super::owner::{Basis, Owner};
use super::rules::Restrictions;
use super::rules::deadline::{Deadline, NEVER, Seen};
use crate::config::Config;
use crate::request::Hold;
use crate::state;

/// How often the packages' timer runs `enforce`.
pub const TIMER_PERIOD: Duration = Duration::from_secs(60);

/// All that limits follow from, beside the job itself.
pub struct Limiter<'a> {
    pub config: &'a Config,
    pub restrictions: &'a Restrictions,
    extensions: Vec<Extension>,
    pub watch: Watch,
    /// On the boot clock, as are all moments here.
    now: Duration,
}

/// A limit before the job's warnings are taken into account.
struct Term {
    began: Duration,
    allowed: Duration,
    source: Source,
    outcome: Outcome,
    deadline: Deadline,
}

impl<'a> Limiter<'a> {
    pub fn new(config: &'a Config, restrictions: &'a Restrictions) -> Self {
        let extensions = extensions::read_all();
        Self { config, restrictions, extensions, watch: Watch::read(), now: since_boot() }
    }

    pub fn limits_of(&self, job: &Job) -> Limits {
        let mut limits = Limits::default();
        let mut idle_times = Vec::new();
        for lease in job.leases() {
            let Some(record) = lease.record() else { continue };
            let quota = self.quota_of(job, lease);
            let mut terms = self.times_of(job, lease, record, &quota.time);
            // Nothing has told an outside job of a booking. It is only a trespasser.
            if lease.hold() != Hold::Monitor {
                terms.extend(self.bookings_on(lease, record));
            }
            terms.retain(|term| term.deadline.at != NEVER);
            limits.times.extend(terms.into_iter().map(|term| self.limit(lease, term)));
            idle_times.extend(quota.idle.allowed());
        }
        limits
            .times
            .sort_by_key(|limit| (limit.left, limit.outcome != Outcome::End, limit.deadline.at));
        limits.max_idle = idle_times.into_iter().min();
        limits
    }

    /// Those that it will have, whichever GPUs it gets.
    pub fn limits_of_waiter(&self, waiter: &Entry) -> Limits {
        let mut limits = self.limits_of(&Job::of_one(waiter));
        limits.times.retain(|limit| !matches!(limit.source, Source::Booking { .. }));
        limits.times.sort_by_key(|limit| limit.allowed);
        limits
    }

    /// The limit of a job whose GPUs have been idle since then.
    pub fn idle_limit(&self, job: &Job, idle_since: Duration) -> Option<Limit> {
        if job.leases().any(|lease| self.watch.services.contains(&lease.key())) {
            return None;
        }
        let began = self.idle_start(job, idle_since);
        let limit_of = |lease: &Entry| {
            let seen = self.quota_of(job, lease).idle;
            let term =
                self.term_of_quota(lease, &seen, began, Source::MaxIdle, Outcome::of_whole(job))?;
            Some(self.limit(lease, term))
        };
        job.leases().filter_map(limit_of).min_by_key(|limit| limit.left)
    }

    /// An `extend` restarts the idle time.
    pub fn idle_start(&self, job: &Job, idle_since: Duration) -> Duration {
        let extensions = [self.roots_extension(job), self.users_extension(job)];
        extensions.into_iter().flatten().map(Extension::granted).fold(idle_since, Duration::max)
    }

    /// The quota of a lease, as `enforce` has seen it and would see it now.
    pub fn quota_of(&self, job: &Job, lease: &Entry) -> SeenQuota {
        let Some(record) = lease.record() else {
            return SeenQuota { time: Seen::default(), idle: Seen::default() };
        };
        // A container that joins a run has the run's start, and so what has been seen of that.
        let keys = job.leases().filter(|it| it.token() == lease.grant()).map(Entry::key);
        let stored =
            [lease.key()].into_iter().chain(keys).find_map(|key| self.watch.quotas.get(&key));
        let before = stored.cloned().unwrap_or_else(|| SeenQuota {
            time: Seen::at_grant(record.terms.max_time.map(Duration::from_secs)),
            idle: Seen::default(),
        });
        if self.doubt_about(lease).is_some() {
            return before;
        }
        let allowance = lease.allowance(self.config);
        let only_watches = record.weight() == 0;
        let max_time =
            allowance.time.filter(|_| !only_watches).map(|it| it.max(self.reserved_time(lease)));
        let is_service = self.watch.services.contains(&lease.key());
        let max_idle = allowance.idle.filter(|_| !lease.is_monitor() && !is_service);

        // A member can write any extension. It counts if the old limit bounds it, or if `enforce`
        // has seen that there was none.
        let is_bounded = stored.is_some() || before.time.allowed().is_some();
        let extension = self.users_extension(job).filter(|_| is_bounded);
        let promised = extension.map_or(Duration::ZERO, Extension::until);
        let mut time = before.time.then(max_time, self.now, promised);
        let mut idle = before.idle.then(max_idle, self.now, Duration::ZERO);
        // Nobody could be warned while the config was broken, so a limit that has passed is new.
        if self.watch.was_config_broken {
            if time.runs_out(record.terms.began) <= self.now {
                time = Seen::default().then(max_time, self.now, Duration::ZERO);
            }
            idle = Seen::default().then(max_idle, self.now, Duration::ZERO);
        }
        SeenQuota { time, idle }
    }

    /// The time that it has asked for, if its GPUs are reserved for its owner. That takes the place of
    /// a shorter `max-time`.
    fn reserved_time(&self, lease: &Entry) -> Duration {
        let is_reserved = |uuid: &String| {
            self.restrictions.current.get(uuid).is_some_and(|it| it.is_for(&lease.owner))
        };
        let asked = lease.record().and_then(|record| record.terms.time);
        Duration::from_secs(asked.filter(|_| lease.devices().iter().all(is_reserved)).unwrap_or(0))
    }

    /// The lookups on which the quota of a lease depends.
    pub fn lookups_for(&self, lease: &Entry) -> Vec<(String, Lookup)> {
        if lease.owner.basis == Basis::Namespace || !self.config.limits_time() {
            return Vec::new();
        }
        self.config.lookups_for(&lease.owner.name)
    }

    /// The name that cannot be looked up now, so that we cannot tell which quota the lease is under.
    pub fn doubt_about(&self, lease: &Entry) -> Option<String> {
        let is_in_doubt = |(name, lookup): &(String, Lookup)| match lookup {
            Lookup::Found => false,
            Lookup::Missing => self.watch.found_names.contains(name),
            Lookup::Failed => true,
        };
        self.lookups_for(lease).into_iter().find(is_in_doubt).map(|(name, _)| name)
    }

    fn times_of(&self, job: &Job, lease: &Entry, record: &Record, quota: &Seen) -> Vec<Term> {
        let began = record.terms.began;
        let by_root = self.roots_extension(job);
        let by_user = self.users_extension(job);
        let mut terms = Vec::new();
        if let Some(seconds) = record.terms.container_time {
            let began = self.now.saturating_sub(record.life.age());
            let term = self.term(began, Duration::from_secs(seconds), Source::Asked, Outcome::End);
            terms.push(term.lengthened(by_user).lengthened(by_root));
        }

        // An extension is not for GPUs that were attached after it.
        let covers_it = |extension: &&Extension| extension.granted() >= began;
        let by_root = by_root.filter(covers_it);
        let by_user = by_user.filter(covers_it);
        let outcome = Outcome::of_lease(lease);
        if let Some(extension) = by_root.filter(|extension| extension.may_shorten()) {
            terms.push(self.term_until(began, extension.until(), Source::Root, outcome));
            return terms;
        }
        if let Some(seconds) = record.terms.time {
            let asked = Duration::from_secs(seconds);
            let term = self.term(began, asked, Source::Asked, outcome.clone());
            terms.push(term.lengthened(by_user).lengthened(by_root));
        }
        let outcome = if job.is_notebook() { Outcome::of_whole(job) } else { outcome };
        let of_quota = self.term_of_quota(lease, quota, began, Source::MaxTime, outcome);
        terms.extend(of_quota.map(|term| term.lengthened(by_root)));
        terms
    }

    /// A job that was running before a booking was made has never been told of it, and goes on.
    fn bookings_on(&self, lease: &Entry, record: &Record) -> Vec<Term> {
        let age = self.now.saturating_sub(record.terms.began);
        let mut terms = Vec::new();
        for booking in &self.restrictions.bookings {
            let mut booked = record.devices.clone();
            booked.retain(|uuid| booking.overlaps.contains(uuid));
            if booked.is_empty() || booking.is_for(&lease.owner) || age > booking.age {
                continue;
            }
            let mut term = self.term_until(
                record.terms.began,
                self.now.saturating_add(booking.starts_in),
                Source::Booking { owner: booking.owner.clone() },
                Outcome::of_part(lease, booked),
            );
            term.deadline.is_in_doubt =
                booking.may_be_for(&lease.owner) || !state::has_user_name(lease.uid);
            terms.push(term);
        }
        terms
    }

    fn term(&self, began: Duration, allowed: Duration, source: Source, outcome: Outcome) -> Term {
        self.term_until(began, began.saturating_add(allowed), source, outcome)
    }

    fn term_until(&self, began: Duration, end: Duration, source: Source, outcome: Outcome) -> Term {
        let deadline = Deadline::on_time(end, self.config.allocator.warn_before());
        Term { began, allowed: end.saturating_sub(began), source, outcome, deadline }
    }

    fn term_of_quota(
        &self,
        lease: &Entry,
        seen: &Seen,
        began: Duration,
        source: Source,
        outcome: Outcome,
    ) -> Option<Term> {
        let allowed = seen.allowed()?;
        let warn_before = self.config.allocator.warn_before();
        let mut deadline = Deadline::of_quota(seen.runs_out(began), allowed, warn_before);
        deadline.is_in_doubt = self.doubt_about(lease).is_some();
        Some(Term { began, allowed, source, outcome, deadline })
    }

    fn limit(
        &self,
        lease: &Entry,
        Term { began, allowed, source, outcome, deadline }: Term,
    ) -> Limit {
        let subject = subject(&source, &outcome, &deadline);
        let warning = self.watch.warnings.get(&lease.key()).and_then(|all| all.get(&subject));
        let warning = warning.filter(|it| deadline.was_subject_of(&it.warned)).cloned();
        let warned = warning.as_ref().map(|warning| warning.warned);
        Limit {
            lease: lease.key(),
            subject,
            allowed,
            used: self.now.saturating_sub(began),
            left: deadline.end(self.now, warned).saturating_sub(self.now),
            action: deadline.decide(self.now, warned),
            source,
            outcome,
            deadline,
            warning,
        }
    }

    pub fn roots_extension(&self, job: &Job) -> Option<&Extension> {
        self.extensions
            .iter()
            .find(|extension| extension.job == job.id() && extension.user.is_none())
    }

    /// Anyone in the group can write one. It counts if it is the owner's, and never lengthens a
    /// limit that the quota already had.
    pub fn users_extension(&self, job: &Job) -> Option<&Extension> {
        let owner = job.owner();
        // During an outage, a writer without a name may be an owner who cannot be found.
        let may_be_owner =
            |uid| !state::has_user_name(uid) && user::look_up_user(&owner.name) != Lookup::Found;
        let is_owners = |uid| Owner::user(uid).key() == owner.key() || may_be_owner(uid);
        let mut its_own = self.extensions.iter().filter(|it| it.job == job.id());
        its_own.find(|it| owner.is_a_user() && it.user.is_some_and(is_owners))
    }
}

impl Term {
    fn lengthened(mut self, extension: Option<&Extension>) -> Self {
        if let Some(extension) = extension.filter(|it| it.until() > self.deadline.at) {
            self.deadline.at = extension.until();
            self.allowed = extension.until().saturating_sub(self.began);
            if extension.user.is_none() {
                self.source = Source::Root;
            }
        }
        self
    }
}

fn subject(source: &Source, outcome: &Outcome, deadline: &Deadline) -> String {
    let kind = match source {
        Source::MaxIdle => "max-idle",
        _ if deadline.is_quotas => "max-time",
        _ => "time",
    };
    match outcome {
        Outcome::End => kind.into(),
        Outcome::Detach { uuids, .. } => format!("{kind} {}", uuids.join(",")),
    }
}
