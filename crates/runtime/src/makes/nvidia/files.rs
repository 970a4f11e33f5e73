//! Finding the driver's files other than its libraries.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::elf::{self, Abi};
use rungpu_linux::file::STANDARD_PATH;

use super::libraries::{self, NVML};
use super::search::Search;
use crate::config::{Config, SearchPaths};
use crate::driver::{DriverFile, Kind, Library};
use crate::version::Version;

/// A loader that finds two manifests for one library lists each GPU twice.
fn makes_needless(one: &DriverFile, other: &DriverFile) -> bool {
    let library = |file: &DriverFile| {
        let name = file.mentions.first()?.file_name()?.to_str()?;
        name.split(".so").next().map(str::to_owned)
    };
    let is_twin = one.name.parent() == other.name.parent()
        && library(one).is_some_and(|ours| Some(ours) == library(other));
    one.kind == other.kind && (one.name.ends_with(&other.name) || is_twin)
}

/// In a pattern, `{version}` is the driver's and `{processor}` the host's. Its last component
/// may have wildcards.
pub fn find(
    search: &Search,
    driver: &Version,
    libraries: &[Library],
    wanted: impl Iterator<Item = (Kind, &'static str)>,
) -> Vec<DriverFile> {
    let nvml = libraries.iter().find(|l| l.stem() == NVML && l.abi == Abi::NATIVE);
    let libdir = nvml.and_then(|nvml| search.inside(nvml.path.parent()?)).unwrap_or_default();
    let mut found: Vec<DriverFile> = Vec::new();
    for (kind, pattern) in wanted {
        let expanded = pattern.replace("{version}", driver.as_str());
        let expanded = expanded.replace("{processor}", Abi::NATIVE.processor());
        for dir in directories(kind, &libdir, &search.paths) {
            for full in search.matching(&dir.join(&expanded)) {
                let Some((node, path)) = search.file(&full) else { continue };
                let name =
                    Path::new(&expanded).with_file_name(full.file_name().unwrap_or_default());
                let program = node.open().ok().flatten().filter(|_| kind == Kind::Program);
                let file = DriverFile {
                    kind,
                    pattern: pattern.to_owned(),
                    mentions: mentions(search, kind, &full),
                    interpreter: program.and_then(|program| elf::interpreter(&program)),
                    points_to: None,
                    name,
                    path,
                };
                if !found.iter().any(|earlier| makes_needless(earlier, &file)) {
                    found.push(file);
                }
            }
        }
    }
    found
}

/// Takes in the files that the config names.
pub fn add_configured(
    config: &Config,
    search: &Search,
    libraries: &mut Vec<Library>,
    files: &mut Vec<DriverFile>,
) -> Result<()> {
    config.files.add.iter().try_for_each(|path| {
        add(search, path, libraries, files)
            .with_context(|| format!("cannot add {} (`add` in rungpu's config)", path.display()))
    })
}

fn add(
    search: &Search,
    path: &Path,
    libraries: &mut Vec<Library>,
    files: &mut Vec<DriverFile>,
) -> Result<()> {
    let (_, real) = search.file(path).context("it is not a file in the driver root")?;
    // A position-independent program looks like a library inside.
    match libraries::read(search, path).filter(|library| library.name.contains(".so")) {
        Some(library) => {
            libraries.retain(|old| (old.abi, &old.soname) != (library.abi, &library.soname));
            libraries.push(Library { added: true, ..library });
        }
        None => files.push(DriverFile::in_place(path, real)),
    }
    Ok(())
}

fn directories(kind: Kind, libdir: &Path, configured: &SearchPaths) -> Vec<PathBuf> {
    let mut dirs = match kind {
        Kind::Program => configured.programs.clone(),
        Kind::Data => configured.data.clone(),
        _ => Vec::new(),
    };
    dirs.extend(usual_directories(kind, libdir));
    dirs.extend(in_other_tree(kind, libdir));
    dirs
}

/// For libraries in a tree that is laid out like `/usr` but is elsewhere, as the host's is to a snap.
fn in_other_tree(kind: Kind, libdir: &Path) -> Vec<PathBuf> {
    let lib = libdir.ancestors().find(|dir| dir.ends_with("lib") || dir.ends_with("lib64"));
    let is_other = |tree: &&Path| *tree != Path::new("/") && *tree != Path::new("/usr");
    let Some(tree) = lib.and_then(Path::parent).filter(is_other) else { return Vec::new() };
    let names: &[&str] = match kind {
        Kind::Program => &["bin", "sbin"],
        Kind::Data => &["etc", "share"],
        Kind::Xorg => &["lib/xorg/modules/drivers", "lib/xorg/modules/extensions"],
        Kind::Firmware => &["lib/firmware"],
        Kind::InPlace | Kind::LinkToDir => &[],
    };
    let above_usr = tree.parent().filter(|_| tree.ends_with("usr"));
    let tops = [tree].into_iter().chain(above_usr);
    tops.flat_map(|top| names.iter().map(|name| top.join(name))).collect()
}

/// Those that belong with `libdir` come first: two drivers may be installed.
fn usual_directories(kind: Kind, libdir: &Path) -> Vec<PathBuf> {
    // Debian pairs /usr/lib/<triplet>/nvidia/<flavour> with /usr/lib/nvidia/<flavour>.
    let flavour =
        libdir.file_name().filter(|_| libdir.parent().is_some_and(|p| p.ends_with("nvidia")));
    let mut dirs = Vec::from_iter(flavour.map(|name| Path::new("/usr/lib/nvidia").join(name)));
    let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect::<Vec<_>>();
    // A driver in /usr/local/nvidia/lib64 keeps the rest of its files in /usr/local/nvidia.
    let prefix = libdir.parent().unwrap_or(libdir);
    match kind {
        Kind::Program => {
            dirs.extend([libdir.join("bin"), prefix.join("bin")]);
            dirs.extend(std::env::split_paths(STANDARD_PATH));
            // Flatcar, NixOS and Bottlerocket.
            dirs.extend(paths(&["/opt/bin", "/run/current-system/sw/bin"]));
            let beneath_lib = libdir.to_str().and_then(|dir| dir.rsplit_once("/usr/lib/"));
            dirs.extend(
                beneath_lib.map(|(top, rest)| format!("{top}/usr/libexec/{rest}/bin").into()),
            );
        }
        Kind::Data => {
            dirs = vec![prefix.join("etc"), prefix.join("share"), prefix.into(), libdir.into()];
            let system =
                ["/etc", "/usr/local/share", "/usr/share", "/run/opengl-driver/share", "/"];
            // The system's own prefix comes after /etc, as it does for the loaders.
            let place = if prefix == Path::new("/usr") { 0 } else { dirs.len() };
            dirs.splice(place..place, paths(&system));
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
            dirs.push(prefix.join("firmware"));
        }
        Kind::InPlace | Kind::LinkToDir => dirs.clear(),
    }
    dirs
}

fn mentions(search: &Search, kind: Kind, path: &Path) -> Vec<PathBuf> {
    let is_text = kind == Kind::Data && path.extension().is_some_and(|e| e == "json" || e == "icd");
    let text = is_text.then(|| search.read(path, 64 << 10)).flatten().unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let words = text.split(['"', '\n']).map(str::trim).filter(|word| word.contains(".so"));
    words.map(PathBuf::from).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
