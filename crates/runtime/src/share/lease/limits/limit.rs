//! A limit of a job, and what the job loses at it.

use std::time::Duration;

use crate::request::Token;
use crate::share::lease::job::Job;
use crate::share::lease::ledger::Entry;
use crate::share::lease::ledger::watch::Warning;
use crate::share::lease::rules::deadline::{Action, Deadline};

#[derive(Clone, Default)]
pub struct Limits {
    /// The one that runs out first is the first.
    pub times: Vec<Limit>,
    /// The quota's `max-idle`.
    pub max_idle: Option<Duration>,
}

#[derive(Clone)]
pub struct Limit {
    /// The key of the lease that has it.
    pub lease: String,
    /// What tells its warning from those of that lease's other limits.
    pub subject: String,
    pub allowed: Duration,
    /// For how long the job has run, or been idle.
    pub used: Duration,
    pub left: Duration,
    pub source: Source,
    pub outcome: Outcome,
    pub deadline: Deadline,
    /// The warning that the job has had of it.
    pub warning: Option<Warning>,
    pub action: Action,
}

/// Who has set a limit.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The job itself, or the `attach` that gave it the GPUs.
    Asked,
    MaxTime,
    MaxIdle,
    /// By `rungpuctl extend`.
    Root,
    Booking {
        owner: String,
    },
}

/// What happens at a limit.
#[derive(Clone, Debug, PartialEq)]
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

impl Limit {
    /// Whether it takes the same from the job as the other, and sooner whatever the warnings.
    pub fn forestalls(&self, other: &Self) -> bool {
        let is_idle = |limit: &Self| limit.source == Source::MaxIdle;
        self.outcome == other.outcome
            && is_idle(self) == is_idle(other)
            && !self.deadline.is_in_doubt
            && self.deadline.at <= other.deadline.at
            && self.left <= other.left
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
    pub(super) fn of_part(lease: &Entry, uuids: Vec<String>) -> Self {
        if lease.is_attached() {
            Self::Detach { uuids, lease: Some(lease.token()) }
        } else {
            Self::End
        }
    }

    pub(super) fn of_lease(lease: &Entry) -> Self {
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

impl Limits {
    /// The first limit at which this lease of the job loses a GPU.
    pub fn time_of(&self, lease: &Entry) -> Option<&Limit> {
        let ends_it =
            |outcome: &Outcome| *outcome == Outcome::End || !outcome.taken_from(lease).is_empty();
        self.times.iter().find(|limit| ends_it(&limit.outcome))
    }
}
