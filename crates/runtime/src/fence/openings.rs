//! What root has opened, and for which leases. Everybody may read that.

use std::path::PathBuf;

use anyhow::Result;
use rungpu_linux::device_filter::DeviceNumber;
use serde::{Deserialize, Serialize};

use crate::request::Token;
use crate::state::OPENINGS;
use crate::state::json::{self, Format};

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct Openings {
    pub is_fence_up: bool,
    /// The devices that the fence closes to users without a lease.
    pub fenced: Vec<DeviceNumber>,
    pub leases: Vec<Opening>,
    /// The cgroups of jobs that have ended. They open no GPU, and are removed once they are empty.
    pub ended_jobs: Vec<PathBuf>,
}

/// A lease for which a filter lets something through.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Opening {
    pub token: Token,
    /// The user whose file its record is. A member can write a record with anybody's token.
    pub uid: u32,
    /// The user to whom the fence opens its devices.
    pub user: Option<u32>,
    /// Their UUIDs.
    pub devices: Vec<String>,
    /// Those of their GPUs.
    pub minors: Vec<u32>,
    /// The cgroup in which its job is confined.
    pub cgroup: Option<PathBuf>,
}

impl Format for Openings {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 64 << 20;
}

impl Openings {
    pub fn read() -> Self {
        json::read(OPENINGS).unwrap_or_default()
    }

    /// The caller has [`Lock::Fence`](crate::state::Lock::Fence).
    pub fn save(&self) -> Result<()> {
        json::write(OPENINGS, self)
    }
}
