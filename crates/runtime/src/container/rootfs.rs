//! A container's root, and which parts of it are ours to change.
//!
//! The image is, and so is a tmpfs that the runtime made for this container. What the user bound
//! in from the host is not, whatever link in the image leads there.

use std::cell::OnceCell;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::tree::{Node, Tree, identity};
use rustix::fs::{self, Stat, StatVfsMountFlags};
use rustix::io::Errno;

use crate::installation::TIDY_FLAG;
use crate::request::Container;
use crate::state;

pub struct Rootfs {
    pub tree: Tree,
    /// Where to list what we make in it, if that is to be removed when the container ends.
    pub(super) leftover_list: Option<PathBuf>,
    root: (u64, u64),
    /// Where the user's bind mounts are, and the identities of what they show.
    bound: Vec<(PathBuf, (u64, u64))>,
    /// The file system of the host's `/dev`, which a caller may have bound in without telling us.
    hosts_dev: u64,
    tmpfs_paths: Vec<PathBuf>,
    tmpfs_mounts: OnceCell<Vec<Node>>,
}

impl Rootfs {
    /// The container's root on the host, without links. Fails if mounting there would change the host.
    pub fn path(container: &Container) -> Result<PathBuf> {
        let path = container.root.as_ref().context("config.json has no root.path")?;
        let real =
            path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
        ensure!(
            real != Path::new("/"),
            "root.path is the host's own root, which rungpu does not change"
        );
        ensure!(
            !container.lacks_mount_namespace,
            "the container has no mount namespace of its own, so the driver would be mounted on the \
             host; add {{\"type\": \"mount\"}} to linux.namespaces in config.json"
        );
        Ok(real)
    }

    /// The root as our own mount namespace shows it.
    pub fn open(container: &Container) -> Result<Self> {
        Ok(Self::new(Node::at(fs::CWD, Self::path(container)?)?, container))
    }

    pub fn new(root: Node, container: &Container) -> Self {
        let bound = container.mounts.iter().filter_map(|mount| {
            let source = fs::stat(mount.bound.as_ref()?);
            Some((mount.destination.clone(), source.as_ref().map_or((0, 0), identity)))
        });
        let tmpfs = container.mounts.iter().filter(|mount| mount.is_tmpfs);
        Self {
            root: identity(&root.stat),
            tree: Tree::new(root),
            leftover_list: leftover_list(container),
            bound: bound.collect(),
            hosts_dev: fs::stat("/dev").map_or(0, |dev| dev.st_dev),
            tmpfs_paths: tmpfs.map(|mount| mount.destination.clone()).collect(),
            tmpfs_mounts: OnceCell::new(),
        }
    }

    /// Whether we may create and mount things in this directory.
    pub fn owns(&self, dir: &Node) -> bool {
        same_mount(dir, &self.tree) || self.tmpfs_mounts().iter().any(|tmpfs| is_on(dir, tmpfs))
    }

    /// Whether there is, or we can make, a directory of ours at `path`.
    pub fn has_room_at(&self, path: &Path) -> Result<bool> {
        let Some((dir, _)) = self.tree.nearest(path)? else {
            return Ok(false);
        };
        // A read-only directory gets an overlay, but one over the root would not be seen.
        Ok(self.owns(&dir) && !(self.is_root(&dir) && is_read_only(&dir)?))
    }

    pub fn is_root(&self, dir: &Node) -> bool {
        identity(&dir.stat) == self.root
    }

    /// Whether what is made in this directory outlasts the container's mounts.
    pub fn keeps(&self, dir: &Node) -> bool {
        let (device, _) = self.root;
        dir.stat.st_dev == device
    }

    /// Whether this is something that the user bound in.
    pub fn is_bound(&self, file: &Stat) -> bool {
        self.bound.iter().any(|(_, source)| *source == identity(file))
    }

    /// Whether a mount at `path` would hide one of the user's.
    pub fn has_bound_beneath(&self, path: &Path) -> bool {
        self.bound.iter().any(|(destination, _)| destination.starts_with(path))
    }

    /// Whether this is a tmpfs that shows nothing of the host.
    pub fn is_private_tmpfs(&self, dir: &Node) -> bool {
        let mut hosts = self.bound.iter().map(|(_, (device, _))| *device).chain([self.hosts_dev]);
        let hosts = hosts.any(|device| device == dir.stat.st_dev);
        !hosts && fs::fstatfs(dir).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC)
    }

    /// A directory beneath `/proc`, if that is the container's own procfs.
    ///
    /// No link is followed on the way. The runtime trusts what it finds in procfs, so an image
    /// must have no say in what gets covered there.
    pub fn in_procfs(&self, path: &Path) -> io::Result<Option<Node>> {
        let Ok(rest) = path.strip_prefix("/proc") else {
            return Ok(None);
        };
        let is_procfs =
            |dir: &Node| fs::fstatfs(dir).is_ok_and(|fs| fs.f_type == fs::PROC_SUPER_MAGIC);
        let procfs = Node::child_of(&self.tree, "proc")?;
        let procfs = procfs.filter(|dir| is_procfs(dir) && !self.is_bound(&dir.stat));
        let dir = procfs.map(|procfs| procfs.descend(rest)).transpose()?.flatten();
        Ok(dir.filter(Node::is_dir))
    }

    /// The content of a regular file; anything else is empty.
    ///
    /// We may copy it to where the container can read it. So a file of the host counts only at
    /// the path where the user mounted it, not where a link in the image leads to it.
    pub fn read(&self, path: &Path, limit: usize) -> Result<Vec<u8>> {
        let read = || -> io::Result<Vec<u8>> {
            let placed = self.bound.iter().any(|(destination, _)| path.starts_with(destination));
            match self.tree.with_holder(path)? {
                Some((file, dir)) if placed || self.owns(&dir) && !self.is_bound(&file.stat) => {
                    file.read(limit)
                }
                _ => Ok(Vec::new()),
            }
        };
        read().with_context(|| format!("cannot read the container's {}", path.display()))
    }

    fn tmpfs_mounts(&self) -> &[Node] {
        self.tmpfs_mounts.get_or_init(|| {
            let dirs = self.tmpfs_paths.iter().filter_map(|path| self.tree.dir(path).ok()?);
            dirs.filter(|dir| self.is_private_tmpfs(dir)).collect()
        })
    }
}

/// Whether two directories are on one mount, not merely on one file system.
///
/// `rename` checks that first, and then refuses to rename `.`. Mount ids would do too, but
/// before Linux 5.8 they are only in a procfs file that we cannot read as the container's user.
pub fn same_mount(a: impl AsFd, b: impl AsFd) -> bool {
    fs::renameat(a, ".", b, ".") == Err(Errno::BUSY)
}

/// The same for a tmpfs or an overlay, whose directories all have one device. That saves most calls.
pub fn is_on(dir: &Node, mount: &Node) -> bool {
    dir.stat.st_dev == mount.stat.st_dev && same_mount(dir, mount)
}

pub fn is_read_only(dir: &Node) -> io::Result<bool> {
    Ok(fs::fstatvfs(dir)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Where to list what is made in this container, if a hook is going to remove it.
fn leftover_list(container: &Container) -> Option<PathBuf> {
    let mut arguments = container.hooks.iter().flat_map(|hook| &hook.args);
    arguments
        .any(|argument| argument == TIDY_FLAG)
        .then(|| container.bundle.join(state::MADE_IN_ROOT))
}
