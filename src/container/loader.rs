//! Bringing an image's `ld.so.cache` up to date, as a run of `ldconfig` would.
//!
//! Images rely on NVIDIA's toolkit to run it. We look only at what the cache cannot know: a
//! directory that it lacks, or that has changed since it was written.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rustix::fs::Stat;
use rustix::time::{ClockId, clock_gettime};

use super::rootfs::Rootfs;
use crate::format::elf::Object;
use crate::format::ld_cache::{Cache, Entry, compare_names};
use crate::format::{ld_cache, ld_conf};
use crate::host::Library;
use crate::plan::{CONF_FILE, Glibc};
use crate::tree::{Node, identity, split};

/// Processor time, so that a slow disk does not change the outcome.
const MAX_WORK: Duration = Duration::from_millis(600);
const MAX_NAMES: usize = 100_000;
/// The most that the names and paths of scanned libraries may add up to.
const MAX_BYTES: usize = 8 << 20;

pub fn read<'a>(
    scanner: &Scanner,
    file: &'a [u8],
    link_dir: &Path,
    system: Vec<PathBuf>,
) -> Result<Glibc<'a>> {
    let rootfs = scanner.rootfs;
    let our_conf = rootfs.read(Path::new(CONF_FILE), ld_conf::MAX_SIZE).unwrap_or_default();
    // One that we cannot read whole, we do not rewrite.
    let main_conf = rootfs.read(Path::new(ld_conf::PATH), ld_conf::MAX_SIZE).ok();
    let main = main_conf.as_deref().unwrap_or_default();
    let mut named = ld_conf::directories(&ConfFiles { scanner, link_dir, main });
    let ours_is_first = !main.is_empty() && named.first().is_some_and(|dir| dir == link_dir);
    named.retain(|dir| dir != link_dir);
    named.extend(system);

    let mut cache = Cache::parse(file).unwrap_or_default();
    forget_earlier_starts(scanner, &mut cache, &our_conf, &named);
    let written = rootfs.tree.resolve(ld_cache::PATH)?.map(|file| modified(&file.stat));
    refresh(scanner, &mut cache, &distinct(scanner, named), written.unwrap_or_default());
    if scanner.is_spent() {
        log::warn!(
            "the image has too many libraries to scan them all; run ldconfig when it is built"
        );
    }
    Ok(Glibc { main_conf: main_conf.filter(|_| !ours_is_first), cache_file: file, cache, our_conf })
}

/// Drops the entries that were true only of an earlier start: those in the directories that we
/// named then, and those of the empty files that the driver was mounted on.
fn forget_earlier_starts(scanner: &Scanner, cache: &mut Cache, our_conf: &[u8], named: &[PathBuf]) {
    let mut dirs: Vec<&[u8]> = our_conf.split(|&byte| byte == b'\n').take(8).collect();
    dirs.retain(|dir| dir.starts_with(b"/") && named.iter().all(|other| bytes(other) != *dir));
    let is_empty = |entry: &Entry| {
        let path = std::ffi::OsStr::from_bytes(&entry.path);
        !scanner.is_spent()
            && scanner.resolve(Path::new(path)).is_none_or(|file| file.stat.st_size == 0)
    };
    cache.retain(|entry| {
        let was_ours = dirs.iter().any(|dir| *dir == entry.split_path().0);
        !(was_ours || Library::looks_like_one(&entry.name) && is_empty(entry))
    });
}

/// A library directory, with every path that leads to it.
struct Directory {
    node: Node,
    paths: Vec<PathBuf>,
}

impl Directory {
    fn holds(&self, entry: &Entry) -> bool {
        self.paths.iter().any(|path| bytes(path) == entry.split_path().0)
    }
}

fn distinct(scanner: &Scanner, paths: Vec<PathBuf>) -> Vec<Directory> {
    let mut dirs: Vec<Directory> = Vec::new();
    for path in paths {
        let Some(node) = scanner.resolve(&path).filter(Node::is_dir) else { continue };
        match dirs.iter_mut().find(|dir| identity(&dir.node.stat) == identity(&node.stat)) {
            Some(dir) if dir.paths.contains(&path) => {}
            Some(dir) => dir.paths.push(path),
            None => dirs.push(Directory { node, paths: vec![path] }),
        }
    }
    dirs
}

fn refresh(scanner: &Scanner, cache: &mut Cache, dirs: &[Directory], written: (i64, i64)) {
    let mut cached_dirs: Vec<&[u8]> = cache.entries().iter().map(|e| e.split_path().0).collect();
    cached_dirs.dedup();
    let cached_dirs: HashSet<&[u8]> = cached_dirs.into_iter().collect();
    let cached_as =
        |dir: &Directory| dir.paths.iter().find(|p| cached_dirs.contains(bytes(p))).cloned();
    let cached_paths: Vec<Option<PathBuf>> = dirs.iter().map(cached_as).collect();
    for (rank, (dir, cached)) in dirs.iter().zip(&cached_paths).enumerate() {
        if cached.is_some() && modified(&dir.node.stat) <= written || scanner.is_spent() {
            continue;
        }
        let (Some(mut names), Some(path)) =
            (scanner.names(&dir.node), cached.as_ref().or(dir.paths.first()))
        else {
            continue;
        };
        if cached.is_some() {
            let present: HashSet<&[u8]> = names.iter().map(String::as_bytes).collect();
            cache.retain(|entry| !dir.holds(entry) || present.contains(entry.split_path().1));
            let known = cache.entries().iter().filter(|entry| dir.holds(entry));
            let known: HashSet<&[u8]> = known.map(|entry| &*entry.name).collect();
            names.retain(|name| !is_known(name, &known));
        }
        let mut found = scanner.libraries(path, &names);
        if cached.is_some() {
            found.retain(|new| !cache.find(new).iter().any(|old| dir.holds(old)));
        }
        if !found.is_empty() {
            cache.insert(found, |_, old| dirs.iter().take(rank).any(|earlier| earlier.holds(old)));
        }
    }
}

