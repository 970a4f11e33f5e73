//! The two versions of the cgroup file system.

use std::fs;
use std::os::fd::AsFd;

pub const CGROUPS: &str = "/sys/fs/cgroup";

#[derive(Clone, Copy, PartialEq)]
pub enum Cgroupfs {
    V1,
    V2,
}

impl Cgroupfs {
    /// The one that a directory is on.
    pub fn of(dir: impl AsFd) -> Option<Self> {
        match rustix::fs::fstatfs(dir).ok()?.f_type {
            libc::CGROUP_SUPER_MAGIC => Some(Self::V1),
            libc::CGROUP2_SUPER_MAGIC => Some(Self::V2),
            _ => None,
        }
    }

    /// The one that filters devices here. A hybrid host has both, and filters with v1. The
    /// runtimes tell by what is mounted.
    pub fn filtering() -> Option<Self> {
        let at = |path: &str| Self::of(fs::File::open(path).ok()?);
        at(CGROUPS).filter(|root| *root == Self::V2).or_else(|| at(&format!("{CGROUPS}/devices")))
    }
}
