//! Finding the driver's libraries, wherever the host keeps them.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rungpu_linux::elf::Abi;
use rungpu_linux::ld_cache::{self, Cache};
use rungpu_linux::ld_conf;

use super::search::Search;
use crate::config::Config;
use crate::driver::Library;
use crate::version::Version;

pub const NVML: &str = "libnvidia-ml";
pub const CUDA: &str = "libcuda";
const HOW_TO_FIND: &str = "install the driver's libraries, or set driver-root in rungpu's config";
/// Where some systems keep the driver without telling the loader.
const ELSEWHERE: [&str; 11] = [
    "/usr/local/lib",
    // GKE in a container and on a node, and Container-Optimized OS.
    "/usr/local/nvidia/lib64",
    "/home/kubernetes/bin/nvidia/lib64",
    "/var/lib/nvidia/lib64",
    // Flatcar.
    "/opt/nvidia/current/usr/lib64",
    // Talos.
    "/usr/local/glibc/usr/lib",
    "/usr/local/glibc/lib",
    // Bottlerocket.
    "/x86_64-bottlerocket-linux-gnu/sys-root/usr/lib",
    "/aarch64-bottlerocket-linux-gnu/sys-root/usr/lib",
    // NixOS.
    "/run/opengl-driver/lib",
    "/run/opengl-driver-32/lib",
];

/// The libraries are not those of the loaded module.
#[derive(Debug)]
pub struct Mismatch(String);

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether a file of this name may be a library of some NVIDIA driver.
pub fn looks_like_one(name: &[u8]) -> bool {
    let mut endings = memchr::memchr_iter(b'_', name).filter_map(|at| name.get(at..));
    let prefixes = ["libcuda.", "libcudadebugger.", "libnvidia", "libnvcuvid.", "libnvoptix."];
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        || endings.any(|ending| ending.starts_with(b"_nvidia.so"))
}

pub(super) fn read(search: &Search, path: &Path) -> Option<Library> {
    let (node, path) = search.file(path)?;
    let mut library = Library::of(&node, path)?;
    library.needed.retain(|name| looks_like_one(name.as_bytes()));
    Some(library)
}

/// The file of the library with this stem that we could load ourselves.
pub fn path_of<'a>(libraries: &'a [Library], stem: &str) -> Option<&'a Path> {
    let library = libraries.iter().find(|l| l.stem() == stem && l.abi == Abi::NATIVE)?;
    Some(&library.path)
}

/// Every library that has the driver's version in its name, those in `by_soname`, and what
/// they need. No list decides, so a library that a later driver adds is found too.
pub fn find(
    search: &Search,
    driver: &Version,
    by_soname: impl Iterator<Item = &'static str>,
) -> Result<Vec<Library>> {
    let suffix = format!(".so.{driver}");
    let ours = |name: &String| name.starts_with("lib") && name.ends_with(&suffix);
    let mut dirs = directories(search);
    // Where two drivers are installed, a library with a version of its own is taken from ours.
    dirs.sort_by_key(|(_, names)| !names.iter().any(ours));

    let mut found = Vec::new();
    // X's modules are not for the loader.
    collect(search, &dirs, &mut found, |name| ours(name) && !name.starts_with("libglx"));
    let needed = found.iter().flat_map(|library| library.needed.clone());
    let mut more: BTreeSet<String> = needed.chain(by_soname.map(String::from)).collect();
    more.retain(|soname| found.iter().all(|library| library.soname != *soname));
    collect(search, &dirs, &mut found, |name| more.contains(name));

    let others = |stem| other_versions(&dirs, stem, driver);
    for stem in [NVML, CUDA] {
        let present = found.iter().any(|l| l.stem() == stem && l.abi == Abi::NATIVE);
        match (present, others(stem)) {
            (true, _) => {}
            (false, Some(others)) => bail!(Mismatch(format!(
                "the loaded NVIDIA module is version {driver}, but {stem} is {others}: the driver \
                 was changed while it ran; reboot, or reload the module"
            ))),
            (false, None) if stem == NVML => bail!(
                "the NVIDIA module {driver} is loaded, but {NVML}{suffix} is not installed in {}; \
                 {HOW_TO_FIND}",
                search.root.display()
            ),
            // A host for graphics or monitoring can do without CUDA.
            (false, None) => {}
        }
    }
    Ok(found)
}

