//! The file system of ours by which a container is known to have been served.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use rungpu_linux::tree::split;

use super::rootfs::{Rootfs, same_mount};
use crate::plan;

/// It also has the links to the driver's libraries.
pub const LINK_DIR: &str = "/usr/lib/rungpu";
/// For an image that is not ours to change: every container has a `/dev` of its own.
pub const LINK_DIR_IN_DEV: &str = "/dev/.rungpu";
pub const LINK_DIRS: [&str; 2] = [LINK_DIR, LINK_DIR_IN_DEV];

/// Whether a hook has finished with this container. The mark is on a mount of ours, so neither
/// an image nor an earlier run can have left it.
pub fn is_served(rootfs: &Rootfs) -> Result<bool> {
    for (parent, name) in LINK_DIRS.iter().filter_map(|dir| split(Path::new(dir))) {
        if let Some(parent) = rootfs.tree.dir(parent)?
            && let Some(dir) = parent.child(name)?.filter(|dir| dir.is_dir())
            && !same_mount(&parent, &dir)
            && rootfs.is_private_tmpfs(&dir)
            && dir.stat_child(OsStr::new(plan::SERVED))?.is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}
