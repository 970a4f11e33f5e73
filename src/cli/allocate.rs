//! From a request to its devices and their lease. Every way in goes through here.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config::Config;
use crate::driver::{Host, Refresh, nodes};
use crate::gpu::{Device, Gpu};
use crate::lease::{self, Ask, Lease, Life, Patience};
use crate::linux::device_filter::{self, DeviceNumber};
use crate::oci::bundle::Bundle;
use crate::request::{DeviceList, Request, Wait};
use crate::select;
use crate::text::OneLine;

/// Who is asking.
pub struct Holder<'a> {
    pub way: Way,
    pub label: String,
    /// The container's id.
    pub id: Option<&'a str>,
    pub life: Life,
}

impl<'a> Holder<'a> {
    pub fn container(way: Way, bundle: &Bundle, id: &'a str, life: Life) -> Self {
        // Engines show their ids cut to twelve digits.
        let short_id = || id.chars().take(if id.len() == 64 { 12 } else { usize::MAX }).collect();
        let name = bundle.name().or_else(|| crate::oci::engine::container_name(bundle, id));
        Self { way, label: name.unwrap_or_else(short_id), id: Some(id), life }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// The shim, with a hash that identifies its bundle.
    Create(u64),
    Run(u64),
    Hook,
    /// `rungpuctl run`.
    Command,
    /// `rungpuctl explain`.
    Preview,
}

/// [`allocate`], for a container.
pub fn for_container<'a>(
    request: &Request,
    host: &'a Host,
    config: &Config,
    bundle: &Bundle,
    holder: Holder<'a>,
) -> Result<(Vec<Device<'a>>, Option<Lease>)> {
    if request.claim.count.is_some() {
        let (major, rules) = (nodes::gpu_major()?, bundle.device_rules());
        let number = |gpu: &Gpu| Some(DeviceNumber { major: major?, minor: gpu.minor.0 });
        let allowed =
            host.gpus.iter().filter_map(number).any(|number| device_filter::allows(&rules, number));
        ensure_count_holds(allowed || bundle.has_gpu_nodes())?;
    }
    allocate(request, host, config, holder)
}

/// Makes every check before it waits, so a request that can never be met fails at once.
pub fn allocate<'a>(
    request: &Request,
    host: &'a Host,
    config: &Config,
    holder: Holder<'a>,
) -> Result<(Vec<Device<'a>>, Option<Lease>)> {
    let (claim, settings, way) = (&request.claim, &config.allocator, holder.way);
    let run = claim.lease.map(Lease::of_run).transpose()?;
    let candidates = match (&run, claim.count) {
        _ if request.devices.is_none() => Vec::new(),
        (Some(run), _) => select::within_lease(request, run.devices(), host)?,
        (None, Some(count)) => select::candidates(request, count, &settings.pool, host)?,
        (None, None) => select::named(&request.devices, request.origin, host)?,
    };
    match select::check(&request.requirements, host, &candidates) {
        Err(unmet) if request.only_warn => log::warn!("{unmet}"),
        checked => checked?,
    }
    let wants_all = request.devices == DeviceList::All && !claim.assigns();
    for gpu in host.missing.iter().filter(|_| wants_all) {
        log::warn!("leaving out GPU {}, which is {}: {}", gpu.index, gpu.state(), gpu.reason());
    }
    if candidates.is_empty() {
        return Ok((candidates, None));
    }

    let has_choice = run.is_none() && claim.count.is_some_and(|count| count < candidates.len());
    let ask = Ask {
        hold: run.as_ref().map_or_else(|| settings.hold_for(request), |run| Ok(run.hold()))?,
        count: claim.count,
        busy: if has_choice && settings.avoid_busy { busy(host, config) } else { Vec::new() },
        wants_all,
        label: holder.label,
        id: holder.id,
        life: holder.life,
        is_preview: way == Way::Preview,
        bundle: if let Way::Create(bundle) | Way::Run(bundle) = way { Some(bundle) } else { None },
        candidates,
    };
    if let Some(run) = run {
        let lease = (!ask.is_preview).then(|| run.join(&ask)).transpose()?;
        return Ok((ask.candidates, lease));
    }
    let notify = |text: &str| tell(way, text);
    let patience = Patience {
        wait: if ask.is_preview { Some(Wait(Duration::ZERO)) } else { claim.wait },
        cap: matches!(way, Way::Create(_) | Way::Hook).then_some(settings.max_wait),
        serves_parent: way != Way::Command,
        option: if way == Way::Command { "--wait" } else { "RUNGPU_WAIT" },
        notify: &notify,
    };
    log::debug!(
        "{} asks for {} of GPUs {}, {}",
        ask.label,
        ask.count.unwrap_or(ask.candidates.len()),
        Device::list(&ask.candidates),
        ask.hold
    );
    let (devices, lease) = lease::acquire(&ask, &patience)?;
    log::debug!("{} gets GPUs {}", ask.label, Device::list(&devices));
    Ok((devices, lease))
}

/// Fails for a count that could not be kept to, because the container can open GPUs anyway.
pub fn ensure_count_holds(reaches_gpus: bool) -> Result<()> {
    ensure!(
        !reaches_gpus,
        "RUNGPU_COUNT cannot be honoured: config.json already gives the container GPUs \
         (--privileged, --device or CDI); drop one or the other"
    );
    Ok(())
}

/// Not knowing is no reason to refuse a start.
fn busy<'a>(host: &'a Host, config: &Config) -> Vec<Device<'a>> {
    let now = Host::load(config, Refresh::Always)
        .inspect_err(|error| log::warn!("cannot tell which GPUs are busy: {error:#}"));
    let busy =
        Vec::from_iter(now.iter().flat_map(Host::devices).filter(|gpu| !gpu.pids().is_empty()));
    host.devices().filter(|device| busy.contains(device)).collect()
}

/// Tells a person what we are waiting for. A container's stderr is no place for that, and a
/// hook's is a pipe to the runtime.
fn tell(way: Way, text: &str) {
    let line = format!("rungpu: {}\n", OneLine(text));
    let _ = match way {
        Way::Hook => File::options()
            .write(true)
            .open("/dev/tty")
            .and_then(|mut tty| tty.write_all(line.as_bytes())),
        _ if way == Way::Command || std::io::stderr().is_terminal() => {
            std::io::stderr().write_all(line.as_bytes())
        }
        _ => Ok(()),
    };
}
