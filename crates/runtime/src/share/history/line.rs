//! A line of the history.

use serde::{Deserialize, Serialize};

use crate::gpu::Vendor;
use crate::request::Token;
use crate::share::lease::ledger::ended::Ending;
use crate::share::lease::naming::Names;

/// The format of [`Line`]. A new field has a default; any other change needs a new version.
pub(super) const VERSION: u32 = 1;

/// A stretch of time in which a job had some GPUs. Most jobs have one. A GPU that was attached
/// later, or given back sooner, has a line of its own.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Line {
    pub(super) version: u32,
    /// The token under which the GPUs were granted.
    pub lease: Token,
    pub owner: String,
    pub holder: String,
    /// The container's id.
    pub id: Option<String>,
    #[serde(default = "Vendor::of_unnamed")]
    pub vendor: Vendor,
    /// Their UUIDs.
    pub gpus: Vec<String>,
    /// What each of them counts as, in parts of a whole GPU.
    pub weight: u64,
    /// Seconds in the queue.
    pub wait: u64,
    /// In seconds since 1970, as is `end`.
    pub start: u64,
    pub end: u64,
    pub ended: Ending,
    /// Why it was ended, as its owner was told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// That of the command of a `rungpuctl run`, as a shell would give it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<u32>,
    /// Whether it computed without a lease.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outside: bool,
    /// The job, where that is not `lease`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) job: Option<Token>,
}

/// What the lines of one grant have in common. They are written together. It has the owner, since
/// a member of the group can write a record with anybody's token.
pub type GrantKey = (Token, String);

impl Line {
    pub fn job(&self) -> Token {
        self.job.unwrap_or(self.lease)
    }

    pub fn names(&self) -> Names<'_> {
        Names {
            label: &self.holder,
            container_id: self.id.as_deref(),
            job: self.job(),
            lease: self.lease,
        }
    }

    pub fn grant(&self) -> GrantKey {
        (self.lease, self.owner.clone())
    }
}
