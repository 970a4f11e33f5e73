//! The mount points and links that the hook makes in a container's root, and taking them out again.
//!
//! An engine may make an image of the root, in which an empty `libcuda` or `nvidia-smi` would pass
//! for the driver. Links into a file system of ours would leave no empty file, but NVIDIA's own
//! hook refuses to start an image that has a link where it wants to mount. So the hook lists what
//! it makes in the bundle, a line of JSON for each run, and a `poststop` hook removes it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::ld_cache::{self, Cache};
use rungpu_linux::tree::{Node, split};
use rungpu_linux::{file, processes};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::rootfs::Rootfs;
use crate::request::Container;
use crate::state;

const VERSION: u32 = 1;
const MAX_SIZE: usize = 4 << 20;

/// Paths in the container.
#[derive(Deserialize, Serialize)]
pub struct Made {
    version: u32,
    pub mount_points: Vec<PathBuf>,
    pub links: Vec<PathBuf>,
}

impl Made {
    pub fn nothing() -> Self {
        Self { version: VERSION, mount_points: Vec::new(), links: Vec::new() }
    }

    pub fn add_to(&self, mut list: File) -> Result<()> {
        Ok(list.write_all((serde_json::to_string(self)? + "\n").as_bytes())?)
    }
}

pub fn open_list(path: &Path) -> Result<File> {
    let list = File::options().append(true).create(true).mode(0o600).open(path);
    list.with_context(|| format!("cannot open {}", path.display()))
}

/// For a container that has ended, and whose root is still mounted on the host.
pub fn tidy(container: &Container) -> Result<()> {
    let list = container.bundle.join(state::MADE_IN_ROOT);
    let runs = match read_list(&list) {
        Ok(runs) => runs,
        Err(_) if !list.exists() => return Ok(()),
        Err(error) => return Err(error.context(format!("cannot read {}", list.display()))),
    };
    let rootfs = Rootfs::open(container)?;
    // Removing a mount point would unmount the driver in the other container.
    if processes::pids().any(|pid| has_root(pid, &rootfs)) {
        log::debug!("leaving the mount points: another container runs from the same root");
        return Ok(());
    }
    let mut removed = HashSet::new();
    for path in runs.iter().flat_map(|made| &made.mount_points) {
        if remove_if(&rootfs, path, |kind, size| kind.is_file() && size == 0)? {
            removed.extend(path.file_name());
        }
    }
    for path in runs.iter().flat_map(|made| &made.links) {
        let is_dangling = rootfs.tree.resolve(path)?.is_none();
        if is_dangling && remove_if(&rootfs, path, |kind, _| kind.is_symlink())? {
            removed.extend(path.file_name());
        }
    }
    drop_from_cache(&rootfs, &removed).context("cannot update the container's ld.so.cache")?;
    Ok(fs::remove_file(list)?)
}

fn read_list(path: &Path) -> Result<Vec<Made>> {
    let text = file::read(path, MAX_SIZE)?;
    let mut runs = Vec::new();
    for made in serde_json::Deserializer::from_slice(&text).into_iter::<Made>() {
        let made = made?;
        ensure!(made.version == VERSION, "it was written by a newer rungpu");
        runs.push(made);
    }
    Ok(runs)
}

fn has_root(pid: u32, rootfs: &Rootfs) -> bool {
    Node::at(rustix::fs::CWD, format!("/proc/{pid}/root")).is_ok_and(|root| rootfs.is_root(&root))
}

/// The container may have put something of its own there, so `is_ours` gets its type and size.
fn remove_if(
    rootfs: &Rootfs,
    path: &Path,
    is_ours: impl Fn(FileType, i64) -> bool,
) -> Result<bool> {
    let remove = || -> io::Result<bool> {
        let Some((dir, name)) = own_parent(rootfs, path)? else { return Ok(false) };
        let Some(found) = dir.stat_child(name)? else { return Ok(false) };
        if !is_ours(FileType::from_raw_mode(found.st_mode), found.st_size) {
            return Ok(false);
        }
        rustix::fs::unlinkat(&dir, name, AtFlags::empty())?;
        Ok(true)
    };
    remove().with_context(|| format!("cannot remove the container's {}", path.display()))
}

fn own_parent<'a>(rootfs: &Rootfs, path: &'a Path) -> io::Result<Option<(Node, &'a OsStr)>> {
    let Some((parent, name)) = split(path) else { return Ok(None) };
    Ok(rootfs.tree.dir(parent)?.filter(|dir| rootfs.owns(dir)).map(|dir| (dir, name)))
}

/// Programs also ask `ldconfig -p` whether there is a driver. `removed` are only names, since the
/// container's own `ldconfig` may have listed them under other paths.
fn drop_from_cache(rootfs: &Rootfs, removed: &HashSet<&OsStr>) -> Result<()> {
    let Some((etc, name)) = own_parent(rootfs, Path::new(ld_cache::PATH))? else { return Ok(()) };
    let Some(old) = etc.child(name)? else { return Ok(()) };
    let bytes = old.read(ld_cache::MAX_SIZE)?;
    let Some(mut cache) = Cache::parse(&bytes) else { return Ok(()) };
    let before = cache.entries().len();
    cache.retain(|entry| {
        let path = Path::new(OsStr::from_bytes(&entry.path));
        let was_ours = path.file_name().is_some_and(|name| removed.contains(name));
        !was_ours || !matches!(rootfs.tree.resolve(path), Ok(None))
    });
    if cache.entries().len() == before {
        return Ok(());
    }

    let old = old.reopen(OFlags::RDONLY)?.metadata()?;
    let temporary = file::temporary_name()?;
    let replace = || -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut new = File::from(rustix::fs::openat(&etc, &temporary, flags, Mode::empty())?);
        new.write_all(&cache.to_bytes())?;
        std::os::unix::fs::fchown(&new, Some(old.uid()), Some(old.gid()))?;
        rustix::fs::fchmod(&new, Mode::from(0o644))?;
        // The next start scans the directories that have changed since this time.
        new.set_times(FileTimes::new().set_modified(old.modified()?))?;
        Ok(rustix::fs::renameat(&etc, &temporary, &etc, name)?)
    };
    let replaced = replace();
    if replaced.is_err() {
        let _ = rustix::fs::unlinkat(&etc, &temporary, AtFlags::empty());
    }
    Ok(replaced?)
}
