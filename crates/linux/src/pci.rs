//! The devices on the PCI bus, whether or not a driver has them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::file;

pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// The classes of display controllers and of accelerators.
const CLASSES: [&str; 2] = ["0x03", "0x12"];

/// Whether the machine has a display controller or an accelerator with this vendor id, such as
/// `0x1002`. It wakes no device.
pub fn has_card_of(vendor_id: &str) -> bool {
    file::names(PCI_DEVICES).iter().any(|device| {
        let starts_with = |name: &str, start: &str| {
            let bytes = file::read(format!("{PCI_DEVICES}/{device}/{name}"), 64);
            bytes.is_ok_and(|bytes| bytes.starts_with(start.as_bytes()))
        };
        starts_with("vendor", vendor_id) && CLASSES.iter().any(|it| starts_with("class", it))
    })
}

/// A device that has fallen off the bus reads as all ones. Reading would wake one that is suspended.
pub fn is_off_the_bus(device: &Path) -> bool {
    let start = |name| {
        let mut bytes = [0; 2];
        let file = File::open(device.join(name));
        file.and_then(|mut file| file.read_exact(&mut bytes)).map(|()| bytes).ok()
    };
    // It is "suspended" or "suspending".
    let is_asleep = start("power/runtime_status") == Some(*b"su");
    // A virtual function always reads so.
    !is_asleep && start("config") == Some([0xff; 2]) && !device.join("physfn").exists()
}

/// Whether a monitor is plugged into the device with this address. It probes no connector.
pub fn has_display(address: &str) -> bool {
    let is_connected = |path: String| file::read(path, 64).is_ok_and(|it| it == b"connected\n");
    let drm = format!("{PCI_DEVICES}/{address}/drm");
    file::names(&drm).iter().any(|card| {
        let mut connectors = file::names(format!("{drm}/{card}")).into_iter();
        // A writeback connector leads to no monitor, and always says that it is connected.
        connectors.any(|it| {
            !it.contains("Writeback") && is_connected(format!("{drm}/{card}/{it}/status"))
        })
    })
}