/// Whether the cache has this file, or a SONAME that begins its name: `libz.so.1` for `libz.so.1.3`.
fn is_known(mut name: &str, known: &HashSet<&[u8]>) -> bool {
    while !known.contains(name.as_bytes()) {
        match name.rsplit_once('.') {
            Some((shorter, _)) if shorter.contains(".so.") => name = shorter,
            _ => return false,
        }
    }
    true
}

/// Reads the image within a limit on the work and the memory that it can cost us.
pub struct Scanner<'a> {
    rootfs: &'a Rootfs,
    deadline: Duration,
    bytes: Cell<usize>,
}

impl<'a> Scanner<'a> {
    pub fn new(rootfs: &'a Rootfs) -> Self {
        Self { rootfs, deadline: processor_time() + MAX_WORK, bytes: Cell::new(0) }
    }

    /// The cache entries for the libraries among `names`, which are in `dir`.
    ///
    /// `ldconfig` would make a missing SONAME link. We leave the image alone, and let the entry
    /// name the file itself.
    pub fn libraries(&self, dir: &Path, names: &[String]) -> Vec<Entry<'static>> {
        let mut best: BTreeMap<(String, u32), &str> = BTreeMap::new();
        for name in names.iter().filter(|name| is_library_name(name)) {
            let Some((soname, flags)) = self.identify(&dir.join(name)) else { continue };
            let soname = soname.unwrap_or_else(|| name.clone());
            let for_linkers = name.ends_with(".so") && soname.starts_with(name.as_str());
            let key = if for_linkers { name.clone() } else { soname };
            self.bytes.set(self.bytes.get() + key.len() + bytes(dir).len() + name.len());
            let preferred = |old: &str| {
                *name == key || old != key && compare_names(name.as_bytes(), old.as_bytes()).is_gt()
            };
            if best.get(&(key.clone(), flags)).is_none_or(|old| preferred(old)) {
                best.insert((key, flags), name);
            }
        }
        let entry = |((key, flags), name)| {
            Entry::new(key, dir.join(name).into_os_string().into_vec(), flags)
        };
        best.into_iter().map(entry).collect()
    }

    fn identify(&self, path: &Path) -> Option<(Option<String>, u32)> {
        let file = self.resolve(path)?.open().ok()??;
        let object = Object::open(&file)?;
        Some((object.soname()?, object.abi.cache_flags()))
    }

    /// The names in a directory, unless there are too many to know them all.
    fn names(&self, dir: &Node) -> Option<Vec<String>> {
        let (mut names, mut size) = (Vec::new(), 0);
        for (count, name) in dir.names().ok()?.enumerate() {
            size += name.len();
            if count >= MAX_NAMES || size > MAX_BYTES {
                self.bytes.set(MAX_BYTES);
                return None;
            }
            names.push(name);
        }
        Some(names)
    }

    /// What cannot be reached is passed over, as `ldconfig` passes it over.
    fn resolve(&self, path: &Path) -> Option<Node> {
        (!self.is_spent()).then(|| self.rootfs.tree.resolve(path).ok()?)?
    }

    fn is_spent(&self) -> bool {
        self.bytes.get() >= MAX_BYTES || processor_time() > self.deadline
    }
}

/// The image's configuration as it will be once our file is among it.
struct ConfFiles<'a> {
    scanner: &'a Scanner<'a>,
    link_dir: &'a Path,
    /// The text of `ld.so.conf`. A missing one is going to be written.
    main: &'a [u8],
}

impl ld_conf::Files for ConfFiles<'_> {
    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        if path == Path::new(CONF_FILE) {
            return Some(bytes(self.link_dir).to_vec());
        }
        if path == Path::new(ld_conf::PATH) {
            return Some(if self.main.is_empty() { ld_conf::USUAL } else { self.main }.to_vec());
        }
        (!self.scanner.is_spent())
            .then(|| self.scanner.rootfs.read(path, ld_conf::MAX_SIZE).ok())?
    }

    fn list(&self, directory: &Path) -> Vec<String> {
        let listed = self.scanner.resolve(directory).and_then(|dir| dir.names().ok());
        let mut names: Vec<String> =
            listed.into_iter().flatten().take(ld_conf::MAX_NAMES).collect();
        if let Some((_, ours)) = split(Path::new(CONF_FILE)).filter(|(dir, _)| *dir == directory) {
            names.push(ours.to_string_lossy().into_owned());
        }
        names
    }
}

fn is_library_name(name: &str) -> bool {
    (name.starts_with("lib") || name.starts_with("ld-")) && name.contains(".so")
}

fn modified(file: &Stat) -> (i64, i64) {
    (file.st_mtime, i64::try_from(file.st_mtime_nsec).unwrap_or(0))
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
