//! The cgroup that a lease is bound to, and whether anything is left in it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::linux::cgroupfs::{CGROUPS, Cgroupfs};
use crate::linux::tree::{Node, Tree};
use crate::text;

/// The most cgroups of v1 that are looked into. One that has more counts as populated.
const MAX_VISITS: u32 = 1024;

/// A restart uses the path again, but not the inode.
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
        match self.open().and_then(|dir| dir.map_or(Ok(false), |dir| is_populated(&dir, &mut 0))) {
            // It was removed while we looked, which only an empty one can be.
            Err(error) => {
                !matches!(Errno::from_io_error(&error), Some(Errno::NODEV | Errno::NOENT))
            }
            Ok(populated) => populated,
        }
    }

    pub fn has_member(&self, pid: u32) -> bool {
        let members = self.open().ok().flatten().and_then(|dir| read(&dir, "cgroup.procs").ok());
        members.unwrap_or_default().lines().any(|member| text::number(member) == Some(pid))
    }

    /// The processes in it and beneath it.
    pub fn members(&self) -> Vec<u32> {
        let (mut dirs, mut members) = (Vec::from_iter(self.open().ok().flatten()), Vec::new());
        for _ in 0..MAX_VISITS {
            let Some(dir) = dirs.pop() else { break };
            let listed = read(&dir, "cgroup.procs").unwrap_or_default();
            members.extend(listed.lines().filter_map(text::number::<u32>));
            let children =
                dir.names().into_iter().flatten().filter_map(|name| dir.child(name).ok()?);
            dirs.extend(children.filter(Node::is_dir));
        }
        members
    }

    /// The path is a user's word, so it is confined to cgroupfs. `None` if the cgroup is gone.
    fn open(&self) -> io::Result<Option<Node>> {
        let dir = Tree::new(Node::at(CWD, CGROUPS)?).dir(&self.path)?;
        Ok(dir.filter(|dir| dir.stat.st_ino == self.inode && Cgroupfs::of(dir).is_some()))
    }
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
