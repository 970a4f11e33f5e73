//! Reading the facts about an image that a plan depends on.

mod loader;
mod scan;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rungpu_linux::elf::{Abi, Object};
use rungpu_linux::tree::{identity, split};
use rungpu_linux::{ld_cache, ld_conf};

use super::module::{self, PROC};
use super::plan::{self, Compat, Image};
use crate::container::{LINK_DIR, LINK_DIRS, Rootfs};
use crate::logging::TO_USER;
use crate::request::Capabilities;
use crate::version::Version;
use scan::Scanner;

/// Where an image that is not known is taken to have its libraries.
pub const USUAL_LIBDIR: &str = "/usr/lib64";
const COMPAT_DIR: &str = "/usr/local/cuda/compat";
/// The most names that are read in a directory of manifests or compat libraries.
const MAX_FILES: usize = 128;

/// The bytes of the image's `ld.so.cache`, which an [`Image`] borrows.
pub fn cache_file(rootfs: &Rootfs) -> Result<Vec<u8>> {
    rootfs.read(Path::new(ld_cache::PATH), ld_cache::MAX_SIZE)
}

pub fn read_image<'a>(
    rootfs: &Rootfs,
    cache_file: &'a [u8],
    wanted: Capabilities,
) -> Result<Image<'a>> {
    let compat32 = wanted.intersects(Capabilities::COMPAT32);
    let link_dir = link_dir(rootfs)?;
    let musl = format!("/lib/ld-musl-{}.so.1", Abi::NATIVE.processor());
    let has_musl = rootfs.tree.resolve(musl)?.is_some();
    let mut has_glibc = false;
    let (mut libdirs, mut system_dirs) = (Vec::new(), Vec::new());
    for abi in [Abi::NATIVE].into_iter().chain(compat32.then_some(Abi::I386)) {
        let of_libc = libc_dirs(rootfs, abi)?;
        has_glibc |= !of_libc.is_empty();
        let libdir = match of_libc.first() {
            Some(dir) => dir.clone(),
            None => usual_libdir(rootfs, abi, has_musl)?,
        };
        system_dirs.extend(of_libc.into_iter().rev());
        if rootfs.has_room_at(&libdir)? {
            libdirs.push((abi, libdir));
        }
    }
    system_dirs.extend(["/lib", "/usr/lib"].map(PathBuf::from));

    let scanner = Scanner::new(rootfs);
    let musl_path = || rootfs.read(Path::new(&plan::musl_path_file()), ld_conf::MAX_SIZE);
    let glibc = || loader::read(&scanner, cache_file, &link_dir, system_dirs);
    Ok(Image {
        compat: compat(rootfs, &scanner)?,
        glibc: (has_glibc || !has_musl).then(glibc).transpose()?,
        musl_path: has_musl.then(musl_path).transpose()?,
        proc_dir: proc_dir(rootfs)?,
        module_files: module::status_files(),
        other_libdirs: other_libdirs(rootfs, &libdirs)?,
        manifests: if wanted.intersects(Capabilities::DRAWING) {
            manifests(rootfs)?
        } else {
            Vec::new()
        },
        libdirs,
        link_dir,
    })
}

/// Fails if we can neither put the driver where the loader looks, nor tell the loader where it is.
pub fn ensure_driver_is_found(rootfs: &Rootfs, image: &Image, library_path: &str) -> Result<()> {
    if image.libdirs.iter().any(|(abi, _)| *abi == Abi::NATIVE) {
        return Ok(());
    }
    let settings =
        if image.glibc.is_some() { ld_cache::PATH.into() } else { plan::musl_path_file() };
    let can_tell =
        rootfs.has_room_at(Path::new("/etc"))? && !rootfs.has_bound_beneath(Path::new(&settings));
    let mut searched = library_path.split([':', ';']);
    let dirs = libc_dirs(rootfs, Abi::NATIVE)?;
    // The volume may be the host's own /usr.
    let has_driver =
        |dir: &PathBuf| matches!(rootfs.tree.file(dir.join("libnvidia-ml.so.1")), Ok(Some(_)));
    let (libdir, ours) =
        (dirs.first().map_or(Path::new("/usr/lib"), |dir| dir).display(), image.link_dir.display());
    if can_tell
        || searched.any(|dir| Path::new(dir) == image.link_dir)
        || dirs.iter().any(has_driver)
    {
        return Ok(());
    }
    ensure!(
        dirs.is_empty() && image.musl_path.is_none(),
        "the container's programs would not find the driver, because {libdir} and {settings} are \
         both on volumes, which rungpu does not change; drop the volume on /usr or on /etc, or add \
         {ours} to LD_LIBRARY_PATH"
    );
    // It has no loader that we know, so it may have its own way to the driver.
    log::warn!(target: TO_USER, "the image has no room for the driver, so that is only in {ours}");
    Ok(())
}

