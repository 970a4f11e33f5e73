//! What `enforce` has seen and said. Only root writes it, and everybody
//! reads it, so that `status` and `extend` count as `enforce` does.
//!
//! If it is lost, no job is the worse for it: changed limits count anew, and are warned of again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::share::lease::rules::deadline::{Seen, Warned};
use crate::state;
use crate::state::json::{self, Format};

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct Watch {
    /// By the key of the lease.
    pub quotas: BTreeMap<String, SeenQuota>,
    /// By the key of the lease, and then by the subject of the limit.
    pub warnings: BTreeMap<String, BTreeMap<String, Warning>>,
    /// The users and groups that a lookup has found. If one is missing later, the directory service
    /// is more likely down than the name gone.
    pub found_names: BTreeSet<String>,
    /// The keys of the leases whose containers are to run for good.
    pub services: BTreeSet<String>,
    pub was_config_broken: bool,
    /// Those of which the trespasser has been told.
    #[serde(default)]
    pub trespasses: BTreeSet<Trespass>,
}

impl Format for Watch {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 16 << 20;
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct SeenQuota {
    pub time: Seen,
    pub idle: Seen,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Warning {
    pub warned: Warned,
    /// The reason and the advice, as its owner was told.
    pub text: String,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Trespass {
    /// Its pid and its start time.
    pub process: (u32, u64),
    /// The UUID.
    pub gpu: String,
}

impl Watch {
    pub fn read() -> Self {
        json::read(state::WATCH).unwrap_or_default()
    }

    pub fn save(&self) -> Result<()> {
        json::write(state::WATCH, self)
    }
}
