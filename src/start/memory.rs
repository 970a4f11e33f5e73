//! Having the driver keep a container to its share, or to NVIDIA's own limit.

use anyhow::Result;

use crate::config::Config;
use crate::container::Target;
use crate::driver::{self, Host};
use crate::gpu::Device;
use crate::linux::cgroupfs::Cgroupfs;
use crate::linux::user;
use crate::logging::TO_USER;
use crate::request::MEMORY_LIMIT;

/// Whether the driver is likely to take a limit. It needs root, cgroup v2 and whole GPUs.
fn is_possible(host: &Host, devices: &[Device]) -> bool {
    host.can_cap_memory
        && !user::is_rootless()
        && Cgroupfs::filtering() == Some(Cgroupfs::V2)
        && devices.iter().all(|device| device.mig.is_none())
}

/// A share is still a booking without the driver's help, but NVIDIA's variable is then nothing.
pub fn warn_if_ignored(limits: Option<[u64; 2]>, host: &Host, devices: &[Device]) {
    if limits.is_some() && !devices.is_empty() && !is_possible(host, devices) {
        warn();
    }
}

/// `limits` are NVIDIA's soft and hard one, and `share` is the lease's.
pub fn cap(
    host: &Host,
    config: &Config,
    devices: &[Device],
    target: &Target,
    limits: Option<[u64; 2]>,
    share: Option<u64>,
) -> Result<()> {
    let [soft, hard] =
        limits.unwrap_or([u64::MAX; 2]).map(|limit| limit.min(share.unwrap_or(u64::MAX)));
    if hard == u64::MAX || devices.is_empty() || !is_possible(host, devices) {
        return Ok(());
    }
    let uuids = Vec::from_iter(devices.iter().map(|device| device.uuid().to_owned()));
    let cap = |cgroup| driver::cap_memory(host, &uuids, cgroup, [soft, hard], config.nvml_timeout);
    if !target.unified_cgroup().map_or(Ok(false), cap)? && limits.is_some() {
        warn();
    }
    Ok(())
}

fn warn() {
    log::warn!(
        target: TO_USER,
        "{MEMORY_LIMIT} has no effect: limiting GPU memory takes a driver that has the call for it, \
         cgroup v2, root and whole GPUs"
    );
}
