//! Asking NVML about the GPUs.
//!
//! It is loaded only in a child: it starts threads, can take seconds for each cold GPU, and
//! hangs on a broken one.

mod raw;
mod topology;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::gpu::{Brand, Gpu, LostGpu, Mig, Minor};
use super::libraries::{CUDA, Library, NVML};
use crate::format::bus_id::BusId;
use crate::format::elf::Abi;
use crate::format::version::Version;
use crate::sys::child;

#[derive(Deserialize, Serialize)]
pub struct Report {
    pub cuda: Option<Version>,
    pub gpus: Vec<Gpu>,
    pub lost: Vec<LostGpu>,
}

/// `spent` is the part of `limit` that has gone by already.
pub fn ask(libraries: &[Library], limit: Duration, spent: Duration) -> Result<Report> {
    with_nvml(libraries, limit, spent, |nvml| {
        // NVML asks libcuda for the CUDA version, and the loader may not know where that is.
        if let Some(path) = path_of(libraries, CUDA) {
            raw::preload(path);
        }
        let cuda = nvml.sys_cuda_driver_version().ok().or_else(|| raw::cuda_version(nvml));
        let mut report = Report {
            cuda: cuda.map(|number| Version::new(number / 1000, number % 1000 / 10)),
            gpus: Vec::new(),
            lost: Vec::new(),
        };
        for index in 0..nvml.device_count().context("cannot count the GPUs")? {
            match describe(nvml, index) {
                Ok(gpu) => report.gpus.push(gpu),
                Err(error) => report.lost.push(LostGpu {
                    index,
                    reason: error.to_string(),
                    uuid: None,
                    bus_id: None,
                }),
            }
        }
        topology::add_links(nvml, &mut report.gpus);
        Ok(report)
    })
}

/// For each device, the pids that are computing on it.
pub fn processes(
    libraries: &[Library],
    limit: Duration,
    devices: &[super::Device],
) -> Result<Vec<Vec<u32>>> {
    with_nvml(libraries, limit, Duration::ZERO, |nvml| {
        let pids = |device: &super::Device| -> Result<Vec<u32>, NvmlError> {
            let gpu = nvml.device_by_index(device.gpu.index)?;
            let running = match device.mig {
                Some(mig) => gpu.mig_device_by_index(mig.slot)?.running_compute_processes()?,
                // Those of its MIG devices would be listed twice.
                None if device.gpu.migs.is_some() => Vec::new(),
                None => gpu
                    .running_compute_processes()
                    .or_else(|_| gpu.running_compute_processes_v2())?,
            };
            Ok(running.iter().map(|process| process.pid).collect())
        };
        Ok(devices.iter().map(|device| pids(device).unwrap_or_default()).collect())
    })
}

fn with_nvml<T: Serialize + DeserializeOwned>(
    libraries: &[Library],
    limit: Duration,
    spent: Duration,
    work: impl FnOnce(&Nvml) -> Result<T>,
) -> Result<T> {
    let path = path_of(libraries, NVML).context("libnvidia-ml is not installed")?;
    let answer = child::run_isolated(limit.saturating_sub(spent), || {
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init();
        // Its error already includes its cause.
        let nvml = nvml.map_err(|error| anyhow!("{error}"))?;
        // Exiting lets go of the GPUs just as well, and after the answer is out.
        work(&std::mem::ManuallyDrop::new(nvml))
    });
    let answer = answer.map_err(|error| {
        anyhow!("NVML ({}) failed: {error:#}; see what `nvidia-smi` says", path.display())
    })?;
    answer.with_context(|| {
        format!(
            "NVML did not answer within {} (nvml-timeout in rungpu's config); turn on persistence \
             mode with `nvidia-smi -pm 1`, or look for a hung GPU in `dmesg`",
            humantime::format_duration(limit)
        )
    })
}

fn path_of<'a>(libraries: &'a [Library], stem: &str) -> Option<&'a Path> {
    let library = libraries.iter().find(|l| l.stem() == stem && l.abi == Abi::NATIVE)?;
    Some(&library.path)
}

fn describe(nvml: &Nvml, index: u32) -> Result<Gpu> {
    let device = nvml.device_by_index(index)?;
    let arch = device.cuda_compute_capability()?;
    let bus_id = device.pci_info()?.bus_id;
    Ok(Gpu {
        index,
        minor: Minor(device.minor_number()?),
        uuid: device.uuid()?,
        bus_id: BusId::parse(&bus_id).with_context(|| format!("its bus id is {bus_id:?}"))?,
        model: device.name()?,
        brand: Brand(raw::brand(&device).unwrap_or(0)),
        arch: Version::new(arch.major, arch.minor),
        memory: memory(&device),
        links: Vec::new(),
        migs: match device.mig_mode() {
            Ok(mode) if mode.current == 1 => Some(migs(&device)?),
            _ => None,
        },
    })
}

fn memory(device: &Device) -> Option<u64> {
    device.memory_info().ok().map(|memory| memory.total).or_else(|| raw::memory(device))
}

fn migs(gpu: &Device) -> Result<Vec<Mig>, NvmlError> {
    let mut migs = Vec::new();
    // This is the number of slots. Any of them may be empty.
    for slot in 0..gpu.mig_device_count()? {
        let device = match gpu.mig_device_by_index(slot) {
            Err(NvmlError::NotFound) => continue,
            device => device?,
        };
        migs.push(Mig {
            slot,
            uuid: device.uuid()?,
            ids: raw::instance_ids(&device)?,
            profile: profile(&device)?,
            memory: memory(&device),
        });
    }
    Ok(migs)
}

/// `1g.10gb`, or `1c.3g.40gb` for a part of a GPU instance.
fn profile(mig: &Device) -> Result<String, NvmlError> {
    // The name ends in it, as in "NVIDIA H100 80GB HBM3 MIG 1g.10gb", but not on every driver.
    if let Some((_, profile)) = mig.name().unwrap_or_default().rsplit_once(" MIG ") {
        return Ok(profile.to_owned());
    }
    let size = mig.attributes()?;
    let (slices, gigabytes) = (size.gpu_instance_slice_count, size.memory_size_mb.div_ceil(1024));
    Ok(match size.compute_instance_slice_count {
        part if part < slices => format!("{part}c.{slices}g.{gigabytes}gb"),
        _ => format!("{slices}g.{gigabytes}gb"),
    })
}
