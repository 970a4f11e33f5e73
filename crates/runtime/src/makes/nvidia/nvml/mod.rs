//! Asking NVML about the GPUs.
//!
//! It is loaded only in a child: it starts threads, can take seconds for each cold GPU, and
//! hangs on a broken one.

mod limits;
mod raw;
mod sparse;
mod topology;
mod usage;

use std::mem::ManuallyDrop;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use rungpu_linux::sys::child;
use serde::{Deserialize, Serialize};

use super::cuda;
use super::deadline::Deadline;
use super::libraries::{CUDA, NVML, path_of};
use crate::driver::{Host, Library};
use crate::gpu::{Brand, BusId, Fault, Gpu, Mig, Minor, Usage, Vendor};
use crate::text::Span;
use crate::version::Version;

pub use limits::cap_memory;
pub use sparse::describe as describe_sparsely;

#[derive(Deserialize, Serialize)]
pub struct Report {
    pub driver: Option<Version>,
    pub can_cap_memory: bool,
    pub cuda: Option<Version>,
    /// One for each GPU that NVML counts.
    pub gpus: Vec<Result<Gpu, Fault>>,
}

type Describe = fn(&Nvml, u32) -> Result<Gpu, NvmlError>;

pub fn ask(libraries: &[Library], describe: Describe, deadline: Deadline) -> Result<Report> {
    let path = path_of(libraries, NVML).context("libnvidia-ml is not installed")?;
    let answer = child::run_isolated(deadline.left(), || {
        report(path, path_of(libraries, CUDA), describe).map_err(|error| match error {
            NvmlError::NoPermission => anyhow!(
                "this process has no permission to use the driver; check its cgroup, and the \
                 owner and mode of /dev/nvidiactl"
            ),
            // Its text already includes its cause.
            error => anyhow!("{error}; see what `nvidia-smi` says"),
        })
    });
    answer.with_context(|| format!("NVML ({}) failed", path.display()))?.with_context(|| {
        format!(
            "NVML did not answer within {} (nvml-timeout in rungpu's config); turn on persistence \
             mode with `nvidia-smi -pm 1`, or look for a hung GPU in `dmesg`",
            humantime::format_duration(deadline.limit)
        )
    })
}

fn report(library: &Path, libcuda: Option<&Path>, describe: Describe) -> Result<Report, NvmlError> {
    // Exiting lets go of the GPUs just as well as a shutdown, and after the answer is out.
    let nvml = &ManuallyDrop::new(Nvml::builder().lib_path(library.as_os_str()).init()?);
    // NVML asks libcuda for the CUDA version, and the loader may not know where that is.
    libcuda.into_iter().for_each(raw::preload);
    let cuda = nvml.sys_cuda_driver_version().ok().or_else(|| raw::cuda_version(nvml));
    let describe = |index| {
        describe(nvml, index).map_err(|error| match error {
            NvmlError::NoPermission => Fault::Forbidden,
            error => Fault::Lost(error.to_string()),
        })
    };
    let mut gpus = Vec::from_iter((0..nvml.device_count()?).map(describe));
    topology::add_links(nvml, gpus.iter_mut().flatten().collect());
    let driver = nvml.sys_driver_version().ok().and_then(|text| Version::parse(&text));
    Ok(Report {
        driver,
        can_cap_memory: raw::memory_limit_call(library).is_some(),
        cuda: cuda.map(cuda::version_of),
        gpus,
    })
}

pub fn describe(nvml: &Nvml, index: u32) -> Result<Gpu, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let arch = device.cuda_compute_capability()?;
    let has_mig = optional(device.mig_mode())?.is_some_and(|mode| mode.current == 1);
    Ok(Gpu {
        index,
        minor: Minor(device.minor_number()?),
        uuid: device.uuid()?,
        bus_id: Some(BusId::parse(&device.pci_info()?.bus_id).ok_or(NvmlError::Unknown)?),
        model: device.name()?,
        brand: Brand(optional(raw::brand(&device))?.unwrap_or(0)),
        arch: Some(Version::new(arch.major, arch.minor)),
        memory: memory(&device)?,
        is_persistent: optional(device.is_in_persistent_mode())?.unwrap_or(false),
        // NVML calls a display "connected" on an A100 and a T4, which have no socket for one.
        has_display: optional(device.is_display_active())?.unwrap_or(false),
        migs: has_mig.then(|| migs(&device)).transpose()?,
        // Those of its MIG devices would be listed twice.
        usage: if has_mig { Usage::default() } else { usage::read(&device)? },
        ..Gpu::new(Vendor::Nvidia)
    })
}

/// For a call that not every driver or GPU supports. NVML answers some calls from memory, so any
/// of the others may be the first to find that the GPU is gone.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(gone @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(gone),
        answer => Ok(answer.ok()),
    }
}

fn memory(device: &Device) -> Result<Option<u64>, NvmlError> {
    if let Some(memory) = optional(device.memory_info())? {
        return Ok(Some(memory.total));
    }
    match raw::memory(device) {
        // A GPU on the processor's chip, such as a GB10, uses the machine's memory.
        Err(NvmlError::NotSupported) => {
            let machine = rustix::system::sysinfo();
            Ok(Some(machine.totalram * u64::from(machine.mem_unit)))
        }
        answer => optional(answer),
    }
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
            memory: memory(&device)?,
            usage: usage::read(&device)?,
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

/// What these devices are doing. The other GPUs are not started.
pub fn usage_of(host: &Host, uuids: &[String], limit: Duration) -> Result<Vec<Usage>> {
    let library = path_of(&host.libraries, NVML).context("libnvidia-ml is not installed")?;
    let answer = child::run_isolated(limit, || {
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init();
        let nvml = ManuallyDrop::new(nvml.map_err(|error| anyhow!("{error}"))?);
        let read = |uuid: &String| usage::read(&nvml.device_by_uuid(uuid.as_str())?);
        Ok(uuids.iter().map(|uuid| read(uuid).unwrap_or_default()).collect())
    });
    answer?.with_context(|| format!("NVML did not answer within {}", Span(limit)))
}
