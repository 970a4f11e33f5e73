//! GPUs and their MIG devices.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::kernel;
use crate::format::bus_id::BusId;
use crate::format::text;
use crate::format::version::Version;

/// The number in `/dev/nvidia<minor>`. It is not the GPU's index.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Minor(pub u32);

/// NVML's number for a product line.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Brand(pub u32);

#[derive(Debug, Deserialize, Serialize)]
pub struct Gpu {
    /// The number that `nvidia-smi` shows.
    pub index: u32,
    pub minor: Minor,
    pub uuid: String,
    pub bus_id: BusId,
    pub model: String,
    pub brand: Brand,
    /// The compute capability.
    pub arch: Version,
    /// In bytes. A GPU that shares the system's memory reports none.
    pub memory: Option<u64>,
    /// `None` unless MIG is on.
    pub migs: Option<Vec<Mig>>,
    /// How it is connected to each other GPU, by that one's index.
    pub links: Vec<Link>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Mig {
    /// Its number within the GPU, as `nvidia-smi -L` shows it.
    pub slot: u32,
    pub uuid: String,
    /// The GPU instance and the compute instance.
    pub ids: [u32; 2],
    pub profile: String,
    pub memory: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Link {
    /// Direct, or through switches.
    pub nvlinks: u8,
    /// From 0 between two sockets, through a NUMA node and a host bridge, to 5 on one board.
    pub pcie: u8,
}

/// A GPU that NVML counts but cannot describe.
#[derive(Debug, Deserialize, Serialize)]
pub struct LostGpu {
    pub index: u32,
    pub reason: String,
    pub uuid: Option<String>,
    pub bus_id: Option<BusId>,
}

/// What a container can be given: a GPU, or one MIG device of it.
#[derive(Clone, Copy, Debug)]
pub struct Device<'a> {
    pub gpu: &'a Gpu,
    pub mig: Option<&'a Mig>,
}

impl Link {
    /// One NVLink counts for more than the best PCIe path.
    pub fn closeness(self) -> u64 {
        u64::from(self.nvlinks) * 10 + u64::from(self.pcie)
    }
}

impl Brand {
    /// As `NVIDIA_REQUIRE_*` spells it.
    pub fn name(self) -> &'static str {
        let names = "Unknown Quadro Tesla NVS GRID GeForce TITAN VApps VPC VCS VWS CloudGaming \
                     QuadroRTX NvidiaRTX Nvidia GeForceRTX TitanRTX";
        names.split(' ').nth(self.0 as usize).unwrap_or("Unknown")
    }

    pub fn is_consumer(self) -> bool {
        matches!(self.name(), "GeForce" | "GeForceRTX" | "TITAN" | "TitanRTX")
    }
}

impl Gpu {
    pub fn node(&self) -> String {
        format!("/dev/nvidia{}", self.minor.0)
    }

    pub fn whole(&self) -> Device<'_> {
        Device { gpu: self, mig: None }
    }

    pub fn slices(&self) -> impl Iterator<Item = Device<'_>> {
        self.migs.iter().flatten().map(|mig| Device { gpu: self, mig: Some(mig) })
    }
}

impl<'a> Device<'a> {
    pub fn uuid(&self) -> &'a str {
        self.mig.map_or(&self.gpu.uuid, |mig| &mig.uuid)
    }

    pub fn model(&self) -> String {
        self.mig.map_or(self.gpu.model.clone(), |mig| format!("MIG {}", mig.profile))
    }

    /// How well two devices can work together. Parts of one GPU are the closest.
    pub fn closeness(&self, other: &Self) -> u64 {
        match self.gpu.links.get(other.gpu.index as usize) {
            _ if self == other => 0,
            _ if self.gpu.index == other.gpu.index => 1 << 16,
            link => link.map_or(0, |link| link.closeness()),
        }
    }

    /// Their indexes, as `NVIDIA_VISIBLE_DEVICES` takes them but with runs joined: `0-2,4:1`.
    pub fn list(devices: &[Self]) -> String {
        let whole = text::ranges(devices.iter().filter(|d| d.mig.is_none()).map(|d| d.gpu.index));
        let migs = devices.iter().filter(|d| d.mig.is_some()).map(Self::to_string);
        let whole = Some(whole).filter(|whole| !whole.is_empty());
        Vec::from_iter(whole.into_iter().chain(migs)).join(",")
    }

    pub fn memory(&self) -> Option<u64> {
        self.mig.map_or(self.gpu.memory, |mig| mig.memory)
    }
}

impl PartialEq for Device<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.uuid() == other.uuid()
    }
}

/// The index, as `NVIDIA_VISIBLE_DEVICES` takes it.
impl fmt::Display for Device<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.gpu.index)?;
        self.mig.map_or(Ok(()), |mig| write!(f, ":{}", mig.slot))
    }
}

/// Names lost GPUs after those that the kernel lists and NVML did not. Both go in bus order.
pub(super) fn identify_lost(lost: &mut [LostGpu], found: &[Gpu]) {
    if lost.is_empty() {
        return;
    }
    let mut missing = kernel::gpus();
    missing.retain(|listed| found.iter().all(|gpu| gpu.bus_id != listed.bus_id));
    if missing.len() == lost.len() {
        for (gpu, listed) in lost.iter_mut().zip(missing) {
            (gpu.bus_id, gpu.uuid) = (Some(listed.bus_id), listed.uuid);
        }
    }
}
