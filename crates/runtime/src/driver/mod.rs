//! What a host has, in the same terms for every make: GPUs, device nodes and a driver's files.

mod file;
mod library;
pub mod nodes;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::gpu::{Device, Gpu, Minor, MissingGpu, Vendor};
use crate::logging::TO_USER;
use crate::version::Version;

pub use file::{DriverFile, Kind};
pub use library::Library;

/// A start has one vendor's part of the host. An admin's commands have all parts together, and then
/// what is said here of the driver is said of the first.
#[derive(Debug, Deserialize, Serialize)]
pub struct Host {
    /// The one whose GPUs a bare index means.
    pub vendor: Vendor,
    /// The version of the loaded kernel module, and so of every library here. Without such a
    /// module it is NVML's, or else that of a Jetson's system.
    pub driver: Version,
    /// The newest CUDA that the driver supports.
    pub cuda: Option<Version>,
    pub root: PathBuf,
    /// Whether the GPUs have their [nodes](Gpu::nodes) in common, so that the kernel cannot keep
    /// them apart. Nothing is then hidden from a container.
    pub shares_nodes: bool,
    /// Whether an image's newer libcuda can never work with this kind of driver.
    pub lacks_compat: bool,
    /// Whether the driver has the call that limits a cgroup's GPU memory.
    pub can_cap_memory: bool,
    pub gpus: Vec<Gpu>,
    pub missing: Vec<MissingGpu>,
    pub libraries: Vec<Library>,
    pub files: Vec<DriverFile>,
    /// Only for an image that asks for all that the host lists.
    pub extra_files: Vec<DriverFile>,
    /// Why some of the vendors that are served are left out.
    #[serde(skip)]
    pub failures: Vec<anyhow::Error>,
}

/// When an earlier answer of the driver will not do, though nothing that we can see has changed.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Refresh {
    Never,
    /// For a collector that asks every few seconds. Without persistence mode each question would
    /// start the GPUs and stop them again.
    UnlessItStartsGpus,
    /// The request covers whatever MIG devices there are.
    IfMigIsOn,
    /// The request names MIG devices, or a person wants to know.
    Always,
}

impl Host {
    /// One without GPUs or files.
    pub fn new(vendor: Vendor, driver: Version) -> Self {
        Self {
            vendor,
            driver,
            cuda: None,
            root: PathBuf::new(),
            shares_nodes: false,
            lacks_compat: false,
            can_cap_memory: false,
            gpus: Vec::new(),
            missing: Vec::new(),
            libraries: Vec::new(),
            files: Vec::new(),
            extra_files: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// The same driver, with only the GPUs of these devices.
    pub fn with_only(&self, devices: &[Device]) -> Self {
        let mut gpus = Vec::new();
        for gpu in self.gpus.iter().filter(|gpu| devices.iter().any(|it| it.gpu.minor == gpu.minor))
        {
            gpus.push(Gpu { links: Vec::new(), ..gpu.clone() });
        }
        Self {
            cuda: self.cuda.clone(),
            root: self.root.clone(),
            shares_nodes: self.shares_nodes,
            lacks_compat: self.lacks_compat,
            can_cap_memory: self.can_cap_memory,
            gpus,
            libraries: self.libraries.clone(),
            files: self.files.clone(),
            extra_files: self.extra_files.clone(),
            ..Self::new(self.vendor, self.driver.clone())
        }
    }

    /// For whoever asks for all GPUs, and gets fewer than the host has.
    pub fn warn_of_missing(&self) {
        for gpu in &self.missing {
            log::warn!(
                target: TO_USER,
            "leaving out GPU {}, which is {}: {}",
                gpu.name(),
                gpu.state(),
                gpu.reason()
            );
        }
    }

    /// What a container with this many devices must be told, if it can reach further GPUs.
    pub fn isolation_warning(&self, devices: usize) -> Option<&'static str> {
        (self.shares_nodes && (1..self.gpus.len()).contains(&devices)).then_some(
            "this host cannot keep GPUs apart, so a container that is given one may reach the \
             others; set CUDA_VISIBLE_DEVICES in it to the GPUs that it was given",
        )
    }

    /// Whether one of its GPUs has this minor, even a missing one.
    pub fn has_minor(&self, minor: Minor) -> bool {
        self.gpus.iter().any(|gpu| gpu.minor == minor)
            || self.missing.iter().any(|gpu| gpu.minor == Some(minor))
    }

    pub fn lost(&self) -> impl Iterator<Item = &MissingGpu> {
        self.missing.iter().filter(|gpu| gpu.is_lost())
    }

    pub fn device(&self, uuid: &str) -> Option<Device<'_>> {
        self.devices().find(|device| device.uuid() == uuid)
    }

    /// Those of these devices that are not lost.
    pub fn present(&self, uuids: &[String]) -> Vec<Device<'_>> {
        self.devices().filter(|device| uuids.iter().any(|uuid| uuid == device.uuid())).collect()
    }

    /// Every GPU, each followed by its MIG devices.
    pub fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.gpus.iter().flat_map(|gpu| [gpu.whole()].into_iter().chain(gpu.slices()))
    }
}
