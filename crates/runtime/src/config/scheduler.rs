//! The key `allocator.scheduler`, and what it does to the other keys.

use serde::Deserialize;

use super::Config;
use super::allocator::Allocator;
use crate::text::Quoted;

/// What allocates this host's GPUs in our place.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Scheduler {
    Slurm,
    /// One whose jobs we cannot recognize, such as HTCondor or YARN.
    Other,
}

impl TryFrom<String> for Scheduler {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "slurm" => Ok(Self::Slurm),
            "other" => Ok(Self::Other),
            _ => Err(format!("the scheduler is `slurm` or `other`, not {}", Quoted(&text))),
        }
    }
}

impl Config {
    /// Drops the rules by which we would share the GPUs out, if a scheduler does that. A lab can
    /// then keep the config that it had for one server.
    pub(super) fn defer_to_scheduler(&mut self) {
        if self.allocator.scheduler.is_none() {
            return;
        }
        let own = std::mem::take(&mut self.allocator);
        self.allocator = Allocator {
            scheduler: own.scheduler,
            allow_holds: own.allow_holds,
            max_wait: own.max_wait,
            grace: own.grace,
            warn_before: own.warn_before,
            notify: own.notify,
            ..Allocator::default()
        };
        self.quota.clear();
        self.system_quota.clear();
    }
}
