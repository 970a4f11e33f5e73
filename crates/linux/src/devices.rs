//! Which driver has which major number, and which devices we may open.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use procfs_core::{CharDeviceEntry, Devices, FromRead};
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use crate::file;

/// The majors of character devices, with their drivers' names.
pub struct Majors(Vec<CharDeviceEntry>);

impl Majors {
    pub fn read() -> Result<Self> {
        const CANNOT_READ: &str = "cannot read /proc/devices";
        match file::read("/proc/devices", 1 << 20) {
            // gVisor has no such file. Its nodes are then taken as they are.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(Vec::new())),
            bytes => {
                let devices = Devices::from_read(&*bytes.context(CANNOT_READ)?);
                Ok(Self(devices.context(CANNOT_READ)?.char_devices))
            }
        }
    }

    /// The major of the driver which has one of these names.
    pub fn of(&self, names: &[&str]) -> Option<u32> {
        self.0.iter().find(|driver| names.contains(&&*driver.name)).map(|driver| driver.major)
    }

    pub fn is_taken(&self, major: u32) -> bool {
        self.0.iter().any(|driver| driver.major == major)
    }
}

pub fn may_open(node: impl AsRef<Path>) -> bool {
    check_access(node.as_ref()).is_ok()
}

/// Whether it is a cgroup, and not the node's mode, that keeps us from a device.
pub fn is_denied(node: impl AsRef<Path>) -> bool {
    check_access(node.as_ref()) == Err(Errno::PERM)
}

/// `access` asks the cgroup as `open` would, but does not reach the driver.
fn check_access(node: &Path) -> Result<(), Errno> {
    rustix::fs::accessat(CWD, node, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS)
}
