//! New device nodes for a container, where those of the host will not do.
//!
//! A node that is bound in keeps the host's mode and label. SELinux does not let a container open
//! one with that label, and the mode may admit only a group that the image does not know. So root
//! makes new ones, as runtimes do. They have the label of their file system.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rungpu_linux::tree::Node;
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, Stat, StatVfsMountFlags, Uid};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::umask;

use super::mount::{Mounter, Source};
use super::prepare::{Operation, Work};
use super::rootfs::{Rootfs, same_mount};
use crate::plan::Access;

/// Makes a node like the host's in the container's `dir`, and says whether that was possible.
pub fn make_node(rootfs: &Rootfs, dir: &Node, name: &OsStr, like: &Stat) -> Result<bool> {
    // In the image itself it would outlast the container.
    let is_in_image = same_mount(dir, &rootfs.tree);
    let forbids_devices = fs::fstatvfs(dir)?.f_flag.contains(StatVfsMountFlags::NODEV);
    if is_in_image || forbids_devices {
        return Ok(false);
    }
    match copy_node(dir, name, like) {
        // The name is taken, or we are in a user namespace.
        Err(rustix::io::Errno::EXIST | rustix::io::Errno::PERM) => Ok(false),
        made => made.map(|()| true).context("cannot make the node"),
    }
}

/// For root's container with a user namespace, in whose own file systems no node works: has `work`
/// bind nodes from a tmpfs of the host's that has the container's label.
///
/// This moves us to a mount namespace of our own, so that the host never sees that tmpfs.
pub fn bind_copies_of_nodes(work: &mut Work, mounter: &Mounter) -> Result<()> {
    let mut nodes = Vec::new();
    for task in &mut work.tasks {
        let is_for_all = matches!(task.operation, Operation::Node(_));
        // Without the new mount API, only what the container's namespace shows can be bound.
        if let Operation::Bind(source) | Operation::Node(source) = &mut task.operation
            && source.is_detached()
            && let Some(node) = source.device()
        {
            nodes.push((source, if is_for_all { for_all(node) } else { node }));
        }
    }
    if nodes.is_empty() {
        return Ok(());
    }
    let dev = Path::new("/dev");
    unshare(CloneFlags::CLONE_NEWNS).context("cannot copy the host's mounts")?;
    mount_change(dev, MountPropagationFlags::PRIVATE).context("cannot make /dev private")?;
    mounter.tmpfs_for_nodes(dev)?;
    umask(Mode::empty());
    for (index, (source, node)) in nodes.into_iter().enumerate() {
        let path = dev.join(index.to_string());
        copy_node(CWD, path.as_os_str(), &node).context("cannot make a node")?;
        *source = Source::open(path, Access::Device)?;
    }
    Ok(())
}

pub fn for_all(mut node: Stat) -> Stat {
    node.st_mode |= 0o666;
    node
}

/// The umask must be empty.
fn copy_node(dir: impl AsFd, name: &OsStr, like: &Stat) -> rustix::io::Result<()> {
    let mode = Mode::from_raw_mode(like.st_mode & 0o777);
    fs::mknodat(&dir, name, FileType::CharacterDevice, mode, like.st_rdev)?;
    let owner = Uid::from_raw_unchecked(like.st_uid);
    let group = Gid::from_raw_unchecked(like.st_gid);
    fs::chownat(&dir, name, Some(owner), Some(group), AtFlags::SYMLINK_NOFOLLOW)
}
