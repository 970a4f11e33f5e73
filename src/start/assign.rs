//! From a request to its devices and their lease.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::caller::Leasing;
use super::{Requested, Resolved, memory, resolve, terms};
use crate::config::Loaded;
use crate::driver::{Host, Refresh, nodes};
use crate::gpu::Device;
use crate::lease::{
    Closure, Closures, Holder, Lease, Ledger, Life, Owner, Phase, Policy, Ticket, Want, short,
};
use crate::linux::device_filter::{self, DeviceNumber};
use crate::linux::{file, user};
use crate::logging::TO_USER;
use crate::request::{Capabilities, Container, DeviceList, Hold, OnUnmet, Request};
use crate::select;

/// Makes every check before it waits, so a request that can never be met fails at once.
pub fn assign(resolved: &mut Resolved, life: Life) -> Result<(Vec<String>, Option<Lease>)> {
    let Requested { container, request, caller, .. } = &resolved.requested;
    let (ledger, phase) = match &caller.leasing {
        Leasing::Adopt { uuids, .. } if !uuids.is_empty() => return Ok((uuids.clone(), None)),
        Leasing::Preview => (Ledger::open_to_read()?, None),
        Leasing::Reserve(spec) => (Ledger::open()?, Some(Phase::reserving(spec))),
        Leasing::Hold | Leasing::Add { .. } | Leasing::Adopt { .. } => {
            (Ledger::open()?, Some(Phase::FIRST))
        }
    };
    let is_addition = matches!(caller.leasing, Leasing::Add { .. });
    if request.claim.number().is_some() && !is_addition {
        resolve::ensure_count_holds(reaches_gpus(container, request, &resolved.host)?)?;
    }
    let (label, owner, terms) = terms::holder(&resolved.requested, resolved.run.as_ref())?;
    let holder = Holder { label, id: container.id.clone(), life, terms, phase, is_addition };
    let first = want(resolved, &owner)?;
    warn_of_shortfalls(resolved, &first);
    let (count, among) =
        (first.count.unwrap_or(first.candidates.len()), Device::list(&first.candidates));
    log::debug!("{} asks for {count} of GPUs {among}, {}", holder.label, first.hold);
    let (uuids, lease) = match &resolved.run {
        _ if first.candidates.is_empty() => {
            // The shim's hook does it, since only that knows the container's process.
            if matches!(caller.leasing, Leasing::Hold | Leasing::Adopt { .. }) || is_addition {
                holder.remember(&first);
            }
            (Vec::new(), None)
        }
        Some(run) => (uuids(&first.candidates), run.join(&holder)?),
        None => {
            let ticket = Ticket::new(ledger, holder, &first, caller.waiting)?;
            queue(resolved, ticket, &owner)?
        }
    };
    let devices = select::by_uuids(&uuids, &resolved.host)?;
    memory::warn_if_ignored(resolved.requested.request.memory_limits, &resolved.host, &devices);
    // `rungpuctl run` asks for no part of the driver, and sets CUDA_VISIBLE_DEVICES itself.
    if let Some(warning) = resolved.host.isolation_warning(uuids.len())
        && !resolved.requested.request.capabilities.is_empty()
    {
        log::warn!("{warning}");
    }
    Ok((uuids, lease))
}

fn queue(
    resolved: &mut Resolved,
    mut ticket: Ticket,
    owner: &Owner,
) -> Result<(Vec<String>, Option<Lease>)> {
    loop {
        let want = Want { busy: busy(resolved), ..want(resolved, owner)? };
        let policy = policy(&resolved.requested, owner)?;
        if let Some((devices, lease)) = ticket.attempt(&want, &policy)? {
            for device in want.candidates.iter().filter(|it| want.is_all && !devices.contains(it)) {
                let why = policy.closures.of(device).map(Closure::describe).unwrap_or_default();
                log::warn!("leaving out GPU {device}, which is {why}");
            }
            return Ok((uuids(&devices), lease));
        }
        // It has waited, so a GPU may have been lost or taken out of the pool.
        let Requested { request, config, .. } = &mut resolved.requested;
        Loaded::read().refresh(config);
        resolved.host = Host::load(config, resolve::freshness(request))?;
    }
}

