//! Reading a directory tree as if it were `/`: an image, or the root of a driver container.
//!
//! No link and no `..` leads out of the tree, however it changes meanwhile. A path that leads
//! nowhere is `None`, not an error.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

/// The most links and missing directories that we follow by hand in one path.
const MAX_STEPS: usize = 24;

/// What tells one file from every other.
pub fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

pub struct Tree(pathrs::Root);

/// A descriptor that names a file without having opened it: a FIFO cannot block it, and no
/// driver sees it.
pub struct Node {
    fd: OwnedFd,
    /// As it was when the node was resolved.
    pub stat: Stat,
}

impl Tree {
    pub fn new(root: Node) -> Self {
        Self(pathrs::Root::from_fd(root.fd))
    }

    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<Option<Node>> {
        // pathrs makes this call too, but reads procfs to describe each failure, and most of ours
        // only say that the image lacks something. It has the retries and the fallback.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        match fs::openat2(self, path.as_ref(), flags, Mode::empty(), inside) {
            Err(Errno::NOSYS | Errno::PERM | Errno::AGAIN) => {}
            fd => return unless_absent(fd)?.map(Node::new).transpose(),
        }
        match self.0.resolve(path) {
            Ok(handle) => Node::new(handle.into()).map(Some),
            Err(error) => match error.kind() {
                pathrs::error::ErrorKind::OsError(Some(code)) => {
                    unless_absent(Err(Errno::from_raw_os_error(code)))
                }
                _ => Err(io::Error::other(error)),
            },
        }
    }

    pub fn dir(&self, path: impl AsRef<Path>) -> io::Result<Option<Node>> {
        Ok(self.resolve(path)?.filter(Node::is_dir))
    }

    /// Opens a regular file for reading.
    pub fn file(&self, path: impl AsRef<Path>) -> io::Result<Option<File>> {
        self.resolve(path)?.map_or(Ok(None), |node| node.open())
    }

    /// The file at `path` and the directory that holds it, once links are followed.
    pub fn with_holder(&self, path: &Path) -> io::Result<Option<(Node, Node)>> {
        let mut path = path.to_owned();
        for _ in 0..MAX_STEPS {
            let Some((parent, name)) = split(&path) else { break };
            let Some(dir) = self.dir(parent)? else { break };
            let Some(file) = dir.child(name)? else { break };
            if !file.kind().is_symlink() {
                return Ok(Some((file, dir)));
            }
            let Some(target) = dir.link_target(name)? else { break };
            path = parent.join(target);
        }
        Ok(None)
    }

    /// The last directory that exists on the way to `path`, and the names that are missing
    /// beneath it. A dangling link is followed to where its target would be.
    pub fn nearest(&self, path: &Path) -> io::Result<Option<(Node, Vec<OsString>)>> {
        // The names are gathered from the last to the first.
        let (mut path, mut missing) = (path.to_owned(), Vec::<OsString>::new());
        for _ in 0..MAX_STEPS {
            let Some(node) = self.resolve(&path)? else {
                let Some((parent, name)) = split(&path) else { break };
                missing.push(name.to_owned());
                path = parent.to_owned();
                continue;
            };
            if !node.is_dir() {
                break;
            }
            let Some(target) = missing.last().map_or(Ok(None), |name| node.link_target(name))?
            else {
                missing.reverse();
                return Ok(Some((node, missing)));
            };
            missing.pop();
            path.push(target);
        }
        Ok(None)
    }
}

/// A path's directory and its last name.
pub fn split(path: &Path) -> Option<(&Path, &OsStr)> {
    path.parent().zip(path.file_name())
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Node {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let stat = fs::fstat(&fd)?;
        Ok(Self { fd, stat })
    }

    /// Resolves a trusted path, which may lead anywhere.
    pub fn at(dir: impl AsFd, path: impl AsRef<Path>) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Self::new(fs::openat(dir, path.as_ref(), flags, Mode::empty())?)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind().is_dir()
    }

    /// An entry of this directory. A link is not followed.
    pub fn child(&self, name: impl AsRef<OsStr>) -> io::Result<Option<Node>> {
        Self::child_of(self, name)
    }

    pub fn child_of(dir: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<Option<Node>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fd = fs::openat(dir, name.as_ref(), flags, Mode::empty());
        unless_absent(fd)?.map(Self::new).transpose()
    }

    /// What is at a relative path beneath this directory, if no part of that is a link.
    pub fn descend(&self, path: &Path) -> io::Result<Option<Node>> {
        let mut node = self.child(".")?;
        for name in path {
            node = node.map(|dir| dir.child(name)).transpose()?.flatten();
        }
        Ok(node.filter(|node| !node.kind().is_symlink()))
    }

    /// The status of an entry of this directory. A link is not followed.
    pub fn stat_child(&self, name: &OsStr) -> io::Result<Option<Stat>> {
        unless_absent(fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW))
    }

    /// What an entry of this directory points to, if it is a link.
    pub fn link_target(&self, name: &OsStr) -> io::Result<Option<PathBuf>> {
        match fs::readlinkat(self, name, Vec::new()) {
            Err(Errno::INVAL) => Ok(None),
            target => Ok(unless_absent(target)?.map(|t| OsString::from_vec(t.into_bytes()).into())),
        }
    }

    /// The names in this directory, unsorted. Those that are not UTF-8 are none of ours.
    pub fn names(&self) -> io::Result<impl Iterator<Item = String> + use<>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = fs::Dir::new(fs::openat(self, ".", flags, Mode::empty())?)?;
        let names = entries.map_while(Result::ok);
        let names = names.map(|entry| entry.file_name().to_string_lossy().into_owned());
        Ok(names.filter(|name| name != "." && name != ".."))
    }

    /// Opens this very file for reading, if it is a regular one with something in it.
    ///
    /// The files of procfs say that they are empty, and some of them block when read.
    pub fn open(&self) -> io::Result<Option<File>> {
        if !self.kind().is_file() || self.stat.st_size == 0 {
            return Ok(None);
        }
        self.reopen(OFlags::RDONLY).map(Some)
    }

    /// Without NONBLOCK, a FIFO or whoever holds a lease on a file could hold us up.
    pub fn reopen(&self, access: OFlags) -> io::Result<File> {
        let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::open(self.proc_path(), flags, Mode::empty())?.into())
    }

    /// The content of this file, which is empty unless it is a regular one.
    pub fn read(&self, limit: usize) -> io::Result<Vec<u8>> {
        let Some(file) = self.open()? else {
            return Ok(Vec::new());
        };
        let size = usize::try_from(self.stat.st_size).unwrap_or(usize::MAX);
        if size > limit {
            let message = format!("it has {size} bytes, and the limit is {limit}");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        let mut bytes = Vec::with_capacity(size);
        file.take(size as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The path of this file on the host, without links.
    pub fn host_path(&self) -> io::Result<PathBuf> {
        std::fs::read_link(self.proc_path())
    }

    fn proc_path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn unless_absent<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
