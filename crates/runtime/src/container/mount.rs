//! Mounting by descriptor, on kernels with the new mount API and without it.
//!
//! `mount(2)` takes only paths. We give it descriptor numbers, relative to our directory of
//! descriptors in the host's procfs, which is the working directory from [`Mounter::start`] on.

use rustix::fs::Mode;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::tree::{Node, identity};
use rungpu_linux::{mountinfo, sys};
use rustix::fs::{self, CWD, FileType, Stat};
use rustix::io::Errno;
use rustix::mount::{
    self, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
};

use super::rootfs::{Rootfs, same_mount};
use crate::plan::Access;

/// What the mount table shows as the source of our own file systems.
pub const SOURCE: &str = "rungpu";

/// Whether we have given the driver to the container of this process. An image cannot forge that.
pub fn has_our_mounts(pid: u32) -> bool {
    mountinfo::of(pid).iter().any(|mount| mount.source == Path::new(SOURCE))
}

/// Something on the host that is to be mounted in the container.
pub struct Source {
    path: PathBuf,
    stat: Stat,
    flags: MountFlags,
    /// A mount of it that belongs to no namespace yet, if we could make one.
    detached: Option<OwnedFd>,
    /// Whether that has its flags already.
    restricted: bool,
}

impl Source {
    /// A link is refused: one source is in `/tmp`, where any user could put one.
    pub fn open(path: PathBuf, access: Access) -> io::Result<Self> {
        let flags = MountFlags::NOSUID
            | match access {
                Access::ReadOnly => MountFlags::RDONLY | MountFlags::NODEV,
                Access::Writable => MountFlags::NODEV,
                Access::Channel => MountFlags::NODEV | MountFlags::NOEXEC,
                Access::Device => MountFlags::RDONLY | MountFlags::NOEXEC,
                Access::DeviceDir => MountFlags::NOEXEC,
            };
        let clone = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let detached = match mount::open_tree(CWD, &path, clone) {
            // Before Linux 5.2, under a seccomp filter, or rootless.
            Err(Errno::NOSYS | Errno::PERM) => None,
            tree => Some(tree.map_err(|error| about(&path, error))?),
        };
        let stat = detached.as_ref().map_or_else(|| fs::lstat(&path), fs::fstat);
        let stat = stat.map_err(|error| about(&path, error))?;
        if FileType::from_raw_mode(stat.st_mode).is_symlink() {
            return Err(io::Error::other(format!("the host's {} is a link", path.display())));
        }
        // These four flags have the same values in both interfaces.
        let attributes = MountAttrFlags::from_bits_retain(flags.bits());
        let restricted = detached
            .as_ref()
            .is_some_and(|tree| sys::mount::restrict(tree.as_fd(), attributes).is_ok());
        Ok(Self { path, stat, flags, detached, restricted })
    }

    pub fn is_dir(&self) -> bool {
        FileType::from_raw_mode(self.stat.st_mode).is_dir()
    }

    /// What the host's node is like, if this is a character device.
    pub fn device(&self) -> Option<Stat> {
        FileType::from_raw_mode(self.stat.st_mode).is_char_device().then_some(self.stat)
    }

    /// Whether it can be mounted in a namespace that does not show its path.
    pub fn is_detached(&self) -> bool {
        self.detached.is_some()
    }

    fn is(&self, node: &Node) -> bool {
        identity(&node.stat) == identity(&self.stat)
    }
}

fn about(path: &Path, error: Errno) -> io::Error {
    io::Error::new(error.kind(), format!("the host's {}: {error}", path.display()))
}

pub struct Mounter {
    /// Our own directory in the host's procfs. The container's procfs does not know us.
    pub procfs: Node,
    /// The mount option that gives a new file system the container's SELinux label.
    context: String,
}

impl Mounter {
    pub fn new(label: Option<&str>) -> Result<Self> {
        ensure!(
            !label.is_some_and(|label| label.contains('"')),
            "linux.mountLabel has a quote in it"
        );
        Ok(Self {
            procfs: Node::at(CWD, "/proc/self").context("cannot open /proc/self")?,
            context: label.map(|label| format!(",context=\"{label}\"")).unwrap_or_default(),
        })
    }

    /// Whether SELinux confines the container.
    pub fn has_label(&self) -> bool {
        !self.context.is_empty()
    }

    /// To be called in the container's namespace: joining it changes the working directory.
    pub fn start(self) -> Result<Self> {
        rustix::process::fchdir(Node::at(&self.procfs, "fd")?)?;
        Ok(self)
    }

