//! Having the driver keep a container to its share, or to NVIDIA's own limit.

use std::time::Duration;

use anyhow::Result;
use rungpu_linux::cgroupfs::Cgroupfs;
use rungpu_linux::user;

use crate::container::Target;
use crate::driver::Host;
use crate::gpu::Device;
use crate::logging::TO_USER;
use crate::makes::nvidia;
use crate::request::MEMORY_LIMIT;

/// A limit on the memory that a container gets on each of some GPUs.
pub struct Cap<'a> {
    host: &'a Host,
    nvml_timeout: Duration,
    uuids: Vec<String>,
    /// The soft and the hard one, in bytes.
    limits: [u64; 2],
    /// Whether NVIDIA's variable asked for it. A share is still a booking without the driver's
    /// help, but that variable is then nothing.
    is_by_variable: bool,
}

impl<'a> Cap<'a> {
    /// `by_variable` are NVIDIA's soft and hard limit, and `share` is the lease's. `None` if there
    /// is no limit, or the driver could not keep to it.
    pub fn new(
        host: &'a Host,
        devices: &[Device],
        by_variable: Option<[u64; 2]>,
        share: Option<u64>,
        nvml_timeout: Duration,
    ) -> Option<Self> {
        let limits = match (by_variable, share) {
            (Some(limits), Some(share)) => limits.map(|limit| limit.min(share)),
            (Some(limits), None) => limits,
            // Shares never add up to more than the GPU has, so none needs memory reserved for it.
            (None, Some(share)) => [0, share],
            (None, None) => return None,
        };
        if devices.is_empty() || !is_possible(host, devices) {
            return None;
        }
        let uuids = devices.iter().map(|device| device.uuid().to_owned()).collect();
        Some(Self { host, nvml_timeout, uuids, limits, is_by_variable: by_variable.is_some() })
    }

    pub fn apply(&self, target: &Target) -> Result<()> {
        let is_set = match target.unified_cgroup() {
            Some(cgroup) => {
                nvidia::cap_memory(self.host, &self.uuids, cgroup, self.limits, self.nvml_timeout)?
            }
            None => false,
        };
        if !is_set && self.is_by_variable {
            warn();
        }
        Ok(())
    }
}

/// Whether the driver is likely to take a limit. It needs root, cgroup v2 and whole GPUs.
fn is_possible(host: &Host, devices: &[Device]) -> bool {
    host.can_cap_memory
        && !user::is_rootless()
        && Cgroupfs::filtering() == Some(Cgroupfs::V2)
        && devices.iter().all(|device| device.mig.is_none())
}

pub fn warn_if_ignored(by_variable: Option<[u64; 2]>, host: &Host, devices: &[Device]) {
    if by_variable.is_some() && !devices.is_empty() && !is_possible(host, devices) {
        warn();
    }
}

fn warn() {
    log::warn!(
        target: TO_USER,
        "{MEMORY_LIMIT} has no effect: limiting GPU memory takes a driver that has the call for it, \
         root, whole GPUs, and cgroup v2 with the dmem controller turned on if the kernel has it"
    );
}
