//! Looking through an image's directories for libraries.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::time::Duration;

use rungpu_linux::elf::Object;
use rungpu_linux::ld_cache::{Entry, compare_names};
use rungpu_linux::tree::Node;
use rustix::time::{ClockId, clock_gettime};

use crate::container::Rootfs;

/// Processor time, so that a slow disk does not change the outcome.
const MAX_WORK: Duration = Duration::from_millis(600);
const MAX_NAMES: usize = 100_000;
/// The most that the names and paths of scanned libraries may add up to.
const MAX_BYTES: usize = 8 << 20;

/// Reads the image within a limit on the work and the memory that it can cost us.
pub struct Scanner<'a> {
    pub rootfs: &'a Rootfs,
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
            self.bytes.set(self.bytes.get() + key.len() + dir.as_os_str().len() + name.len());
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
    pub fn names(&self, dir: &Node) -> Option<Vec<String>> {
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
    pub fn resolve(&self, path: &Path) -> Option<Node> {
        (!self.is_spent()).then(|| self.rootfs.tree.resolve(path).ok()?)?
    }

    pub fn is_spent(&self) -> bool {
        self.bytes.get() >= MAX_BYTES || processor_time() > self.deadline
    }
}

fn is_library_name(name: &str) -> bool {
    (name.starts_with("lib") || name.starts_with("ld-")) && name.contains(".so")
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
