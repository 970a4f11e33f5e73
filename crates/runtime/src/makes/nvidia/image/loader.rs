//! Bringing an image's `ld.so.cache` up to date, as a run of `ldconfig` would.
//!
//! Images rely on NVIDIA's toolkit to run it. We look only at what the cache cannot know: a
//! directory that it lacks, or that has changed since it was written.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_linux::ld_cache::{self, Cache, Entry};
use rungpu_linux::ld_conf;
use rungpu_linux::tree::{Node, identity, split};
use rustix::fs::Stat;

use super::scan::Scanner;
use crate::makes::nvidia::libraries;
use crate::makes::nvidia::plan::{CONF_FILE, Glibc, PARTIAL_SCAN};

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
    let written = written.filter(|_| !our_conf.ends_with(PARTIAL_SCAN)).unwrap_or((i64::MIN, 0));
    refresh(scanner, &mut cache, &distinct(scanner, named), written);
    let is_partial = scanner.is_spent();
    if is_partial {
        log::warn!(
            "the image has too many libraries to scan them all; run ldconfig when it is built"
        );
    }
    Ok(Glibc {
        main_conf: main_conf.filter(|_| !ours_is_first),
        cache_file: file,
        cache,
        our_conf,
        is_partial,
    })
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
        !(was_ours || libraries::looks_like_one(&entry.name) && is_empty(entry))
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
        if dirs.iter().any(|dir| dir.paths.contains(&path)) {
            continue;
        }
        let Some(node) = scanner.resolve(&path).filter(Node::is_dir) else { continue };
        match dirs.iter_mut().find(|dir| identity(&dir.node.stat) == identity(&node.stat)) {
            Some(dir) => dir.paths.push(path),
            None => dirs.push(Directory { node, paths: vec![path] }),
        }
    }
    dirs
}

fn refresh(scanner: &Scanner, cache: &mut Cache, dirs: &[Directory], written: (i64, i64)) {
    let cached_dirs = cache.directories();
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

/// Whether the cache has this file, or a SONAME that begins its name, as `libz.so.1` begins
/// `libz.so.1.3`.
fn is_known(mut name: &str, known: &HashSet<&[u8]>) -> bool {
    while !known.contains(name.as_bytes()) {
        match name.rsplit_once('.') {
            Some((shorter, _)) if shorter.contains(".so.") => name = shorter,
            _ => return false,
        }
    }
    true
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

fn modified(file: &Stat) -> (i64, i64) {
    (file.st_mtime, i64::try_from(file.st_mtime_nsec).unwrap_or(0))
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
