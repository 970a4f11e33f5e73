//! Telling the image's loader about the driver.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use rungpu_linux::elf::Abi;
use rungpu_linux::ld_cache::{self, Entry};
use rungpu_linux::ld_conf;

use super::libraries::loader_names;
use super::{Action, Compat, Glibc, Image, Step};
use crate::driver::Library;

/// Ours among the files that `ldconfig` reads, should the container run it.
pub const CONF_FILE: &str = "/etc/ld.so.conf.d/00-rungpu.conf";
/// Ends that file if the cache lacks libraries although it is newer than their directories.
pub const PARTIAL_SCAN: &[u8] = b"# The scan for libraries stopped at its limit.\n";
/// Where musl looks if there is no path file. One that exists replaces these.
const MUSL_DEFAULTS: &str = "/lib\n/usr/local/lib\n/usr/lib\n";

pub fn musl_path_file() -> String {
    format!("/etc/ld-musl-{}.path", Abi::NATIVE.processor())
}

/// A file that already has the right content is not written again. None of this is essential:
/// in an image where it fails, the loader still finds the driver in its default directory.
pub fn steps(chosen: &[&Library], compat: Option<Compat>, mut image: Image) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut write = |path: &str, old: &[u8], new: Vec<u8>| {
        if old != new {
            steps.push(Step::new(path, Action::Write(new)).optional());
        }
    };
    if let Some(old) = &image.musl_path {
        write(&musl_path_file(), old, musl_path(old, &image));
    }
    if let Some(glibc) = image.glibc.take() {
        let mark = if glibc.is_partial { PARTIAL_SCAN } else { b"" };
        write(
            CONF_FILE,
            &glibc.our_conf,
            [&our_conf(chosen, compat.as_ref(), &image), mark].concat(),
        );
        if let Some(old) = &glibc.main_conf {
            write(ld_conf::PATH, old, main_conf(old));
        }
        write(ld_cache::PATH, glibc.cache_file, cache(glibc, chosen, compat, &image));
    }
    steps
}

/// The image's cache with the driver's entries in the place of any others of their names.
fn cache(glibc: Glibc, chosen: &[&Library], compat: Option<Compat>, image: &Image) -> Vec<u8> {
    let mut entries = compat.map(|compat| compat.entries).unwrap_or_default();
    for library in chosen {
        for name in loader_names(library) {
            let path = image.dir_of(library).join(&name).into_os_string().into_vec();
            entries.push(Entry::new(name, path, library.abi.cache_flags()));
        }
    }
    let mut cache = glibc.cache;
    entries.iter().for_each(|entry| cache.remove_like(entry));
    cache.insert(entries, |_, _| false);
    cache.to_bytes()
}

/// It names no system directory: that would also change which OpenSSL or NCCL is loaded.
fn our_conf(chosen: &[&Library], compat: Option<&Compat>, image: &Image) -> Vec<u8> {
    let mut dirs: Vec<PathBuf> = compat.map(|compat| compat.dir.clone()).into_iter().collect();
    dirs.push(image.link_dir.clone());
    if chosen.iter().any(|library| library.abi == Abi::I386) {
        dirs.push(image.link_dir_for(Abi::I386));
    }
    let mut text =
        b"# Written by rungpu at each start, so that ldconfig keeps the right driver.\n".to_vec();
    for dir in dirs {
        text.extend_from_slice(dir.as_os_str().as_bytes());
        text.push(b'\n');
    }
    text
}

fn main_conf(old: &[u8]) -> Vec<u8> {
    let rest = if old.is_empty() { ld_conf::USUAL } else { old };
    [b"include ", CONF_FILE.as_bytes(), b"\n", rest].concat()
}

fn musl_path(old: &[u8], image: &Image) -> Vec<u8> {
    let ours = image.link_dir.as_os_str().as_bytes();
    let old = if old.is_empty() { MUSL_DEFAULTS.as_bytes() } else { old };
    let others =
        old.split(|byte| b":\n".contains(byte)).filter(|dir| !dir.is_empty() && *dir != ours);
    [ours].into_iter().chain(others).flat_map(|dir| [dir, b"\n"]).flatten().copied().collect()
}
