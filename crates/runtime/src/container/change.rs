//! A change to the devices that a container may open.

use rungpu_linux::device_filter::DeviceNumber;

#[derive(Default)]
pub struct Change {
    pub allow: Vec<DeviceNumber>,
    pub deny: Vec<DeviceNumber>,
}
