//! A job's GPUs, and which of them a request names.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rustix::fs::Access;
use rustix::io::Errno;

use super::{Asking, Scheduled, Tie};
use crate::driver::Host;
use crate::gpu::{Device, Gpu};
use crate::logging::TO_USER;
use crate::makes::{given, nvidia};
use crate::request::{DeviceList, Hold, Selector};
use crate::select;
use crate::text::plural;

impl Scheduled {
    /// What the list of a request comes to within its job, in the host's indexes.
    pub fn confine(&self, asking: Asking) -> Result<DeviceList> {
        let Asking { host, selection, .. } = asking;
        let job = match (&self.tie, asking.run, asking.container) {
            // It has those whatever its list says. HTCondor sets that to `none`.
            (Tie::Nodes(_), _, Some(container)) => {
                return Ok(DeviceList::These(given::behind(&container.nodes, host)));
            }
            _ if selection.devices.is_none() => return Ok(DeviceList::NONE),
            (Tie::Lease, Some(run), _) => select::by_uuids(run.devices(), host)?,
            (Tie::Cgroup(_), ..) => allowed_by_cgroup(host),
            _ => {
                if selection.hold != Some(Hold::Monitor) {
                    self.refuse(asking.container)?;
                }
                return Ok(selection.devices.clone());
            }
        };
        let named = named_within(&job, asking)?;
        if let Some(count) = selection.number() {
            ensure!(
                count <= named.len(),
                "{count} GPU{} requested, but its job can give it {}; ask the scheduler for more",
                plural(count),
                named.len()
            );
        }
        Ok(DeviceList::These(named.iter().map(selector_of).collect()))
    }
}

/// `access` asks the cgroup as `open` would, but does not start the GPU.
pub(super) fn allowed_by_cgroup(host: &Host) -> Vec<Device<'_>> {
    let ask = |node: &std::path::Path| rustix::fs::access(node, Access::READ_OK);
    for gpu in host.lost() {
        if gpu.minor.is_some_and(|minor| ask(host.vendor.node(minor).as_ref()).is_ok()) {
            log::warn!(
                target: TO_USER,
            "leaving out this job's GPU {}, which is lost: {}",
                gpu.name(),
                gpu.reason()
            );
        }
    }
    // The nodes of a MIG device are made on demand, and a scheduler can deny only those that exist.
    let is_allowed = |mig: &Device| {
        let nodes = nvidia::mig_nodes(mig).unwrap_or_default();
        nodes.iter().all(|node| ask(node) != Err(Errno::PERM))
    };
    let mut allowed = Vec::new();
    for gpu in host.gpus.iter().filter(|gpu| ask(gpu.node().as_ref()).is_ok()) {
        if gpu.slices().next().is_none() {
            allowed.push(gpu.whole());
        }
        allowed.extend(gpu.slices().filter(is_allowed));
    }
    allowed
}

fn named_within<'a>(job: &[Device<'a>], asking: Asking<'a>) -> Result<Vec<Device<'a>>> {
    let Asking { request, host, selection, .. } = asking;
    let DeviceList::These(selectors) = &selection.devices else { return Ok(job.to_vec()) };
    // CDI has turned names into the nodes of the host's GPUs, and `all` into those of every one.
    let is_by_nodes = !request.nodes.is_empty();
    if is_by_nodes && given::is_all_by_cdi(selection, request, host) {
        return Ok(job.to_vec());
    }
    if !is_by_nodes && is_whole_job_on_the_node(selectors, job) {
        return Ok(job.to_vec());
    }
    let mut named = Vec::new();
    for selector in selectors {
        let found = match selector {
            Selector::Index(index) | Selector::IndexOf(_, index) if !is_by_nodes => {
                of_nth_gpu(job, *index)
            }
            Selector::Index(index) => {
                job.iter().copied().filter(|device| device.gpu.index == *index).collect()
            }
            Selector::MigIndex { gpu, slot } if !is_by_nodes => {
                let migs = of_nth_gpu(job, *gpu).into_iter().filter(|device| device.mig.is_some());
                migs.skip(*slot as usize).take(1).collect()
            }
            _ => {
                let list = DeviceList::These(vec![selector.clone()]);
                job.iter().copied().filter(|device| select::covers(&list, device)).collect()
            }
        };
        if found.is_empty() {
            bail!("{} names GPU {selector}, but {}", selection.origin, inventory(job, is_by_nodes));
        }
        ensure!(
            found
                .iter()
                .all(|device| found.first().is_some_and(|it| it.gpu.is_on_card_of(device.gpu))),
            "{} names {selector}, which is the start of more than one UUID; give more of it",
            selection.origin
        );
        named.extend(found);
    }
    Ok(job.iter().copied().filter(|device| named.contains(device)).collect())
}

/// Whether the list is what Slurm puts in `SLURM_STEP_GPUS`, and cannot be meant within the job. Slurm
/// counts in the order of its `gres.conf`, which is that of the indexes or of the minors.
fn is_whole_job_on_the_node(selectors: &[Selector], job: &[Device]) -> bool {
    let index = |selector: &Selector| match selector {
        Selector::Index(index) => Some(*index),
        _ => None,
    };
    let Some(listed) = selectors.iter().map(index).collect::<Option<BTreeSet<u32>>>() else {
        return false;
    };
    let is_beyond_the_job = listed.last().is_some_and(|last| of_nth_gpu(job, *last).is_empty());
    let indexes = BTreeSet::from_iter(job.iter().map(|device| device.gpu.index));
    let minors = BTreeSet::from_iter(job.iter().map(|device| device.gpu.minor.0));
    is_beyond_the_job && (listed == indexes || listed == minors)
}

/// What the job has of the GPU that `nvidia-smi` shows at this index inside the job.
fn of_nth_gpu<'a>(job: &[Device<'a>], index: u32) -> Vec<Device<'a>> {
    by_gpu(job).nth(index as usize).unwrap_or_default().to_vec()
}

fn by_gpu<'j, 'a>(job: &'j [Device<'a>]) -> impl Iterator<Item = &'j [Device<'a>]> {
    job.chunk_by(|a, b| is_same(a.gpu, b.gpu))
}

fn is_same(a: &Gpu, b: &Gpu) -> bool {
    a.index == b.index
}

fn inventory(job: &[Device], is_by_nodes: bool) -> String {
    let advice = "ask for `all` to get what the job has";
    match by_gpu(job).count() {
        0 => "its job has no GPU; ask the scheduler for one".into(),
        _ if is_by_nodes => {
            format!(
                "CDI counts on the whole host, where its job has {}; {advice}",
                Device::list(job)
            )
        }
        1 => format!("its job has one GPU, which it calls 0; {advice}"),
        count => format!("its job has {count} GPUs, which it calls 0-{}; {advice}", count - 1),
    }
}

fn selector_of(device: &Device) -> Selector {
    match device.mig {
        Some(mig) => Selector::MigIndex { gpu: device.gpu.index, slot: mig.slot },
        None => Selector::Index(device.gpu.index),
    }
}
