//! What a request wants of the allocator, on the host as it is now.

use std::path::Path;

use anyhow::{Result, ensure};
use rungpu_linux::device_filter::{self, DeviceNumber};
use rungpu_linux::life::Life;
use rungpu_linux::{file, user};

use super::served::Served;
use super::{Resolved, Subject};
use crate::gpu::{Device, Minor};
use crate::makes::given;
use crate::request::{Container, DeviceList, Hold, OnUnmet};
use crate::select;
use crate::share::lease::Owner;
use crate::share::lease::rules::Want;
use crate::share::lease::wait::View;

impl Resolved {
    pub(super) fn want<'a>(&self, view: View<'a>, life: &Life, owner: &Owner) -> Result<Want<'a>> {
        let Self { selection, .. } = self;
        let request = &self.start.request;
        let mut candidates = self.candidates(view)?;
        if let Subject::Running(..) = self.start.subject {
            leave_out_what_it_has(&mut candidates, selection.number(), life)?;
        }
        let max_time = owner.allowance(view.config).time;
        self.keep_to_max_time(&mut candidates, owner, max_time)?;
        if request.nvidia.on_unmet == OnUnmet::Refuse {
            select::check(&request.nvidia.requirements, view.host, &candidates)?;
        }
        let hold =
            if candidates.is_empty() { Hold::Monitor } else { self.hold_under(view.config)? };
        let is_all_by_cdi =
            view.host.gpus.len() > 1 && given::is_all_by_cdi(selection, request, view.host);
        let is_all = selection.devices == DeviceList::All || is_all_by_cdi;
        // A share of 80GB is the whole of a card that is sold as that, and has a little less.
        let smallest = candidates.iter().filter_map(Device::memory).min().unwrap_or(u64::MAX);
        let share = selection.memory.map(|size| size.bytes().min(smallest));
        Ok(Want {
            hold,
            candidates,
            // The share of a container that joins is the run's, and says nothing of a count.
            count: if self.run.is_some() { selection.count } else { selection.number() },
            share,
            time: selection.time,
            is_all: is_all && !selection.assigns(),
            only_watches: hold == Hold::Monitor && self.cannot_compute(),
            max_time,
            outside: Vec::new(),
            unasked: Vec::new(),
            owner: owner.clone(),
        })
    }

    fn candidates<'a>(&self, View { host, config }: View<'a>) -> Result<Vec<Device<'a>>> {
        let Self { selection, .. } = self;
        let request = &self.start.request;
        if selection.devices.is_none() {
            return Ok(Vec::new());
        }
        if let Some(run) = &self.run {
            return select::within_lease(selection, request, run.devices(), host);
        }
        match selection.number() {
            Some(count) => select::candidates(selection, request, count, config, host),
            None => select::named(&selection.devices, selection.origin, host),
        }
    }

    /// Whether the container can open some GPU in a way that we cannot take from it.
    pub(super) fn reaches_gpus_anyway(&self, container: &Container) -> Result<bool> {
        let vendor = self.host.vendor;
        let nodes = self.start.request.all_nodes();
        let is_ours_to_withdraw = |minor: u32| nodes.contains(&vendor.node(Minor(minor)).into());
        // A render node may be that of another make's graphics.
        let mut given = container.gpu_minors(vendor).filter(|minor| self.host.has_minor(*minor));
        if !given.all(|Minor(minor)| is_ours_to_withdraw(minor)) {
            return Ok(true);
        }
        // Nothing filters a rootless container's devices.
        let is_hosts_dev = |source: &Path| file::is_same(source, Path::new("/dev"));
        if user::is_rootless() && container.bound().any(is_hosts_dev) {
            return Ok(true);
        }
        let Some(major) = vendor.major()? else { return Ok(false) };
        let mut rules = container.device_rules.clone();
        rules.retain(|rule| {
            !(rule.major == Some(major) && rule.minor.is_some_and(is_ours_to_withdraw))
        });
        let mut numbers =
            self.host.gpus.iter().map(|gpu| DeviceNumber { major, minor: gpu.minor.0 });
        Ok(numbers.any(|number| device_filter::allows(&rules, number)))
    }
}

fn leave_out_what_it_has(
    candidates: &mut Vec<Device>,
    count: Option<usize>,
    container: &Life,
) -> Result<()> {
    let held = Served::devices_of(container)?;
    candidates.retain(|device| !held.iter().any(|uuid| uuid == device.uuid()));
    let count = count.unwrap_or(0);
    ensure!(
        count <= candidates.len(),
        "{count} more GPUs requested, but this host has only {} that the container lacks",
        candidates.len()
    );
    Ok(())
}
