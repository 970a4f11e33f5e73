//! Carrying out prepared work from inside the container's mount namespace.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::mount::{Mounter, Source};
use super::overlay;
use super::prepare::{Job, Task, Work};
use super::rootfs::{Rootfs, same_mount};
use crate::file;
use crate::tree::{Node, split};

pub fn apply(rootfs: &Rootfs, mounter: &Mounter, work: Work) -> Result<()> {
    let mut site = Site {
        rootfs,
        mounter,
        mounts: overlay::cover(rootfs, mounter, work.read_only)?.into_iter().map(Rc::new).collect(),
        dirs: HashMap::new(),
        temporary: file::temporary_name()?,
    };
    for Task { path, optional, job } in work.tasks {
        log::debug!("providing {}", path.display());
        match site.run(&path, job).with_context(|| format!("cannot provide {}", path.display())) {
            Err(error) if optional => log::warn!("{error:#}"),
            done => done?,
        }
    }
    // Otherwise they would be writable places, on the loader's path, in a read-only root.
    site.mounts.iter().try_for_each(|mount| mounter.seal(mount))
}

struct Site<'a> {
    rootfs: &'a Rootfs,
    mounter: &'a Mounter,
    /// The file systems that we have mounted.
    mounts: Vec<Rc<Node>>,
    /// Each directory is resolved once.
    dirs: HashMap<PathBuf, Rc<Node>>,
    /// The name under which a file is made before it is renamed into place.
    temporary: String,
}

impl Site<'_> {
    fn run(&mut self, path: &Path, job: Job) -> Result<()> {
        let (parent, name) = split(path).context("it is not the name of a file")?;
        match job {
            Job::Bind(source) => {
                let dir = self.dir(parent)?;
                self.bind(source, &dir, name)
            }
            Job::Link(target) => {
                let dir = self.dir(parent)?;
                self.link(&dir, name, &target)
            }
            Job::Write(contents) => {
                let dir = self.dir(parent)?;
                self.write(&dir, name, &contents)
            }
            Job::Tmpfs => {
                let dir = match self.rootfs.in_procfs(parent)? {
                    Some(dir) => Rc::new(dir),
                    None => self.dir(parent)?,
                };
                // Never through a link, which would let the image choose what gets hidden.
                let point = subdirectory(&dir, name)?;
                let tmpfs = Rc::new(self.mounter.tmpfs(self.rootfs, &dir, name, &point)?);
                self.dirs.insert(path.to_owned(), Rc::clone(&tmpfs));
                self.mounts.push(tmpfs);
                Ok(())
            }
        }
    }

    /// The directory at `path`, which is made if it is missing.
    fn dir(&mut self, path: &Path) -> Result<Rc<Node>> {
        if let Some(dir) = self.dirs.get(path) {
            return Ok(Rc::clone(dir));
        }
        let nearest = self.rootfs.tree.nearest(path)?;
        let (mut dir, missing) =
            nearest.with_context(|| format!("{} is not a directory", path.display()))?;
        for name in missing {
            self.check_ours(&dir, path)?;
            dir = subdirectory(&dir, &name)?;
        }
        self.check_ours(&dir, path)?;
        Ok(Rc::clone(self.dirs.entry(path.to_owned()).or_insert(Rc::new(dir))))
    }

    fn check_ours(&self, dir: &Node, path: &Path) -> Result<()> {
        let ours =
            self.mounts.iter().any(|mount| same_mount(dir, &**mount)) || self.rootfs.owns(dir);
        ensure!(ours, "{} is on a mount that is not the container's own", path.display());
        Ok(())
    }

    fn bind(&self, source: Source, dir: &Node, name: &OsStr) -> Result<()> {
        if source.is_dir() {
            return self.mounter.bind(source, dir, name, &subdirectory(dir, name)?);
        }
        let create =
            |name: &OsStr| fs::mknodat(dir, name, FileType::RegularFile, Mode::from(0o644), 0);
        let point = match dir.child(name)? {
            Some(point) if !point.kind().is_symlink() => Some(point),
            Some(_) => {
                self.replace(dir, name, |temporary| Ok(create(temporary)?))?;
                dir.child(name)?
            }
            None => {
                unless_present(create(name))?;
                dir.child(name)?
            }
        };
        let point = point.filter(|point| !point.is_dir() && !point.kind().is_symlink());
        self.mounter.bind(source, dir, name, &point.context("the image has a directory there")?)
    }

    fn link(&self, dir: &Node, name: &OsStr, target: &Path) -> Result<()> {
        if unless_present(fs::symlinkat(target, dir, name))? {
            return Ok(());
        }
        match dir.link_target(name)? {
            Some(old) if old == target => Ok(()),
            // It is the library itself, reached through a link to its directory.
            None if target.file_name() == Some(name) => Ok(()),
            _ => self.replace(dir, name, |temporary| Ok(fs::symlinkat(target, dir, temporary)?)),
        }
    }

    fn write(&self, dir: &Node, name: &OsStr, contents: &[u8]) -> Result<()> {
        self.replace(dir, name, |temporary| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = fs::openat(dir, temporary, flags, Mode::from(0o644))?;
            Ok(File::from(file).write_all(contents)?)
        })
    }

    /// A rename replaces a link rather than following it, and never leaves the name missing.
    fn replace(
        &self,
        dir: &Node,
        name: &OsStr,
        create: impl FnOnce(&OsStr) -> Result<()>,
    ) -> Result<()> {
        let temporary = OsStr::new(&self.temporary);
        let placed = create(temporary).and_then(|()| Ok(fs::renameat(dir, temporary, dir, name)?));
        placed.inspect_err(|_| {
            let _ = fs::unlinkat(dir, temporary, AtFlags::empty());
        })
    }
}

/// A directory in `dir`, which is made if it is missing. A link is not one.
pub fn subdirectory(dir: &Node, name: &OsStr) -> Result<Node> {
    let existing = dir.child(name)?;
    if existing.is_none() {
        unless_present(fs::mkdirat(dir, name, Mode::from(0o755)))?;
    }
    let found = existing.map_or_else(|| dir.child(name), |node| Ok(Some(node)))?;
    found.filter(Node::is_dir).with_context(|| format!("{} is not a directory", name.display()))
}

/// Whether something was created. Another container with the same root may have been first.
fn unless_present(created: rustix::io::Result<()>) -> rustix::io::Result<bool> {
    match created {
        Err(Errno::EXIST) => Ok(false),
        created => created.map(|()| true),
    }
}
