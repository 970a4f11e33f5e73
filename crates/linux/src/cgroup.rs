//! Cgroups: which one a process is in, and whether anything is left in one.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::cgroupfs::{CGROUPS, Cgroupfs};
use crate::processes::{self, ProcessCGroup};
use crate::tree::{Node, Tree};
use crate::{mountinfo, text};

/// The most cgroups of v1 that are looked into. One that has more counts as populated.
const MAX_VISITS: u32 = 1024;

/// The cgroup that decides which devices a process can open.
pub struct DeviceCgroup {
    pub path: PathBuf,
    /// Whether it is of version 2.
    pub unified: bool,
    /// The processes in it.
    pub members: Vec<u32>,
}

impl DeviceCgroup {
    /// `memberships` are the process's cgroups. `None` if that cgroup is
    /// not mounted where we can see it.
    pub fn of(pid: u32, memberships: &[ProcessCGroup]) -> Option<Self> {
        let only_v2 = Cgroupfs::filtering() == Some(Cgroupfs::V2);
        let (name, unified) = match member_of(memberships, Some("devices")) {
            Some(name) if !only_v2 => (name, false),
            _ => (member_of(memberships, None)?, true),
        };
        let at = |path: PathBuf| {
            let listed = fs::read_to_string(path.join("cgroup.procs")).ok()?;
            let members: Vec<u32> = listed.lines().filter_map(text::number).collect();
            members.contains(&pid).then_some(Self { path, unified, members })
        };
        // The mount table of a busy host is long, so the usual place is tried first.
        let usual = Path::new(CGROUPS).join(if unified { "" } else { "devices" });
        let usual = name.strip_prefix("/").ok().and_then(|name| at(usual.join(name)));
        usual.or_else(|| mounted_at(name, unified).into_iter().find_map(at))
    }
}

/// The name of our own cgroup of version 2.
pub fn own_unified() -> Option<PathBuf> {
    member_of(&processes::cgroups("self")?, None).map(PathBuf::from)
}

/// The cgroup in the hierarchy that has this controller. That of version 2 lists none.
fn member_of<'a>(memberships: &'a [ProcessCGroup], controller: Option<&str>) -> Option<&'a Path> {
    let has_it = |cgroup: &&ProcessCGroup| match controller {
        Some(controller) => cgroup.controllers.iter().any(|listed| listed == controller),
        None => cgroup.controllers.is_empty(),
    };
    Some(Path::new(&memberships.iter().find(has_it)?.pathname))
}

/// The paths that the cgroup `name` has under the mounts of its hierarchy.
fn mounted_at(name: &Path, unified: bool) -> Vec<PathBuf> {
    let is_its_hierarchy = |mount: &mountinfo::Mount| {
        if unified {
            mount.fs_type == "cgroup2"
        } else {
            mount.fs_type == "cgroup" && mount.options.split(',').any(|option| option == "devices")
        }
    };
    let mounts = mountinfo::of("self").into_iter().filter(is_its_hierarchy);
    mounts
        .filter_map(|mount| Some(mount.point.join(name.strip_prefix(&mount.root).ok()?)))
        .collect()
}

/// One cgroup, as lease records store it. A restart uses the path again, but not the inode.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CgroupId {
    /// Beneath `/sys/fs/cgroup`.
    path: PathBuf,
    inode: u64,
}

impl CgroupId {
    pub fn at(path: &Path) -> Option<Self> {
        let inode = fs::metadata(path).ok()?.ino();
        Some(Self { path: path.strip_prefix(CGROUPS).ok()?.into(), inode })
    }

    pub fn is_populated(&self) -> bool {
        let answer = match self.open() {
            Ok(Some(dir)) => is_populated(&dir, &mut 0),
            Ok(None) => Ok(false),
            Err(error) => Err(error),
        };
        answer.unwrap_or_else(|error| {
            // Only an empty cgroup can be removed while we look.
            let was_removed =
                matches!(Errno::from_io_error(&error), Some(Errno::NODEV | Errno::NOENT));
            !was_removed
        })
    }

    pub fn has_member(&self, pid: u32) -> bool {
        matches!(self.open(), Ok(Some(dir)) if members_of(&dir).contains(&pid))
    }

    /// The processes in it and beneath it.
    pub fn members(&self) -> Vec<u32> {
        let mut unvisited = Vec::from_iter(self.open().ok().flatten());
        let mut members = Vec::new();
        for _ in 0..MAX_VISITS {
            let Some(dir) = unvisited.pop() else { break };
            members.extend(members_of(&dir));
            let names = dir.names().into_iter().flatten();
            let children = names.filter_map(|name| dir.child(name).ok()?);
            unvisited.extend(children.filter(Node::is_dir));
        }
        members
    }

    /// The members, each with its start time.
    pub fn processes(&self) -> Vec<(u32, u64)> {
        let with_start = |pid| Some((pid, processes::stat(pid)?.starttime));
        let mut found = Vec::from_iter(self.members().into_iter().filter_map(with_start));
        // A pid may have passed to another process before we read its start.
        let members = self.members();
        found.retain(|(pid, _)| members.contains(pid));
        found
    }

    /// Undoes a `pause`, under which no process acts on SIGTERM, and on v1 not even on SIGKILL.
    pub fn thaw(&self) {
        let Ok(Some(dir)) = self.open() else { return };
        let (state, frozen, thawed) = if Cgroupfs::of(&dir) == Some(Cgroupfs::V2) {
            (self.path.join("cgroup.freeze"), "1", "0")
        } else {
            // A runtime gives a container the same name in each hierarchy.
            let name = PathBuf::from_iter(self.path.iter().skip(1));
            (Path::new("freezer").join(name).join("freezer.state"), "FROZEN", "THAWED")
        };
        let state = Path::new(CGROUPS).join(state);
        if fs::read_to_string(&state).is_ok_and(|state| state.trim() == frozen)
            && let Err(error) = fs::write(&state, thawed)
        {
            log::debug!("cannot write {}: {error}", state.display());
        }
    }

    /// The path is a user's word, so it is confined to cgroupfs. `None` if the cgroup is gone.
    fn open(&self) -> io::Result<Option<Node>> {
        let dir = Tree::new(Node::at(CWD, CGROUPS)?).dir(&self.path)?;
        Ok(dir.filter(|dir| dir.stat.st_ino == self.inode && Cgroupfs::of(dir).is_some()))
    }
}

fn members_of(dir: &Node) -> Vec<u32> {
    let listed = read(dir, "cgroup.procs").unwrap_or_default();
    listed.lines().filter_map(text::number).collect()
}

/// v1 has no file that speaks for the cgroups beneath.
fn is_populated(dir: &Node, visits: &mut u32) -> io::Result<bool> {
    if Cgroupfs::of(dir) == Some(Cgroupfs::V2) {
        return Ok(read(dir, "cgroup.events")?.contains("populated 1"));
    }
    *visits += 1;
    if *visits >= MAX_VISITS || !read(dir, "tasks")?.is_empty() {
        return Ok(true);
    }
    for name in dir.names()? {
        if let Some(child) = dir.child(name)?.filter(Node::is_dir)
            && is_populated(&child, visits)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn read(dir: &Node, name: &str) -> io::Result<String> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    io::read_to_string(fs::File::from(rustix::fs::openat(dir, name, flags, Mode::empty())?))
}
