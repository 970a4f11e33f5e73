//! Which driver has which major number.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use procfs_core::{CharDeviceEntry, Devices, FromRead};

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
