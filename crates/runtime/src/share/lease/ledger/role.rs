//! What a lease is to its job.

use serde::{Deserialize, Serialize};

/// Records store these names.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// A `rungpuctl run`. The job's id is its token.
    Run,
    /// A container that is a job by itself.
    Container,
    /// A container that has joined a run, and is on that run's GPUs.
    Joined,
    /// The same, but with a count, so that it has a part of those GPUs to itself.
    JoinedWithCount,
    /// Further GPUs for a container that was running already.
    Attached,
    /// The same for a container that has joined a run.
    AttachedInRun,
    /// Processes that `enforce` has found on GPUs without a lease. Their record is none: its hold is
    /// `monitor`, so that it keeps nobody from anything.
    Outside,
}

impl Role {
    /// Whether its GPUs were granted to its job's run, so that it is charged nothing more.
    pub fn has_runs_gpus(self) -> bool {
        matches!(self, Self::Joined | Self::JoinedWithCount)
    }

    /// Whether its job is a `rungpuctl run`.
    pub fn is_in_run(self) -> bool {
        !matches!(self, Self::Container | Self::Attached | Self::Outside)
    }

    pub fn is_container(self) -> bool {
        !matches!(self, Self::Run | Self::Outside)
    }

    pub fn is_attached(self) -> bool {
        matches!(self, Self::Attached | Self::AttachedInRun)
    }

    /// The role of the GPUs that are attached to a container which has this one.
    pub fn of_addition(self) -> Self {
        if self.is_in_run() { Self::AttachedInRun } else { Self::Attached }
    }
}
