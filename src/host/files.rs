//! Finding the driver's files other than its libraries.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::libraries::{Library, NVML};
use super::search::Search;
use crate::file::STANDARD_PATH;
use crate::format::elf::Abi;
use crate::format::version::Version;

/// A kind of file, which has its own places on a host.
#[derive(Clone, Copy, Debug, Deserialize, Hash, PartialEq, Serialize)]
pub enum Kind {
    Program,
    /// Beneath `/etc` or `/usr/share`, whichever the distribution prefers.
    Data,
    /// A module of the X server.
    Xorg,
    Firmware,
    /// Named by the config.
    Added,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct DriverFile {
    pub kind: Kind,
    /// The pattern that found it.
    pub pattern: String,
    /// Its path beneath the directory in which that was looked for.
    pub name: PathBuf,
    /// On the host, without links.
    pub path: PathBuf,
    /// The libraries that it names by their path on the host, as some ICD files do.
    pub mentions: Vec<PathBuf>,
}

/// In a pattern, `{version}` is the driver's and `{processor}` the host's. Its last component
/// may have wildcards.
pub fn find(
    search: &Search,
    driver: &Version,
    libraries: &[Library],
    wanted: &[(Kind, &str)],
) -> Result<Vec<DriverFile>> {
    let nvml = libraries.iter().find(|l| l.stem() == NVML && l.abi == Abi::NATIVE);
    let libdir = nvml.and_then(|nvml| search.inside(nvml.path.parent()?)).unwrap_or_default();
    let mut found: Vec<DriverFile> = Vec::new();
    for &(kind, pattern) in wanted {
        let expanded = pattern.replace("{version}", driver.as_str());
        let expanded = expanded.replace("{processor}", Abi::NATIVE.processor());
        for dir in directories(kind, &libdir) {
            for name in matches(search, &dir, Path::new(&expanded))? {
                if !found.iter().any(|file| file.kind == kind && file.name == name)
                    && let Some((_, path)) = search.file(&dir.join(&name))
                {
                    found.push(DriverFile {
                        kind,
                        pattern: pattern.to_owned(),
                        mentions: mentions(search, kind, &dir.join(&name)),
                        name,
                        path,
                    });
                }
            }
        }
    }
    Ok(found)
}

/// Takes in a file that the config names.
pub fn add(
    search: &Search,
    path: &Path,
    libraries: &mut Vec<Library>,
    files: &mut Vec<DriverFile>,
) -> Result<()> {
    let (_, real) = search.file(path).context("it is not a file in the driver root")?;
    // A position-independent program looks like a library inside.
    match Library::read(search, path).filter(|library| library.name.contains(".so")) {
        Some(library) => {
            libraries.retain(|old| (old.abi, &old.soname) != (library.abi, &library.soname));
            libraries.push(Library { added: true, ..library });
        }
        None => files.push(DriverFile {
            kind: Kind::Added,
            pattern: String::new(),
            name: path.to_owned(),
            path: real,
            mentions: Vec::new(),
        }),
    }
    Ok(())
}

/// Those that belong with `libdir` come first: two drivers may be installed.
fn directories(kind: Kind, libdir: &Path) -> Vec<PathBuf> {
    // Debian pairs /usr/lib/<triplet>/nvidia/<flavour> with /usr/lib/nvidia/<flavour>.
    let flavour =
        libdir.file_name().filter(|_| libdir.parent().is_some_and(|p| p.ends_with("nvidia")));
    let mut dirs = Vec::from_iter(flavour.map(|name| Path::new("/usr/lib/nvidia").join(name)));
    let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect::<Vec<_>>();
    match kind {
        Kind::Program => {
            dirs.extend([libdir.join("bin"), libdir.with_file_name("bin")]);
            dirs.extend(std::env::split_paths(STANDARD_PATH));
            dirs.push("/run/current-system/sw/bin".into());
        }
        Kind::Data => {
            dirs = paths(&["/etc", "/usr/local/share", "/usr/share", "/run/opengl-driver/share"]);
        }
        Kind::Xorg => {
            dirs.push(libdir.join("nvidia/xorg"));
            for xorg in [libdir.join("xorg"), "/usr/lib/xorg".into(), "/usr/lib64/xorg".into()] {
                dirs.extend(["drivers", "extensions"].map(|sub| xorg.join("modules").join(sub)));
            }
        }
        Kind::Firmware => {
            let custom = fs::read_to_string("/sys/module/firmware_class/parameters/path");
            let custom = PathBuf::from(custom.unwrap_or_default().trim());
            let release = rustix::system::uname().release().to_string_lossy().into_owned();
            dirs = Vec::from_iter(custom.is_absolute().then_some(custom));
            for base in paths(&["/lib/firmware/updates", "/lib/firmware"]) {
                dirs.extend([base.join(&release), base]);
            }
        }
        Kind::Added => dirs.clear(),
    }
    dirs
}

fn matches(search: &Search, dir: &Path, pattern: &Path) -> Result<Vec<PathBuf>> {
    let last = pattern.file_name().unwrap_or_default().to_string_lossy();
    if !last.contains('*') {
        return Ok(vec![pattern.to_owned()]);
    }
    let glob = glob::Pattern::new(&last)?;
    let listing = search.dir(&dir.join(pattern.with_file_name("")));
    let names = listing.into_iter().flat_map(|listing| listing.1);
    Ok(names.filter(|name| glob.matches(name)).map(|name| pattern.with_file_name(name)).collect())
}

fn mentions(search: &Search, kind: Kind, path: &Path) -> Vec<PathBuf> {
    let is_text = kind == Kind::Data && path.extension().is_some_and(|e| e == "json" || e == "icd");
    let text = is_text.then(|| search.read(path, 64 << 10)).flatten().unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let paths = text.split(['"', '\n']).map(str::trim).filter(|word| word.starts_with('/'));
    paths.map(PathBuf::from).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
