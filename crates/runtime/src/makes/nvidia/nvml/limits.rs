//! Limiting the GPU memory of a cgroup.

use std::mem::ManuallyDrop;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use rungpu_linux::sys::child;

use super::raw;
use crate::driver::Host;
use crate::logging::TO_USER;
use crate::makes::nvidia::libraries::{NVML, path_of};

/// Limits the memory that the processes of `cgroup` get on each of these GPUs, to a soft and a hard
/// number of bytes. A soft limit of 0 is none. Says whether the driver can do that.
pub fn cap_memory(
    host: &Host,
    uuids: &[String],
    cgroup: &Path,
    [mut soft, hard]: [u64; 2],
    patience: Duration,
) -> Result<bool> {
    // The driver would add it to `dmem.min` of each parent, and take it off only if it were set to
    // 0 before the cgroup is removed. No hook runs at that moment.
    if soft > 0 && cgroup.join("dmem.min").exists() {
        log::warn!(
            target: TO_USER,
            "NVIDIA_GPU_MEMORY_REQUEST has no effect on this host, where the driver would keep the \
             memory reserved after the container has ended"
        );
        soft = 0;
    }
    let library = path_of(&host.libraries, NVML).context("libnvidia-ml is not installed")?;
    let answer = child::run_isolated(patience, || {
        set_limits(library, uuids, cgroup, [soft, hard]).map_err(|error| anyhow!("{error}"))
    });
    answer
        .and_then(|answer| answer.context("NVML did not answer in time"))
        .context("cannot limit the container's GPU memory")
}

fn set_limits(
    library: &Path,
    uuids: &[String],
    cgroup: &Path,
    limits: [u64; 2],
) -> Result<bool, NvmlError> {
    let nvml = ManuallyDrop::new(Nvml::builder().lib_path(library.as_os_str()).init()?);
    let Some(call) = raw::memory_limit_call(library) else { return Ok(false) };
    for uuid in uuids {
        let device = nvml.device_by_uuid(uuid.as_str())?;
        match raw::set_memory_limits(call, &device, cgroup, limits) {
            Err(NvmlError::NotSupported | NvmlError::FunctionNotFound) => return Ok(false),
            // The kernel has the dmem controller, but the cgroup's parent does not pass it on.
            Err(NvmlError::NotFound) => return Ok(false),
            set => set?,
        }
    }
    Ok(true)
}
