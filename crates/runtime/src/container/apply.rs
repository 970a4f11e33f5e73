//! Carrying out prepared work from inside the container's mount namespace.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rungpu_linux::file;
use rungpu_linux::tree::{Node, split};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::umask;

use super::leftovers::Made;
use super::mount::{Mounter, subdirectory, unless_present};
use super::prepare::{Operation, Task, Work};
use super::rootfs::{Rootfs, is_on};
use super::{labelled, overlay};

/// Returns a warning for each optional task that failed. Nothing is logged from here, where a
/// path may lead into the image.
pub fn apply(rootfs: &Rootfs, mounter: &Mounter, work: Work) -> Result<Vec<String>> {
    // The modes of the container's files must not depend on the engine's umask.
    let engines = umask(Mode::empty());
    let result = run_all(rootfs, mounter, work);
    umask(engines);
    result
}

fn run_all(rootfs: &Rootfs, mounter: &Mounter, work: Work) -> Result<Vec<String>> {
    let mut site = Site {
        rootfs,
        mounter,
        mounts: overlay::cover(rootfs, mounter, work.read_only)?.into_iter().map(Rc::new).collect(),
        dirs: HashMap::new(),
        temporary: file::temporary_name()?,
        made: Made::nothing(),
    };
    let outcome = site.run_each(work.tasks);
    // A start that failed half way has left something too.
    let listed = work.leftover_list.map_or(Ok(()), |list| site.made.add_to(list));
    let mut warnings = outcome?;
    if let Err(error) = listed {
        warnings.push(format!("the driver's mount points will stay in the container: {error:#}"));
    }
    // Otherwise they would be writable places, on the loader's path, in a read-only root.
    site.mounts.iter().try_for_each(|mount| mounter.seal(mount))?;
    Ok(warnings)
}

struct Site<'a> {
    rootfs: &'a Rootfs,
    mounter: &'a Mounter,
    /// The file systems that we have mounted.
    mounts: Vec<Rc<Node>>,
    /// Each directory is resolved once.
    dirs: HashMap<OsString, Rc<Node>>,
    /// The name under which a file is made before it is renamed into place.
    temporary: String,
    made: Made,
}

impl Site<'_> {
    fn run_each(&mut self, tasks: Vec<Task>) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for Task { path, optional, operation } in tasks {
            match self
                .run(&path, operation)
                .with_context(|| format!("cannot provide {}", path.display()))
            {
                Err(error) if optional => warnings.push(format!("{error:#}")),
                done => done?,
            }
        }
        Ok(warnings)
    }

    fn run(&mut self, path: &Path, operation: Operation) -> Result<()> {
        let (parent, name) = split(path).context("it is not the name of a file")?;
        match operation {
            Operation::Bind(source) => {
                let dir = self.dir(parent)?;
                if source.is_dir() {
                    return self.mounter.bind(source, &dir, name, &subdirectory(&dir, name)?);
                }
                if self.mounter.has_label()
                    && let Some(node) = source.device()
                    && labelled::make_node(self.rootfs, &dir, name, &node)?
                {
                    return Ok(());
                }
                let (point, is_new) = self.mount_point(&dir, name)?;
                if is_new && self.rootfs.keeps(&dir) {
                    self.made.mount_points.push(path.to_owned());
                }
                self.mounter.bind(source, &dir, name, &point)
            }
            Operation::Node(source) => {
                let dir = self.dir(parent)?;
                if let Some(node) = source.device()
                    && labelled::make_node(self.rootfs, &dir, name, &labelled::for_all(node))?
                {
                    return Ok(());
                }
                self.run(path, Operation::Bind(source))
            }
            Operation::Link(target) => {
                let dir = self.dir(parent)?;
                let is_new = self.link(&dir, name, &target)?;
                if is_new && self.rootfs.keeps(&dir) {
                    self.made.links.push(path.to_owned());
                }
                Ok(())
            }
            Operation::Write(contents) => {
                let dir = self.dir(parent)?;
                self.write(&dir, name, &contents)
            }
            Operation::Remove => {
                let dir = self.dir(parent)?;
                // A rootless runtime, and our own hook, mount the host's node on an empty file.
                let point = Path::new(&super::mount::path(&*dir)).join(name);
                while unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
                Ok(fs::unlinkat(&*dir, name, AtFlags::empty())?)
            }
            Operation::Unmount => {
                let dir = self.above_mount(parent)?;
                let point = Path::new(&super::mount::path(&*dir)).join(name);
                Ok(unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?)
            }
            Operation::Tmpfs => {
                let dir = self.above_mount(parent)?;
                // Never through a link, which would let the image choose what gets hidden.
                let point = subdirectory(&dir, name)?;
                let tmpfs = Rc::new(self.mounter.tmpfs(self.rootfs, &dir, name, &point)?);
                self.dirs.insert(path.into(), Rc::clone(&tmpfs));
                self.mounts.push(tmpfs);
                Ok(())
            }
        }
    }

    /// A directory in which we may mount a file system. Only that may be in procfs.
    fn above_mount(&mut self, path: &Path) -> Result<Rc<Node>> {
        self.rootfs.in_procfs(path)?.map_or_else(|| self.dir(path), |dir| Ok(Rc::new(dir)))
    }

    /// The directory at `path`, which is made if it is missing.
    fn dir(&mut self, path: &Path) -> Result<Rc<Node>> {
        if let Some(dir) = self.dirs.get(path.as_os_str()) {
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
        Ok(Rc::clone(self.dirs.entry(path.into()).or_insert(Rc::new(dir))))
    }

    fn check_ours(&self, dir: &Node, path: &Path) -> Result<()> {
        let ours = self.mounts.iter().any(|mount| is_on(dir, mount)) || self.rootfs.owns(dir);
        ensure!(ours, "{} is on a mount that is not the container's own", path.display());
        Ok(())
    }

    /// A file to mount on, and whether it had to be made.
    fn mount_point(&self, dir: &Node, name: &OsStr) -> Result<(Node, bool)> {
        let create =
            |name: &OsStr| fs::mknodat(dir, name, FileType::RegularFile, Mode::from(0o644), 0);
        let mut is_new = unless_present(create(name))?;
        let mut point = dir.child(name)?;
        if point.as_ref().is_some_and(|point| point.kind().is_symlink()) {
            self.replace(dir, name, |temporary| Ok(create(temporary)?))?;
            is_new = true;
            point = dir.child(name)?;
        }
        let point = point.filter(|point| !point.is_dir() && !point.kind().is_symlink());
        Ok((point.context("the image has a directory there")?, is_new))
    }

    /// Says whether the link had to be made.
    fn link(&self, dir: &Node, name: &OsStr, target: &Path) -> Result<bool> {
        if unless_present(fs::symlinkat(target, dir, name))? {
            return Ok(true);
        }
        match dir.link_target(name)? {
            Some(old) if old == target => Ok(false),
            // It is the library itself, reached through a link to its directory.
            None if target.file_name() == Some(name) => Ok(false),
            _ => {
                self.replace(dir, name, |temporary| Ok(fs::symlinkat(target, dir, temporary)?))?;
                Ok(true)
            }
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
