//! A line of the history.

use serde::{Deserialize, Serialize};

use crate::gpu::Vendor;
use crate::lease::ledger::ended::Ending;
use crate::request::Token;

/// The format of [`Line`]. A new field has a default; any other change needs a new version.
pub(super) const VERSION: u32 = 1;

/// A stretch of time in which a job had some GPUs. Most jobs have one. A GPU that was attached
/// later, or given back sooner, has a line of its own.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Line {
    pub(super) version: u32,
    /// The token under which the GPUs were granted.
    pub lease: String,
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
    /// The job, where that is not `lease`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) job: Option<String>,
}

/// What the lines of one grant have in common. They are written together. It has the owner, since
/// a member of the group can write a record with anybody's token.
pub(super) type GrantKey = (String, String);

impl Line {
    pub fn job(&self) -> &str {
        self.job.as_ref().unwrap_or(&self.lease)
    }

    pub fn short_id(&self) -> String {
        Token::parse(self.job()).map(Token::short_id).unwrap_or_default()
    }

    pub(super) fn grant(&self) -> GrantKey {
        (self.lease.clone(), self.owner.clone())
    }
}
