//! The key `allocator.scheduler`.

use serde::Deserialize;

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
