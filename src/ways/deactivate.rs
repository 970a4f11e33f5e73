//! Taking GPUs from a live container: the counterpart of `activate`.
//!
//! We may be killed at any point, and a GPU must never be reachable without a lease. So a lease
//! shrinks only after the cgroup denies its GPUs and no process has them open.

use std::time::Duration;

use anyhow::{Result, bail};
use rungpu_linux::device_filter::DeviceNumber;
use rungpu_linux::processes;
use rungpu_runtime::container::Target;
use rungpu_runtime::driver::nodes::Nodes;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::makes;
use rungpu_runtime::plan::Plan;
use rungpu_runtime::share::lease::ledger::ended::End;
use rungpu_runtime::start::Resolved;
use rungpu_runtime::start::served::Served;

/// How long the kernel may take to end processes that it has been told to kill.
const KILL_PATIENCE: Duration = Duration::from_secs(60);

/// What to take, and how.
pub struct Withdrawal<'a> {
    pub uuids: &'a [String],
    /// Whether the processes that have them open are killed. Otherwise those stop it.
    pub force: bool,
    /// What the history says of it.
    pub end: End<'a>,
}

pub(super) fn deactivate(
    resolved: &Resolved,
    served: Served,
    withdrawal: &Withdrawal,
    target: &Target,
) -> Result<()> {
    let mut kept = served.devices();
    kept.retain(|uuid| !withdrawal.uuids.contains(uuid));
    let kept = resolved.host.present(&kept);
    let plan = plan_without(resolved, &served, withdrawal.uuids, &kept, target)?;
    let numbers = Vec::from_iter(plan.withdrawn.iter().map(|node| node.number));
    if !withdrawal.force {
        ensure_unused(target, &numbers, &kept)?;
    }
    target.set_devices(&plan)?;
    if withdrawal.force {
        for (pid, _) in target.processes_with(&numbers) {
            if let Some(others) = open_among(&kept, pid)? {
                let name = processes::name(pid);
                log::warn!("killing process {pid} ({name}), which also ends its work on {others}");
            }
        }
        if let Err(pid) = processes::kill_all(KILL_PATIENCE, || target.processes_with(&numbers)) {
            bail!(
                "process {pid} was killed and has not ended, so the container keeps its lease; \
                 look in `dmesg`"
            );
        }
    } else if let Err(opened_meanwhile) = ensure_unused(target, &numbers, &kept) {
        let nodes = Nodes { nodes: plan.withdrawn, ..Nodes::default() };
        target.set_devices(&Plan { nodes, ..Plan::default() })?;
        return Err(opened_meanwhile);
    }
    // If that has ended the container, its leases have ended too.
    if !served.record().life.goes_on() {
        return Ok(());
    }
    target.apply(plan.steps)?;
    served.give_back(withdrawal.uuids, withdrawal.end)
}

fn plan_without(
    resolved: &Resolved,
    served: &Served,
    gone: &[String],
    kept: &[Device],
    target: &Target,
) -> Result<Plan> {
    let host = &resolved.host;
    // A GPU that is lost is not among the host's devices, but its lease knows its node.
    let minors = Vec::from_iter(served.leases.iter().flat_map(|lease| lease.minors_of(gone)));
    let withdrawn =
        makes::of(host.vendor).own_nodes(&host.present(gone), &minors, &resolved.start.config)?;
    resolved.delivery(kept)?.device_plan(withdrawn, target)
}

fn ensure_unused(target: &Target, numbers: &[DeviceNumber], kept: &[Device]) -> Result<()> {
    let users = target.processes_with(numbers);
    for &(pid, _) in &users {
        if let Some(others) = open_among(kept, pid)? {
            bail!(
                "process {pid} ({}) has the GPU open, which no cgroup can take from it, and also \
                 {others}, since CUDA and ROCm open every GPU that they can reach; --force would kill it, and \
                 with it its work on {others}",
                processes::name(pid)
            );
        }
    }
    if let Some(&(pid, _)) = users.first() {
        bail!(
            "process {pid} ({}) has the GPU open, which no cgroup can take from it; end it, or use \
             --force",
            processes::name(pid)
        );
    }
    Ok(())
}

/// Those of `devices` whose GPU the process has open, such as `GPU 0` or `GPUs 0-2`.
fn open_among(devices: &[Device], pid: u32) -> Result<Option<String>> {
    let Some(first) = devices.first() else { return Ok(None) };
    let Some(major) = first.gpu.vendor.major()? else { return Ok(None) };
    let mut open = devices.to_vec();
    open.retain(|it| processes::has_open(pid, &[DeviceNumber { major, minor: it.gpu.minor.0 }]));
    Ok(match open.as_slice() {
        [] => None,
        [one] => Some(format!("GPU {one}")),
        several => Some(format!("GPUs {}", Device::list(several))),
    })
}
