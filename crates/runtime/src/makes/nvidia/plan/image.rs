//! The facts about an image that a plan depends on.

use std::path::PathBuf;

use rungpu_linux::elf::Abi;
use rungpu_linux::ld_cache::{Cache, Entry};

use crate::driver::Library;
use crate::version::Version;

pub struct Image<'a> {
    /// Where the loader of each ABI looks by default, if we may put files there.
    pub libdirs: Vec<(Abi, PathBuf)>,
    /// Further directories that get links to the libraries, for a loader that reads neither the
    /// cache nor the directory of its libc.
    pub other_libdirs: Vec<PathBuf>,
    /// The image's own manifests that point Vulkan or EGL at the driver.
    pub manifests: Vec<PathBuf>,
    /// The mount point for our directory of links to the driver.
    pub link_dir: PathBuf,
    /// The directory of the container's procfs to cover: the module's, or else its parent.
    pub proc_dir: Option<PathBuf>,
    /// What it gets there in the place of the module's `params` and its like, by name.
    pub module_files: Vec<(&'static str, String)>,
    /// `None` for an image with no other libc than musl.
    pub glibc: Option<Glibc<'a>>,
    /// The text of musl's path file, if the image has musl.
    pub musl_path: Option<Vec<u8>>,
    pub compat: Option<Compat>,
}

pub struct Glibc<'a> {
    /// The image's own libraries, as a run of `ldconfig` would list them now.
    pub cache: Cache<'a>,
    /// Whether the scan for them stopped at its limit.
    pub is_partial: bool,
    /// The cache as it is in the image.
    pub cache_file: &'a [u8],
    /// The text of our file in `ld.so.conf.d`, from an earlier start.
    pub our_conf: Vec<u8>,
    /// The text of `ld.so.conf`, if that would not read our file first.
    pub main_conf: Option<Vec<u8>>,
}

/// A newer user-mode driver that the image carries, for CUDA forward compatibility.
#[derive(Clone)]
pub struct Compat {
    pub dir: PathBuf,
    pub version: Version,
    /// The JSON in which its libcuda says where it works. Older ones have none.
    pub note: Option<Vec<u8>>,
    pub entries: Vec<Entry<'static>>,
}

impl Image<'_> {
    /// For a plan that is made without an image to look at.
    pub fn unknown(libdir: &str, link_dir: &str) -> Self {
        Self {
            libdirs: vec![(Abi::NATIVE, libdir.into())],
            other_libdirs: Vec::new(),
            manifests: Vec::new(),
            link_dir: link_dir.into(),
            proc_dir: None,
            module_files: Vec::new(),
            glibc: None,
            musl_path: None,
            compat: None,
        }
    }

    /// Where the libraries go: among our links, if the image's own directory is not ours.
    pub fn libdir(&self, abi: Abi) -> PathBuf {
        let own = self.libdirs.iter().find(|(its, _)| *its == abi);
        own.map_or_else(|| self.link_dir_for(abi), |(_, dir)| dir.clone())
    }

    pub fn dir_of(&self, library: &Library) -> PathBuf {
        library.home.clone().unwrap_or_else(|| self.libdir(library.abi))
    }

    pub fn link_dir_for(&self, abi: Abi) -> PathBuf {
        match abi {
            Abi::I386 => self.link_dir.join("32"),
            _ => self.link_dir.clone(),
        }
    }
}