fn want<'a>(resolved: &'a Resolved, owner: &Owner) -> Result<Want<'a>> {
    let run = resolved.run.as_ref();
    let (Requested { request, config, .. }, host) = (&resolved.requested, &resolved.host);
    let mut candidates = match (run, request.claim.number()) {
        _ if request.devices.is_none() => Vec::new(),
        (Some(run), _) => select::within_lease(request, run.devices(), host)?,
        (None, Some(count)) => select::candidates(request, count, config, host)?,
        (None, None) => resolved.named()?,
    };
    if let Leasing::Add { held, .. } = &resolved.requested.caller.leasing {
        candidates.retain(|device| !held.iter().any(|uuid| uuid == device.uuid()));
        let (count, left) = (request.claim.number().unwrap_or(0), candidates.len());
        ensure!(
            count <= left,
            "{count} more GPUs requested, but this host has only {left} that the container lacks"
        );
    }
    if request.on_unmet == OnUnmet::Refuse {
        select::check(&request.requirements, host, &candidates)?;
    }
    let hold = match run {
        Some(run) => run.hold(),
        None if candidates.is_empty() => Hold::Monitor,
        None => config.allocator.hold_for(request)?,
    };
    let has_every_node = host.gpus.len() > 1 && resolve::has_every_node(request, host);
    Ok(Want {
        hold,
        count: request.claim.number(),
        share: request.claim.memory,
        is_all: (request.devices == DeviceList::All || has_every_node) && !request.claim.assigns(),
        only_watches: hold == Hold::Monitor && request.capabilities == Capabilities::UTILITY,
        busy: Vec::new(),
        owner: owner.clone(),
        candidates,
    })
}

fn policy(Requested { request, config, caller, .. }: &Requested, owner: &Owner) -> Result<Policy> {
    let is_preview = matches!(caller.leasing, Leasing::Preview);
    Ok(Policy {
        wait: if is_preview { Some(Duration::ZERO) } else { request.claim.wait.map(|wait| wait.0) },
        max_wait: caller.waiting.is_capped.then_some(config.allocator.max_wait),
        order: config.allocator.order,
        max_gpus: owner.limits(config).gpus,
        closures: Closures::read()?,
    })
}

fn warn_of_shortfalls(Resolved { requested, host, .. }: &Resolved, want: &Want) {
    if requested.caller.follows_shim() {
        return;
    }
    if requested.request.on_unmet == OnUnmet::Warn
        && let Err(unmet) = select::check(&requested.request.requirements, host, &want.candidates)
    {
        log::warn!("{unmet}");
    }
    if want.is_all {
        host.warn_of_missing();
    }
    let (wait, max_wait) = (requested.request.claim.wait, requested.config.allocator.max_wait);
    // After a short wait, the refusal says the same soon enough.
    if requested.caller.waiting.is_capped
        && max_wait.as_secs() > 0
        && wait.is_some_and(|wait| wait.0 > max_wait)
    {
        log::warn!(
            target: TO_USER,
            "under an engine a start waits {} at most (max-wait), whatever RUNGPU_WAIT says; to \
             queue for longer, use `rungpuctl run --wait forever -- docker run -e RUNGPU_LEASE ...`",
            short(max_wait)
        );
    }
}

/// Whether the container can open some GPU in a way that we cannot take from it.
fn reaches_gpus(container: &Container, request: &Request, host: &Host) -> Result<bool> {
    let major = nodes::gpu_major()?;
    let mut numbers =
        host.gpus.iter().filter_map(|gpu| Some(DeviceNumber { major: major?, minor: gpu.minor.0 }));
    // Nothing filters a rootless container's devices.
    let has_hosts_dev = || container.bound().any(|source| file::is_same(source, Path::new("/dev")));
    let is_ours_to_withdraw =
        |minor: u32| request.nodes.contains(&format!("/dev/nvidia{minor}").into());
    let mut rules = container.device_rules.clone();
    rules.retain(|rule| !(rule.major == major && rule.minor.is_some_and(is_ours_to_withdraw)));
    Ok(numbers.any(|number| device_filter::allows(&rules, number))
        || !container.gpu_minors().all(is_ours_to_withdraw)
        || user::is_rootless() && has_hosts_dev())
}

/// The GPUs that a count is to avoid. Not knowing is no reason to refuse a start.
fn busy(Resolved { requested, host, .. }: &Resolved) -> Vec<Device<'_>> {
    if !requested.config.allocator.avoid_busy || requested.request.claim.number().is_none() {
        return Vec::new();
    }
    let now = Host::load(&requested.config, Refresh::Always);
    let now = now.inspect_err(|error| log::warn!("cannot tell which GPUs are busy: {error:#}"));
    let mut busy = Vec::from_iter(now.iter().flat_map(Host::devices));
    busy.retain(|gpu| !gpu.usage().processes.is_empty());
    host.devices().filter(|device| busy.contains(device)).collect()
}

fn uuids(devices: &[Device]) -> Vec<String> {
    devices.iter().map(|device| device.uuid().into()).collect()
}
