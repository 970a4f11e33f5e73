//! The driver's device nodes. They are looked up at each start, since a reloaded module can get
//! another major, and are made if they are missing.

mod find;
mod recipe;

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::module::Majors;
use crate::config::Config;
use crate::gpu::{BusId, Minor};
use crate::linux::device_filter::DeviceNumber;
use crate::linux::file;
use find::Finder;
use recipe::Recipe;

pub const CAPS_DIR: &str = "/dev/nvidia-caps";

/// A group of nodes that a container needs.
#[derive(Debug, PartialEq)]
pub enum Need {
    Control,
    Gpu(Minor),
    /// Unified memory, without which CUDA does not start.
    Uvm {
        required: bool,
    },
    Modeset,
    Drm(BusId),
    /// The node that a file beneath `/proc/driver/nvidia/capabilities` stands for.
    Capability(String),
    /// Access to every MIG device that this GPU has, or may get.
    EveryMig(Minor),
    ImexChannel(u32),
    /// A node that is not ours to make, and without which a GPU is of no use.
    Present(String),
    /// Whatever the host has under a path with wildcards.
    Matching(PathBuf),
    /// Whatever the host has in a directory under names with this prefix.
    Existing {
        dir: &'static str,
        prefix: &'static str,
    },
}

#[derive(Debug, PartialEq)]
pub struct DeviceNode {
    /// In the container.
    pub path: PathBuf,
    /// On the host.
    pub source: PathBuf,
    pub number: DeviceNumber,
    pub mode: u32,
    pub group: u32,
    /// A link to it that programs look for.
    pub alias: Option<PathBuf>,
}

impl DeviceNode {
    /// The host's `source`, if that is a character device, for a container to have at `path`.
    pub fn at(path: impl Into<PathBuf>, source: PathBuf) -> Option<Self> {
        let file =
            source.symlink_metadata().ok().filter(|file| file.file_type().is_char_device())?;
        let (number, mode) = (DeviceNumber::of(&file), file.mode() & 0o777);
        Some(Self { path: path.into(), source, number, mode, group: file.gid(), alias: None })
    }
}

#[derive(Debug, Default)]
pub struct Nodes {
    pub nodes: Vec<DeviceNode>,
    /// Devices that may be opened once their nodes appear in `caps_dir`.
    pub later: Vec<DeviceNumber>,
    /// The host's [`CAPS_DIR`], if the container is to see all of it.
    pub caps_dir: Option<PathBuf>,
    /// In a preview, the nodes that would have been made.
    pub missing: Vec<String>,
}

impl Nodes {
    pub fn find(needs: &[Need], config: &Config) -> Result<Self> {
        Finder::new(config, true)?.find_all(needs)
    }

    /// The same, but nothing is loaded or made.
    pub fn preview(needs: &[Need], config: &Config) -> Result<Self> {
        Finder::new(&config.without_loading(), false)?.find_all(needs)
    }

    /// Every device that the container's cgroup must allow.
    pub fn numbers(&self) -> Vec<DeviceNumber> {
        let mut numbers: Vec<_> = self.nodes.iter().map(|node| node.number).collect();
        numbers.extend(&self.later);
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// Makes the `/dev/char` links that udev makes for other drivers. systemd finds a device
    /// through them, and runc does not tell it of a device that has none.
    pub fn link_for_systemd(&self) {
        for node in &self.nodes {
            let link = PathBuf::from(format!("/dev/char/{}", node.number));
            if link.exists() {
                continue;
            }
            // It may be there and dangle.
            let _ = fs::remove_file(&link);
            let made = file::create_dir(Path::new("/dev/char"), 0o755)
                .and_then(|()| std::os::unix::fs::symlink(&node.source, &link));
            if let Err(error) = made {
                log::debug!("cannot create {}: {error}", link.display());
            }
        }
    }
}

/// The node for a file beneath `/proc/driver/nvidia/capabilities`.
pub fn capability_path(name: &str) -> Result<PathBuf> {
    Ok(Recipe::capability(name)?.path.into())
}

pub fn gpu_major() -> Result<Option<u32>> {
    Ok(Majors::read()?.of(recipe::NVIDIA))
}
