//! The nodes that the driver leaves to others to make, and how each is made.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rungpu_linux::device_filter::DeviceNumber;
use rungpu_linux::file;
use rustix::fs::{CWD, FileType, Mode};

use super::{CAPS_DIR, IMEX_DIR};
use crate::gpu::Vendor;
use crate::makes::nvidia::module::PROC;
use crate::text;

// What each major is called in `/proc/devices`.
pub const UVM: &[&str] = &["nvidia-uvm"];
pub const CAPS: &[&str] = &["nvidia-caps"];
const IMEX: &[&str] = &["nvidia-caps-imex-channels"];

pub struct Recipe {
    pub path: String,
    pub driver: &'static [&'static str],
    pub minor: u32,
    /// The arguments with which `nvidia-modprobe` makes it for an ordinary user.
    pub by_hand: String,
    /// The file in which the module says who may open it. Without one, anyone may.
    settings: Option<String>,
}

impl Recipe {
    pub fn control() -> Self {
        Self::new("/dev/nvidiactl", Vendor::Nvidia.names().node_drivers, 255, "-c 255")
    }

    pub fn gpu(minor: u32) -> Self {
        Self::new(
            &format!("/dev/nvidia{minor}"),
            Vendor::Nvidia.names().node_drivers,
            minor,
            &format!("-c {minor}"),
        )
    }

    pub fn modeset() -> Self {
        Self::new("/dev/nvidia-modeset", Vendor::Nvidia.names().node_drivers, 254, "-m")
    }

    pub fn uvm() -> Self {
        Self { settings: None, ..Self::new("/dev/nvidia-uvm", UVM, 0, "-u -c 0") }
    }

    pub fn uvm_tools() -> Self {
        Self { path: "/dev/nvidia-uvm-tools".into(), minor: 1, ..Self::uvm() }
    }

    pub fn imex_channel(number: u32) -> Self {
        let path = format!("{IMEX_DIR}/channel{number}");
        Self::new(&path, IMEX, number, &format!("-i {number}:1"))
    }

    /// For a file beneath `/proc/driver/nvidia/capabilities`.
    pub fn capability(name: &str) -> Result<Self> {
        let file = format!("{PROC}/capabilities/{name}");
        let text = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
        let minor = text::field(&text, "DeviceFileMinor").and_then(text::number);
        let minor = minor.with_context(|| format!("{file} names no device minor"))?;
        let (path, by_hand) = (format!("{CAPS_DIR}/nvidia-cap{minor}"), format!("-f {file}"));
        Ok(Self { path, driver: CAPS, minor, by_hand, settings: Some(file) })
    }

    fn new(path: &str, driver: &'static [&'static str], minor: u32, by_hand: &str) -> Self {
        let settings = Some(format!("{PROC}/params"));
        Self { path: path.into(), driver, minor, by_hand: by_hand.into(), settings }
    }

    /// By rename, so that a start beside ours never finds a node whose mode is not yet set.
    pub fn make(&self, at: &Path, number: DeviceNumber) -> std::io::Result<()> {
        let settings = self.settings.as_ref().and_then(|file| fs::read_to_string(file).ok());
        let setting = |key| text::field(settings.as_ref()?, key).and_then(text::number::<u32>);
        let dir = at.parent().unwrap_or(at);
        file::create_dir(dir, 0o755)?;
        // SELinux labels a new node by its name, so it has its own from the start.
        let beside = tempfile::TempDir::with_prefix_in(".rungpu-", dir)?;
        let node = beside.path().join(at.file_name().unwrap_or_default());
        let device = rustix::fs::makedev(number.major, number.minor);
        rustix::fs::mknodat(CWD, &node, FileType::CharacterDevice, Mode::empty(), device)?;
        std::os::unix::fs::chown(&node, setting("DeviceFileUID"), setting("DeviceFileGID"))?;
        let mode = setting("DeviceFileMode").unwrap_or(0o666) & 0o777;
        fs::set_permissions(&node, fs::Permissions::from_mode(mode))?;
        fs::rename(&node, at)
    }
}
