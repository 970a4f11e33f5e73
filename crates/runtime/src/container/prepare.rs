//! What must be done for a plan while we are still on the host: getting hold of the sources,
//! and seeing what the container has already.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::tree::{Node, identity, split};
use rustix::fs::{FileType, Stat};

use super::leftovers;
use super::mount::Source;
use super::rootfs::{Rootfs, is_read_only};
use crate::plan::{Access, Action, Step};

pub struct Work {
    /// The read-only directories in which something must be created.
    pub read_only: Vec<Node>,
    pub tasks: Vec<Task>,
    /// Where to list what is made, if it is to be removed when the container ends.
    pub leftover_list: Option<File>,
}

impl Work {
    pub fn has_nodes_for_all(&self) -> bool {
        self.tasks.iter().any(|task| matches!(task.operation, Operation::Node(_)))
    }
}

pub struct Task {
    pub path: PathBuf,
    pub optional: bool,
    pub operation: Operation,
}

pub enum Operation {
    Bind(Source),
    /// A device node that everybody in the container is to open.
    Node(Source),
    Link(PathBuf),
    Write(Vec<u8>),
    Remove,
    Unmount,
    Tmpfs,
}

/// The last directory that exists on the way to a step's path.
struct Parent {
    dir: Node,
    /// Whether it is the step's own directory.
    complete: bool,
    ours: bool,
    needed: bool,
}

pub fn prepare(rootfs: &Rootfs, steps: Vec<Step>) -> Result<Work> {
    let mut parents: HashMap<OsString, Option<Parent>> = HashMap::new();
    let mut tasks: Vec<Task> = Vec::with_capacity(steps.len());
    let mut covered: Vec<PathBuf> = Vec::new();
    for Step { path, action, optional } in steps {
        // Most hosts run none of these services, and asking the host is cheaper than the image.
        if let Action::Bind { source, access: Access::Channel } = &action
            && optional
            && !source.exists()
        {
            continue;
        }
        let context = || format!("cannot provide {}", path.display());
        let (dir, name) = split(&path).with_context(context)?;
        let parent = match parents.entry(dir.into()) {
            Entry::Occupied(known) => known.into_mut(),
            // What the image has beneath a tmpfs of ours is of no account.
            Entry::Vacant(new) if covered.iter().any(|tmpfs| dir.starts_with(tmpfs)) => {
                new.insert(None)
            }
            Entry::Vacant(new) => new.insert(parent_at(rootfs, dir).with_context(context)?),
        };
        let own_dir = parent.as_ref().filter(|parent| parent.complete);
        let present = own_dir.map(|parent| parent.dir.stat_child(name));
        let present = present.transpose().with_context(context)?.flatten();
        let ours = parent.as_ref().is_none_or(|parent| parent.ours);

        let operation = match operation(rootfs, &path, action, present, ours) {
            Ok(Some(operation)) => operation,
            Ok(None) => continue,
            Err(error) if optional && error.kind() == ErrorKind::NotFound => continue,
            Err(error) if optional => {
                log::warn!("{}: {error}", context());
                continue;
            }
            Err(error) => return Err(error).with_context(context),
        };
        if let Some(parent) = parent {
            let has_mount_point = present.is_some_and(|file| !kind(&file).is_symlink());
            parent.needed |= !(has_mount_point
                && matches!(operation, Operation::Bind(_) | Operation::Tmpfs | Operation::Unmount));
        }
        if matches!(operation, Operation::Tmpfs) {
            parents.retain(|dir, _| !Path::new(dir).starts_with(&path));
            covered.push(path.clone());
        }
        log::debug!("providing {}", path.display());
        tasks.push(Task { path, optional, operation });
    }
    let needed = parents.into_values().flatten().filter(|parent| parent.needed && parent.ours);
    let read_only =
        needed.map(|parent| parent.dir).filter(|dir| is_read_only(dir).unwrap_or(false));
    let read_only = read_only.filter(|dir| !rootfs.is_root(dir)).collect();
    let leftover_list = rootfs.leftover_list.as_deref().map(leftovers::open_list).transpose()?;
    Ok(Work { read_only, tasks, leftover_list })
}

fn parent_at(rootfs: &Rootfs, path: &Path) -> std::io::Result<Option<Parent>> {
    Ok(rootfs.tree.nearest(path)?.map(|(dir, missing)| Parent {
        complete: missing.is_empty(),
        ours: rootfs.owns(&dir),
        needed: false,
        dir,
    }))
}

/// `None` if there is nothing to do. `present` is what the container has at `path`, and `ours`
/// says whether we may change its directory.
fn operation(
    rootfs: &Rootfs,
    path: &Path,
    action: Action,
    present: Option<Stat>,
    ours: bool,
) -> std::io::Result<Option<Operation>> {
    let users = present.is_some_and(|file| rootfs.is_bound(&file))
        || action == Action::Tmpfs && rootfs.has_bound_beneath(path);
    if users && action != Action::Remove {
        log::debug!("leaving {} alone: it is the user's mount", path.display());
        return Ok(None);
    }
    Ok(Some(match action {
        Action::Bind { source, access: Access::Device } => {
            return Ok(node(path, source, present, ours)?.map(Operation::Bind));
        }
        Action::Node(source) => return Ok(node(path, source, present, ours)?.map(Operation::Node)),
        // A volume of the host's /run or /tmp has brought it.
        Action::Bind { source, access: Access::Channel } if is_same(&source, present) => {
            return Ok(None);
        }
        Action::Bind { source, access } => Operation::Bind(Source::open(source, access)?),
        // Replacing a file would unmount it in a container that runs from the same root.
        Action::Link { source, .. } if present.is_some_and(|file| kind(&file).is_file()) => {
            Operation::Bind(Source::open(source, Access::ReadOnly)?)
        }
        Action::LinkIfMissing(_) if present.is_some() || !ours => return Ok(None),
        Action::Link { points_to, .. } | Action::LinkIfMissing(points_to) => {
            Operation::Link(points_to)
        }
        Action::Write(contents) => Operation::Write(contents),
        Action::Remove if present.is_none() => return Ok(None),
        Action::Remove => Operation::Remove,
        Action::Unmount => Operation::Unmount,
        Action::Tmpfs => Operation::Tmpfs,
    }))
}

/// `None` if the container has this device node already, or cannot be given it.
fn node(
    path: &Path,
    source: PathBuf,
    present: Option<Stat>,
    ours: bool,
) -> std::io::Result<Option<Source>> {
    let number = rustix::fs::lstat(&source)?.st_rdev;
    if present.is_some_and(|node| kind(&node).is_char_device() && node.st_rdev == number) {
        return Ok(None);
    }
    if !ours {
        log::warn!("leaving out {}: its directory is mounted from the host", path.display());
        return Ok(None);
    }
    Source::open(source, Access::Device).map(Some)
}

fn is_same(source: &Path, present: Option<Stat>) -> bool {
    let source = rustix::fs::stat(source).ok();
    source.zip(present).is_some_and(|(source, present)| identity(&source) == identity(&present))
}

fn kind(file: &Stat) -> FileType {
    FileType::from_raw_mode(file.st_mode)
}
