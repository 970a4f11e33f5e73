//! The container's first process, through which we reach its namespaces.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rungpu_linux::file;
use rungpu_linux::processes::{self, ProcessCGroup};
use rungpu_linux::tree::{Node, Tree, identity};
use rustix::fs::{CWD, Mode, OFlags};

use super::namespaces::Namespaces;

pub struct Process {
    pub pid: u32,
    /// Its directory in procfs, which stays with the process even if the pid is used again.
    dir: Node,
}

impl Process {
    /// Fails unless the process is in a container and we are not.
    pub fn open(pid: u32) -> Result<Self> {
        let dir = Node::at(CWD, format!("/proc/{pid}"))
            .with_context(|| format!("the container is not running (its state has pid {pid})"))?;
        let process = Self { pid, dir };
        // As a createContainer hook we would see the host's procfs from the container's pid
        // namespace, and might have been given the image's environment.
        let as_procfs_knows_us = fs::read_link("/proc/self").unwrap_or_default();
        ensure!(
            as_procfs_knows_us == Path::new(&std::process::id().to_string())
                && !process.shares("mnt")?,
            "rungpu-hook must run outside a container that has its own mount namespace: make it a \
             prestart or createRuntime hook"
        );
        Ok(process)
    }

    /// The container's root, with the mounts that the container sees.
    ///
    /// A runtime runs its hooks before `pivot_root`, but someone who runs ours by hand comes
    /// after it.
    pub fn root(&self, rootfs: &Path) -> Result<Node> {
        let root = self.own_root()?;
        let expected = identity(&rustix::fs::stat(rootfs)?);
        if identity(&root.stat) == expected {
            return Ok(root);
        }
        let found = Tree::new(root).dir(rootfs)?;
        found.filter(|dir| identity(&dir.stat) == expected).with_context(|| {
            format!("process {} does not have {} as its root", self.pid, rootfs.display())
        })
    }

    pub fn own_root(&self) -> Result<Node> {
        Node::at(&self.dir, "root").context("cannot open the container's root")
    }

    /// Whether it has the root that it will keep, and the host's files are gone from its sight.
    pub fn has_pivoted(&self, root: &Tree) -> Result<bool> {
        Ok(identity(&Node::at(&self.dir, "root")?.stat) == identity(&rustix::fs::fstat(root)?))
    }

    /// Both are opened now: once in its user namespace, we may no longer open the other.
    pub fn namespaces(&self) -> Result<Namespaces> {
        let users = (!self.shares("user")?).then(|| self.open_file("ns/user"));
        Ok(Namespaces::new(users.transpose()?, self.open_file("ns/mnt")?))
    }

    /// Whether another process is in this container.
    pub fn has_member(&self, pid: u32) -> bool {
        let theirs = || rustix::fs::stat(format!("/proc/{pid}/ns/mnt"));
        pid == self.pid || self.is_in("mnt", theirs()).unwrap_or(false)
    }

    pub fn cgroups(&self) -> Result<Vec<ProcessCGroup>> {
        let bytes = file::read_limited(self.open_file("cgroup")?, 64 << 10)?;
        processes::parse_cgroups(&bytes)
            .with_context(|| format!("cannot read /proc/{}/cgroup", self.pid))
    }

    fn shares(&self, namespace: &str) -> Result<bool> {
        match rustix::fs::stat(format!("/proc/self/ns/{namespace}")) {
            // A kernel can be built without user namespaces.
            Err(rustix::io::Errno::NOENT) => Ok(true),
            ours => self.is_in(namespace, ours),
        }
    }

    fn is_in(&self, namespace: &str, other: rustix::io::Result<rustix::fs::Stat>) -> Result<bool> {
        let its = rustix::fs::fstat(self.open_file(&format!("ns/{namespace}"))?)?;
        Ok(identity(&its) == identity(&other?))
    }

    fn open_file(&self, name: &str) -> Result<File> {
        let fd =
            rustix::fs::openat(&self.dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let file = fd.map(File::from).map_err(io::Error::from);
        file.with_context(|| format!("cannot open /proc/{}/{name}", self.pid))
    }
}
