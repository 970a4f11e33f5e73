//! What `enforce` has seen and said, in `/run/rungpu/watch`. Only root writes it, and everybody
//! reads it, so that `status` and `extend` count as `enforce` does.
//!
//! If it is lost, no job is the worse for it: changed limits count anew, and are warned of again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::lease::rules::deadline::{Seen, Warned};
use crate::linux::{file, user};

/// The format of [`Watch`]. A new field has a default; any other change needs a new version.
const VERSION: u32 = 1;
const MAX_SIZE: usize = 16 << 20;

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Watch {
    version: u32,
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

impl Default for Watch {
    fn default() -> Self {
        Self {
            version: VERSION,
            quotas: BTreeMap::new(),
            warnings: BTreeMap::new(),
            found_names: BTreeSet::new(),
            services: BTreeSet::new(),
            was_config_broken: false,
        }
    }
}

impl Watch {
    pub fn read() -> Self {
        let bytes = file::read(path(), MAX_SIZE).unwrap_or_default();
        let stored = serde_json::from_slice::<Self>(&bytes).ok();
        stored.filter(|stored| stored.version == VERSION).unwrap_or_default()
    }

    pub fn save(&self) -> Result<()> {
        file::replace(&path(), &serde_json::to_vec(self)?, None)
            .with_context(|| format!("cannot write {}", path().display()))
    }
}

fn path() -> PathBuf {
    Path::new(user::RUN_DIR).join("watch")
}
