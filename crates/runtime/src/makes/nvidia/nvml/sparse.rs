//! GPUs whose NVML answers only some questions: those of WSL2 and of a Jetson.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::{memory, optional, raw, usage};
use crate::gpu::{self, Brand, BusId, Gpu, Minor, Vendor};
use crate::version::Version;

/// Only the name and the UUID must be known. Neither platform has MIG.
pub fn describe(nvml: &Nvml, index: u32) -> Result<Gpu, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let arch = optional(device.cuda_compute_capability())?;
    Ok(Gpu {
        index,
        minor: Minor(optional(device.minor_number())?.unwrap_or(index)),
        uuid: gpu::with_prefix(&device.uuid()?),
        bus_id: optional(device.pci_info())?.and_then(|pci| BusId::parse(&pci.bus_id)),
        model: device.name()?,
        brand: Brand(optional(raw::brand(&device))?.unwrap_or(0)),
        arch: arch.map(|arch| Version::new(arch.major, arch.minor)),
        memory: memory(&device)?,
        usage: usage::read(&device)?,
        ..Gpu::new(Vendor::Nvidia)
    })
}
