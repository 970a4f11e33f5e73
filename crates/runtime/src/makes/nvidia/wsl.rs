//! WSL2, where the GPUs belong to Windows and Linux reaches all of them through one node.
//!
//! ```text
//! /dev/dxg                 the node
//! /usr/lib/wsl/lib         the libraries that programs load, and nvidia-smi
//! /usr/lib/wsl/drivers/*   Windows' driver store, in which those find the rest of the driver
//! ```

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::elf::Abi;

use super::deadline::Deadline;
use super::libraries::{self, CUDA, NVML};
use super::search::Search;
use super::unusable::Unusable;
use super::{files, missing, nvml};
use crate::config::Config;
use crate::driver::{DriverFile, Host, Kind, Library};
use crate::gpu::{Minor, NodeList, Vendor};

pub const NODE: &str = "/dev/dxg";
pub const LIBDIR: &str = "/usr/lib/wsl/lib";
const STORE: &str = "/usr/lib/wsl/drivers";
const RESTART: &str = "wsl.exe --shutdown";

pub fn no_node() -> Unusable {
    let why = format!(
        "this host is WSL2, but has no {NODE}; install NVIDIA's driver in Windows, not in Linux, \
         and run `wsl --update` there"
    );
    Unusable { why, command: "wsl.exe --update" }
}

pub fn discover(config: &Config, search: &Search, deadline: Deadline) -> Result<Host> {
    ensure!(Path::new(NODE).exists(), no_node());
    let packages = packages(search);
    let Some(newest) = packages.first() else {
        let why = format!(
            "this host is WSL2, but {STORE} has no NVIDIA driver; install it in Windows, not in \
             Linux, and run `{RESTART}`"
        );
        bail!(Unusable { why, command: RESTART });
    };
    let mut libraries = Vec::new();
    add_libraries(search, Path::new(LIBDIR), &mut libraries);
    if ![CUDA, NVML].iter().all(|stem| libraries.iter().any(|library| library.stem() == *stem)) {
        add_libraries(search, newest, &mut libraries);
    }

    // Windows keeps old versions beside the one in use. Only libdxcore knows which that is, and
    // the libraries ask it in the container as they do here, so the container gets them all.
    let in_place = |dir: &PathBuf| Some(DriverFile::in_place(dir, search.on_host(dir)?));
    let mut files = Vec::from_iter(packages.iter().filter_map(in_place));
    let smi = [Path::new(LIBDIR), newest].map(|dir| dir.join("nvidia-smi"));
    files.extend(smi.iter().find_map(|path| search.file(path)).map(|(_, path)| DriverFile {
        kind: Kind::Program,
        pattern: "nvidia-smi".into(),
        ..DriverFile::in_place("nvidia-smi", path)
    }));
    files::add_configured(config, search, &mut libraries, &mut files)?;

    let report = nvml::ask(&libraries, nvml::describe_sparsely, deadline)?;
    let (mut gpus, missing) = missing::reconcile(report.gpus, Vec::new());
    for gpu in &mut gpus {
        gpu.minor = Minor(gpu.index);
        gpu.nodes = Some(NodeList { main: NODE.into(), ..NodeList::default() });
    }
    Ok(Host {
        cuda: report.cuda,
        root: config.driver_root.clone(),
        shares_nodes: true,
        lacks_compat: true,
        gpus,
        missing,
        libraries,
        files,
        ..Host::new(
            Vendor::Nvidia,
            report.driver.context("NVML does not say which version the driver is")?,
        )
    })
}

/// The directories of the store that have NVIDIA's driver, the newest first.
fn packages(search: &Search) -> Vec<PathBuf> {
    let names = search.dir(Path::new(STORE)).map(|(_, names)| names).unwrap_or_default();
    // The store has every driver of Windows, and each look into it is a call to the host.
    let nvidias = names.iter().filter(|name| name.to_ascii_lowercase().starts_with("nv"));
    let dated = |dir: PathBuf| {
        let (libcuda, _) = search.file(&dir.join("libcuda.so.1.1"))?;
        Some((Reverse(libcuda.stat.st_mtime), dir))
    };
    let mut found =
        Vec::from_iter(nvidias.map(|name| Path::new(STORE).join(name)).filter_map(dated));
    found.sort();
    found.into_iter().map(|(_, dir)| dir).collect()
}

fn add_libraries(search: &Search, dir: &Path, found: &mut Vec<Library>) {
    let mut names = search.dir(dir).map(|(_, names)| names).unwrap_or_default();
    names.retain(|name| name.contains(".so"));
    // Where Linux has links, Windows has copies. The one with the fullest version stands for all.
    names.sort_by_key(|name| Reverse(name.matches('.').count()));
    for library in names.iter().filter_map(|name| libraries::read(search, &dir.join(name))) {
        if library.abi == Abi::NATIVE && found.iter().all(|old| old.soname != library.soname) {
            found.push(library);
        }
    }
}