/// The version that `libnvidia-ml.so.1` leads to, for a kernel that does not tell its module's.
pub fn installed_version(config: &Config) -> Result<Version> {
    let search = Search::new(config)?;
    let version = |(dir, _): &Listing| {
        let nvml = read(&search, &dir.join("libnvidia-ml.so.1"))?;
        Version::parse(nvml.name.split_once(".so.")?.1).filter(|it| it.as_str().contains('.'))
    };
    directories(&search).iter().find_map(version).with_context(|| {
        format!("{NVML}.so.1 is not installed in {}; {HOW_TO_FIND}", search.root.display())
    })
}

type Listing = (PathBuf, Vec<String>);

fn collect(
    search: &Search,
    dirs: &[Listing],
    found: &mut Vec<Library>,
    wanted: impl Fn(&String) -> bool,
) {
    for (dir, names) in dirs {
        for name in names.iter().filter(|name| wanted(name)) {
            if let Some(new) = read(search, &dir.join(name))
                && !found.iter().any(|old| old.abi == new.abi && old.soname == new.soname)
            {
                found.push(new);
            }
        }
    }
}

fn other_versions(dirs: &[Listing], stem: &str, driver: &Version) -> Option<String> {
    let names = dirs.iter().flat_map(|(_, names)| names);
    let versions = names.filter_map(|name| name.strip_prefix(stem)?.strip_prefix(".so."));
    let others: BTreeSet<&str> =
        versions.filter(|v| v.contains('.') && *v != driver.as_str()).collect();
    (!others.is_empty()).then(|| Vec::from_iter(others).join(" and "))
}

/// The config's directories, the system's, the loader's, and those that distributions make for the driver.
fn directories(search: &Search) -> Vec<Listing> {
    let system = [Abi::NATIVE, Abi::I386].into_iter().flat_map(Abi::system_dirs);
    let system = system.flat_map(|dir| [format!("/usr{dir}"), dir]).map(PathBuf::from);
    let start = search
        .paths
        .libraries
        .iter()
        .cloned()
        .chain(system)
        .chain(ld_conf::directories(search))
        .chain(cached_directories(search))
        .chain(ELSEWHERE.map(PathBuf::from));

    let mut queue: VecDeque<PathBuf> = start.collect();
    let mut dirs: Vec<Listing> = Vec::new();
    while let Some(path) = queue.pop_front() {
        let Some((dir, names)) = search.dir(&path) else { continue };
        if dirs.iter().any(|seen| seen.0 == dir) {
            continue;
        }
        // Debian has nvidia/current and nvidia/tesla-470, older Ubuntu nvidia-390.
        let all = dir.ends_with("nvidia");
        for name in &names {
            if name == "libnvidia-ml.so.1" || name == "libcuda.so.1" {
                let real = search.file(&dir.join(name)).map(|file| file.1);
                queue.extend(real.and_then(|real| search.inside(real.parent()?)));
            } else if !name.contains('.') && (all || name.starts_with("nvidia") || name == "vdpau")
            {
                queue.push_back(dir.join(name));
            }
        }
        dirs.push((dir, names));
    }
    dirs
}

fn cached_directories(search: &Search) -> BTreeSet<PathBuf> {
    let file = search.read(&search.paths.ld_cache, ld_cache::MAX_SIZE).unwrap_or_default();
    let cache = Cache::parse(&file).unwrap_or_default();
    let entries = cache.entries().iter().filter(|entry| looks_like_one(&entry.name));
    entries.map(|entry| OsStr::from_bytes(entry.split_path().0).into()).collect()
}
