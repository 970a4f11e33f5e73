//! The system's libraries that the driver is linked to. An image must bring its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rungpu_linux::elf::{self, Abi};
use rungpu_linux::file;
use rungpu_linux::ld_cache::{self, Cache};
use rungpu_runtime::driver::{Host, Library};

/// What the driver's libraries and programs need beyond the driver, directly or through each other, by
/// SONAME. One that the host lacks is left out, and the loader names it when it is missed.
pub fn system_libraries(host: &Host) -> BTreeMap<String, PathBuf> {
    let cache_file = file::read(ld_cache::PATH, ld_cache::MAX_SIZE).unwrap_or_default();
    let cache = Cache::parse(&cache_file).unwrap_or_default();
    let own = Vec::from_iter(host.libraries.iter().filter(|it| it.abi == Abi::NATIVE));

    let mut unread = Vec::from_iter(own.iter().map(|library| library.path.clone()));
    let programs = host.files.iter().filter(|file| file.name.ends_with(host.vendor.names().smi));
    unread.extend(programs.map(|program| program.path.clone()));

    let mut found = BTreeMap::new();
    while let Some(path) = unread.pop() {
        let Ok(object) = File::open(path) else { continue };
        for soname in elf::needed(&object) {
            let is_drivers = own.iter().any(|library| library.soname == soname);
            if !is_drivers
                && !found.contains_key(&soname)
                && let Some(library) = locate(&soname, &cache)
            {
                unread.push(library.path.clone());
                found.insert(soname, library.path);
            }
        }
    }
    found
}

/// Looks where the host's loader does: in its cache, and then in the system's directories.
fn locate(soname: &str, cache: &Cache) -> Option<Library> {
    let cached = cache.entries().iter().filter(|entry| *entry.name == *soname.as_bytes());
    let mut paths = Vec::from_iter(cached.map(|it| PathBuf::from(OsStr::from_bytes(&it.path))));
    for dir in Abi::NATIVE.system_dirs() {
        paths.extend([format!("{dir}/{soname}").into(), format!("/usr{dir}/{soname}").into()]);
    }
    paths.iter().filter_map(|path| Library::at(path)).find(|library| library.abi == Abi::NATIVE)
}
