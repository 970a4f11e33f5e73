//! The JSON files through which the loaders of Vulkan and EGL find the driver.

use std::path::{Component, Path, PathBuf};

use super::Image;

/// A loader reads each of these beneath each of the [`PREFIXES`].
const KINDS: [&str; 2] = ["vulkan/icd.d", "glvnd/egl_vendor.d"];
const PREFIXES: [&str; 3] = ["/etc", "/usr/local/share", "/usr/share"];

pub fn directories() -> impl Iterator<Item = PathBuf> {
    KINDS.into_iter().flat_map(|kind| PREFIXES.map(|prefix| Path::new(prefix).join(kind)))
}

/// Whether a file in one of those directories is for NVIDIA's driver, rather than for its layers.
pub fn is_nvidias(name: &str) -> bool {
    name.contains("nvidia") && name.ends_with(".json") && !name.contains("layers")
}

/// Where to mount a file whose usual place is `path`.
///
/// Many images bring a manifest of their own, and with ours beside it a loader would list each GPU
/// twice. So ours goes on top of the image's. Where a variable tells the loader which to read
/// (`is_named`), that may be either, and it reads no other.
pub fn places(path: PathBuf, image: &Image, is_named: bool) -> Vec<PathBuf> {
    let kind_of = |path: &Path| {
        let (dir, name) = (path.parent()?, path.file_name()?.to_str()?);
        KINDS.into_iter().find(|kind| dir.ends_with(kind) && is_nvidias(name))
    };
    let kind = kind_of(&path);
    let mut places = image.manifests.clone();
    places.retain(|its| kind.is_some() && kind_of(its) == kind);
    if places.is_empty() || is_named && !places.contains(&path) {
        places.push(path);
    }
    places
}

/// The path in the container of a library that `manifest` names, unless it leaves that to the
/// dynamic loader.
pub fn library_path(manifest: &Path, library: &Path) -> Option<PathBuf> {
    library.parent().filter(|dir| !dir.as_os_str().is_empty())?;
    let mut path = manifest.parent()?.to_owned();
    for part in library.components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            Component::CurDir => {}
            part => path.push(part),
        }
    }
    Some(path)
}