    /// Mounts `source` on `point`, which is `name` in `dir`.
    pub fn bind(&self, source: Source, dir: &Node, name: &OsStr, point: &Node) -> Result<()> {
        if let Some(tree) = &source.detached {
            let by_descriptor =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            mount::move_mount(tree, "", point, "", by_descriptor).context("move_mount")?;
            return if source.restricted { Ok(()) } else { restrict(tree, source.flags) };
        }
        // mount(2) takes a source only from our own namespace. Before pivot_root that still has
        // the host's files, and after it the path would lead into the image.
        let inside = Node::at(CWD, &source.path).ok().filter(|inside| source.is(inside));
        let inside = inside
            .with_context(|| format!("the host's {} is out of reach", source.path.display()))?;
        mount::mount_bind(path(&inside), path(point)).context("mount")?;
        // `point` is still the file beneath the mount.
        let mounted = dir.child(name)?.filter(|mounted| source.is(mounted));
        restrict(mounted.context("it was moved while it was being mounted")?, source.flags)
    }

    /// Mounts a tmpfs on `point`, which is `name` in `dir`, and returns its root.
    pub fn tmpfs(&self, rootfs: &Rootfs, dir: &Node, name: &OsStr, point: &Node) -> Result<Node> {
        self.mount("tmpfs", point, "mode=755")?;
        let is_new = |root: &Node| root.stat.st_dev != dir.stat.st_dev && !same_mount(root, dir);
        let root = dir.child(name)?.filter(|root| is_new(root) && rootfs.is_private_tmpfs(root));
        root.context("it was moved while it was being mounted")
    }

    /// Mounts a new file system on `point`, or on what is mounted there.
    pub fn mount(&self, fs_type: &str, point: &Node, options: &str) -> Result<()> {
        let options = CString::new(format!("{options}{}", self.context))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        mount::mount(SOURCE, path(point), fs_type, flags, options.as_c_str())
            .with_context(|| format!("cannot mount {fs_type}"))
    }

    /// Mounts a tmpfs in which device nodes work. `point` is a path of the host's.
    pub fn tmpfs_for_nodes(&self, point: &Path) -> Result<()> {
        let options = CString::new(format!("mode=700{}", self.context))?;
        // Not from `SOURCE`, which marks the file systems that we have mounted whole.
        mount::mount("tmpfs", point, "tmpfs", MountFlags::NOSUID, options.as_c_str())
            .context("cannot mount a tmpfs for device nodes")
    }

    /// Makes one of our file systems read-only.
    pub fn seal(&self, root: &Node) -> Result<()> {
        restrict(root, MountFlags::RDONLY)
    }

    /// The path of a file in the container's mount namespace.
    pub fn path_of(&self, node: &Node) -> io::Result<PathBuf> {
        Ok(OsString::from_vec(fs::readlink(path(node), Vec::new())?.into_bytes()).into())
    }
}

/// The path of a descriptor, for as long as a [`Mounter`] is at work.
pub fn path(fd: impl AsFd) -> String {
    fd.as_fd().as_raw_fd().to_string()
}

/// What `mount_setattr` does in one call. A bind mount joins its source's peer group, through
/// which a later mount on it would reach the host.
fn restrict(root: impl AsFd, flags: MountFlags) -> Result<()> {
    // A remount sets all flags anew, and in a user namespace it may not clear one.
    let kept = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let present = u32::try_from(fs::fstatvfs(&root)?.f_flag.bits() & u64::from(kept.bits()))?;
    let flags = MountFlags::BIND | flags | MountFlags::from_bits_retain(present);
    mount::mount_change(path(&root), MountPropagationFlags::PRIVATE)
        .context("cannot make it private")?;
    mount::mount_remount(path(&root), flags, "").context("cannot restrict the mount")
}

/// A directory in `dir`, which is made if it is missing. A link is not one.
pub fn subdirectory(dir: &Node, name: &OsStr) -> Result<Node> {
    unless_present(fs::mkdirat(dir, name, Mode::from(0o755)))?;
    let found = dir.child(name)?;
    found.filter(Node::is_dir).with_context(|| format!("{} is not a directory", name.display()))
}

/// Whether something was created. The kernel says that a name is taken before it says that the
/// directory cannot be written.
pub fn unless_present(created: rustix::io::Result<()>) -> rustix::io::Result<bool> {
    match created {
        Err(Errno::EXIST) => Ok(false),
        created => created.map(|()| true),
    }
}
