//! Device nodes of the host, as a container is to get them.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rungpu_linux::device_filter::DeviceNumber;
use rungpu_linux::file;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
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
    /// Whether all users of the container may open it, whoever may on the host.
    pub is_for_all: bool,
}

impl DeviceNode {
    /// The host's `source`, if that is a character device, for a container to have at `path`.
    pub fn at(path: impl Into<PathBuf>, source: PathBuf) -> Option<Self> {
        let file =
            source.symlink_metadata().ok().filter(|file| file.file_type().is_char_device())?;
        let (number, mode) = (DeviceNumber::of(&file), file.mode() & 0o777);
        Some(Self { mode, group: file.gid(), ..Self::new(path.into(), source, number) })
    }

    /// One that is open to everybody.
    pub fn new(path: PathBuf, source: PathBuf, number: DeviceNumber) -> Self {
        Self { path, source, number, mode: 0o666, group: 0, alias: None, is_for_all: false }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Nodes {
    pub nodes: Vec<DeviceNode>,
    /// Devices that may be opened once their nodes appear in `caps_dir`.
    pub later: Vec<DeviceNumber>,
    /// The host's directory of those, if the container is to see all of it.
    pub caps_dir: Option<PathBuf>,
    /// In a preview, the nodes that would have been made.
    pub missing: Vec<String>,
}

impl Nodes {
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
