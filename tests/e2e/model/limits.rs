//! The model's rules for time and idle limits, and for what happens at them. No I/O, and no clock.

use std::collections::BTreeSet;

use super::operation::{Config, Limit, Name};
use super::rules::{Holder, Lease, Model, Step};

#[derive(Clone, Copy)]
pub struct Timer {
    pub since: Since,
    pub limit: Limit,
}

/// What root has given a job.
#[derive(Clone, Copy)]
pub struct Extension {
    pub timer: Timer,
    /// Whether it takes the place of a lease's own time and the quota's, or only lengthens them.
    pub replaces: bool,
}

/// Some moment of these steps. The manual does not say whether the time of a container that has
/// joined a `run` counts from its own start or from that of the `run`.
#[derive(Clone, Copy)]
pub struct Since {
    pub earliest: Step,
    pub latest: Step,
}

/// What `enforce` does.
#[derive(Default, PartialEq)]
pub struct Enforcement {
    pub ended_jobs: BTreeSet<Name>,
    /// Each GPU with the container that loses it.
    pub detached: BTreeSet<(Name, usize)>,
}

impl Since {
    pub fn step(step: Step) -> Self {
        Self { earliest: step, latest: step }
    }
}

impl Timer {
    pub fn or_later(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |timer| (timer.limit, timer.since.latest))
    }

    fn lengthened(self, extension: Option<Extension>) -> Self {
        let Some(Extension { timer, .. }) = extension else { return self };
        let mut later = self.or_later(timer);
        // A quota's start is known only within some steps, and the extension may lie among them.
        if self.limit == timer.limit {
            later.since.earliest = self.since.earliest.max(timer.since.earliest);
        }
        later
    }
}

impl Holder {
    fn own_timer(&self) -> Option<Timer> {
        Some(self.timer?.lengthened(self.extension))
    }
}

impl Model {
    /// What is due once each [`Limit::Short`] has passed, if quotas act on the jobs in `warned`.
    pub fn enforcement(&self, warned: &BTreeSet<Name>) -> Enforcement {
        let without_quotas = Self { config: Config::default(), ..self.clone() };
        let mut due = Enforcement::default();
        for job in self.jobs() {
            let rules = if warned.contains(&job) { self } else { &without_quotas };
            let is_idle = rules.is_past_max_idle(job);
            if has_passed(&rules.ending_timers(job)) || (is_idle && !self.is_notebook(job)) {
                due.ended_jobs.insert(job);
                continue;
            }
            for (name, holder) in self.parts(job) {
                for gpu in holder.gpus() {
                    if is_idle || has_passed(&rules.timers(name, gpu)) {
                        due.detached.insert((name, gpu));
                    }
                }
            }
        }
        due
    }

    /// The jobs of which a quota would take more than their other limits do.
    pub fn jobs_past_quota(&self) -> BTreeSet<Name> {
        let on_time = self.enforcement(&BTreeSet::new());
        let mut jobs = self.jobs();
        jobs.retain(|job| self.enforcement(&BTreeSet::from([*job])) != on_time);
        jobs
    }

    /// Whether some job has a limit that will pass, whether or not anything comes of that.
    pub fn has_short_limit(&self) -> bool {
        let may_idle = |holder: &Holder| self.config.quota(&holder.owner).max_idle;
        let due = self.enforcement(&self.jobs());
        self.holders.values().any(|holder| may_idle(holder) == Some(Limit::Short))
            || !due.ended_jobs.is_empty()
            || !due.detached.is_empty()
    }

    /// The time limits at which a holder loses this GPU, in one way or the other.
    pub fn timers(&self, name: Name, gpu: usize) -> Vec<Timer> {
        let holder = &self.holders[&name];
        let mut timers = self.ending_timers(holder.job);
        timers.extend(self.lease_timers(holder, gpu));
        if self.is_notebook(holder.job) {
            // It loses all of its GPUs when the first has had its `max-time`.
            for (_, part) in self.parts(holder.job) {
                timers.extend(part.leases.values().filter_map(|it| self.max_time(part, it)));
            }
        }
        timers
    }

    /// The time limits that end a job.
    pub fn ending_timers(&self, job: Name) -> Vec<Timer> {
        let mut timers = Vec::new();
        for (_, holder) in self.parts(job) {
            for (gpu, lease) in &holder.leases {
                timers.extend(holder.own_timer());
                if !lease.is_attached {
                    timers.extend(self.lease_timers(holder, *gpu));
                }
            }
        }
        timers
    }

    fn lease_timers(&self, holder: &Holder, gpu: usize) -> Vec<Timer> {
        let lease = &holder.leases[&gpu];
        let mut timers = match lease.extension {
            Some(Extension { timer, replaces: true }) => vec![timer],
            extension => Vec::from_iter(lease.timer.map(|timer| timer.lengthened(extension))),
        };
        timers.extend(self.max_time(holder, lease));
        // One that had the GPU before it was booked was never told, and keeps it.
        if let Some(booking) = self.booking_against(gpu, &holder.owner)
            && booking.made <= lease.since.earliest
        {
            let limit = if booking.has_begun { Limit::Short } else { Limit::UntilSlot };
            timers.push(Timer { since: Since::step(booking.made), limit });
        }
        timers
    }

    fn max_time(&self, holder: &Holder, lease: &Lease) -> Option<Timer> {
        if lease.extension.is_some_and(|extension| extension.replaces) {
            return None;
        }
        let mut limit = self.config.quota(&holder.owner).max_time?;
        // On GPUs that are reserved for its owner, it may have all the time that it has asked for.
        let asked = if lease.is_attached { lease.timer } else { holder.timer };
        let mut alike = holder.leases.iter().filter(|(_, it)| it.is_attached == lease.is_attached);
        if let Some(asked) = asked
            && alike.all(|(gpu, _)| self.gpus[*gpu].reserved_for.as_ref() == Some(&holder.owner))
        {
            limit = limit.max(asked.limit);
        }
        let mut since = lease.since;
        // A limit that has changed counts from when `enforce` first sees it, which may be yet to come.
        if self.configured >= since.earliest {
            since.latest = self.step;
        }
        Some(Timer { since, limit }.lengthened(lease.extension))
    }

    fn is_past_max_idle(&self, job: Name) -> bool {
        self.parts(job).all(|(_, holder)| {
            let is_idle = |gpu: &usize| self.gpus[*gpu].is_idle && !self.gpus[*gpu].is_lost;
            self.config.quota(&holder.owner).max_idle == Some(Limit::Short)
                && holder.gpus().iter().all(is_idle)
        })
    }

    /// Whether all GPUs that the job has were attached.
    fn is_notebook(&self, job: Name) -> bool {
        self.parts(job).all(|(_, holder)| holder.leases.values().all(|lease| lease.is_attached))
    }
}

fn has_passed(timers: &[Timer]) -> bool {
    timers.iter().any(|timer| timer.limit == Limit::Short)
}