fn link_dir(rootfs: &Rootfs) -> Result<PathBuf> {
    for path in LINK_DIRS.map(Path::new) {
        let Some((parent, name)) = split(path) else { continue };
        let there = rootfs.tree.dir(parent)?.map(|parent| parent.child(name));
        let free =
            there.transpose()?.flatten().is_none_or(|node| node.is_dir() && rootfs.owns(&node));
        if free && rootfs.has_room_at(parent)? && !rootfs.has_bound_beneath(path) {
            return Ok(path.to_owned());
        }
    }
    bail!(
        "the container has no place for the driver: /usr/lib and /dev are both mounted from the \
         host, or are not directories",
    )
}

/// The directory of the image's libc and its twin, the one beneath `/usr` first. The loader
/// searches both, and programs that name the driver by path expect it there.
fn libc_dirs(rootfs: &Rootfs, abi: Abi) -> Result<Vec<PathBuf>> {
    for dir in abi.system_dirs() {
        let mut twins = vec![PathBuf::from(format!("/usr{dir}")), PathBuf::from(dir)];
        for twin in &twins {
            let libc = rootfs.tree.file(twin.join("libc.so.6"))?;
            if libc.is_some_and(|libc| Object::open(&libc).is_some_and(|libc| libc.abi == abi)) {
                twins.retain(|twin| matches!(rootfs.tree.dir(twin), Ok(Some(_))));
                return Ok(twins);
            }
        }
    }
    Ok(Vec::new())
}

/// For an image without glibc. Those that bring a loader of their own, as Nix's do, point it at
/// the directories that NVIDIA's toolkit uses.
fn usual_libdir(rootfs: &Rootfs, abi: Abi, has_musl: bool) -> Result<PathBuf> {
    let [multiarch, sized, plain] = abi.system_dirs();
    let dir = match rootfs.tree.resolve("/etc/debian_version")? {
        _ if has_musl && abi == Abi::NATIVE => plain,
        Some(_) => multiarch,
        None => sized,
    };
    Ok(format!("/usr{dir}").into())
}

/// The programs of Nix and Guix have loaders of their own, which search only where they are told
/// to. Such images name the directory that NVIDIA's toolkit fills, or the one that NixOS does.
fn other_libdirs(rootfs: &Rootfs, libdirs: &[(Abi, PathBuf)]) -> Result<Vec<PathBuf>> {
    let mut dirs = Vec::new();
    if rootfs.tree.dir("/nix/store")?.is_none() && rootfs.tree.dir("/gnu/store")?.is_none() {
        return Ok(dirs);
    }
    let identity = |dir: &Path| rootfs.tree.dir(dir).ok()?.map(|dir| identity(&dir.stat));
    let is_filled = |dir: &Path| {
        let is_same = |libdir: &Path| identity(dir).is_some_and(|it| Some(it) == identity(libdir));
        libdirs.iter().any(|(_, libdir)| libdir == dir || is_same(libdir))
    };
    for dir in ["/usr/lib64", "/run/opengl-driver/lib"].map(Path::new) {
        if is_filled(dir) {
            continue;
        }
        if rootfs.has_room_at(dir)? {
            dirs.push(dir.to_owned());
        } else if dir.starts_with("/usr") {
            log::warn!(
                "programs from the image's store will not find the driver in {}, which is not \
                 the container's own directory; add {LINK_DIR} to LD_LIBRARY_PATH",
                dir.display()
            );
        }
    }
    Ok(dirs)
}

fn manifests(rootfs: &Rootfs) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in plan::manifests::directories() {
        let Some(dir) = rootfs.tree.dir(&path)?.filter(|dir| rootfs.owns(dir)) else { continue };
        let names = dir.names()?.take(MAX_FILES).filter(|name| plan::manifests::is_nvidias(name));
        found.extend(names.map(|name| path.join(name)));
    }
    found.sort();
    Ok(found)
}

/// Nothing can be created in procfs, so where the module's directory is missing from the
/// container's, we cover its parent.
pub fn proc_dir(rootfs: &Rootfs) -> Result<Option<PathBuf>> {
    for path in Path::new(PROC).ancestors().take(2) {
        if rootfs.in_procfs(path)?.is_some() {
            return Ok((!rootfs.has_bound_beneath(path)).then(|| path.to_owned()));
        }
    }
    Ok(None)
}

fn compat(rootfs: &Rootfs, scanner: &Scanner) -> Result<Option<Compat>> {
    let Some(dir) = rootfs.tree.dir(COMPAT_DIR)? else {
        return Ok(None);
    };
    let names: Vec<String> = dir.names()?.take(MAX_FILES).collect();
    let candidates = names.iter().filter_map(|name| {
        let version = name.strip_prefix("libcuda.so.").filter(|version| version.contains('.'));
        let (version, file) = (Version::parse(version?)?, dir.child(name).ok()??.open().ok()??);
        let object = Object::open(&file).filter(|object| object.abi == Abi::NATIVE)?;
        Some((version, object.note("NVIDIA Corporation")))
    });
    // With two of them, the libraries beside them would be a mixture.
    let Ok([(version, note)]) = <[_; 1]>::try_from(candidates.collect::<Vec<_>>()) else {
        return Ok(None);
    };
    Ok(Some(Compat {
        entries: scanner.libraries(Path::new(COMPAT_DIR), &names),
        dir: COMPAT_DIR.into(),
        version,
        note,
    }))
}
