//! From a request to what it comes to on this host.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::allocator::AllocatedBy;
use super::stays_ended::Comeback;
use super::{Requested, Resolved, cdi};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Gpu, MissingGpu};
use crate::logging::TO_USER;
use crate::makes::{self, nvidia};
use crate::oci::engine;
use crate::request::{COUNT, Container, DeviceList, LeaseKey, Request, Selection, Selector};
use crate::share::lease::ledger::Lease;
use crate::text::plural;

impl Requested {
    /// Loads as much of the host as the request needs.
    pub fn resolve(self) -> Result<Resolved> {
        let is_decided = self.caller.follows_shim();
        let is_starting = !is_decided && self.caller.addition().is_none();
        if !is_decided {
            self.ensure_vendor_is_served()?;
        }
        let mut run = None;
        let mut anew = None;
        if !is_decided && let Some(key) = &self.request.selection.lease {
            run = Lease::of_run(key)?;
            if run.is_none() {
                ensure!(
                    self.allocated_by.scheduled().is_none(),
                    "the `rungpuctl run` of RUNGPU_LEASE has ended, and its GPUs may be another \
                     job's by now; create the container anew under one that is running"
                );
                anew = Some(ask_anew(&self.request, key, self.container())?);
            }
        }

        let asked = anew.as_ref().unwrap_or(&self.request.selection);
        let refresh =
            if is_decided { Refresh::JustChecked } else { freshness(asked, &self.request) };
        let host = makes::discover(self.request.vendor, &self.config, refresh)?;
        let mut selection = anew.unwrap_or_else(|| own_selection(&self.request, &host));
        let mut has_default_count = false;
        let mut extras = self.cdi.clone();
        if let Some(container) = self.container() {
            cdi::keep_extras(&mut extras, container, &host)?;
            let asks = is_starting && !selection.devices.is_none();
            let shim_gave_none = self.caller.grant().is_some_and(|grant| grant.devices.is_empty());
            let comeback = Comeback::of(container).filter(|_| asks && !self.caller.is_preview());
            if let Some(comeback) = &comeback {
                comeback.settle()?;
            }
            if shim_gave_none || comeback.is_some_and(|it| !it.gets_gpus()) {
                selection.devices = DeviceList::NONE;
                run = None;
            } else if asks {
                has_default_count = self.apply_counts(container, &mut selection, &host);
            }
        }
        ensure!(
            is_decided || selection.matching.is_none() || selection.number().is_some(),
            "RUNGPU_MATCH says which GPUs a count may take, but {COUNT} is not set"
        );

        let mut resolved =
            Resolved { requested: self, host, selection, has_default_count, extras, run };
        if let Some(checkpoint) = &resolved.requested.caller.checkpoint {
            resolved.selection = checkpoint.selection(&resolved)?;
        }
        if !is_decided && let Some(scheduled) = resolved.requested.allocated_by.scheduled() {
            resolved.selection.devices = scheduled.confine(&resolved)?;
        }
        if let Some(container) = resolved.requested.container()
            && is_starting
            && !resolved.selection.devices.is_none()
        {
            resolved.check_spelling(container)?;
        }
        Ok(resolved)
    }

    fn ensure_vendor_is_served(&self) -> Result<()> {
        let asked = self.request.vendor;
        let Err(unserved) = makes::ensure_served(asked, &self.config) else { return Ok(()) };
        if self.container().is_none() || self.caller.addition().is_some() {
            return Err(unserved);
        }
        bail!(
            "{} asks for {}'s GPUs, but {unserved}; to get those set {}, or to get none set {}=void",
            self.request.selection.origin,
            asked.names().title,
            makes::first(&self.config).names().variable,
            asked.names().variable
        )
    }

    /// The counts that people get without having asked us for one: the engine's, and the config's.
    /// Says whether it is the config's.
    fn apply_counts(&self, container: &Container, selection: &mut Selection, host: &Host) -> bool {
        let settings = &self.config.allocator;
        // Within a run, the GPUs 0 and 1 that Docker makes of `--gpus 2` would mean nothing.
        let is_pod = matches!(self.allocated_by, AllocatedBy::Kubelet { .. });
        let joins = selection.lease.is_some() && !is_pod;
        if !joins && !self.allocated_by.gives_counts(&self.config) {
            return false;
        }
        // It is negative for `--gpus all`.
        let flag = engine::gpu_count(container, host.vendor.name());
        let engines_count = flag.and_then(|count| usize::try_from(count).ok());
        if let Some(count) = engines_count
            && (settings.engine_counts || joins)
        {
            selection.devices = DeviceList::All;
            selection.count.get_or_insert(count);
        }
        let is_by_cdi = engines_count.is_none() && is_all_by_cdi(selection, &self.request, host);
        let is_all = selection.devices == DeviceList::All || is_by_cdi;
        if !is_all || selection.hold.is_some() || selection.assigns() {
            return false;
        }
        let is_typed = flag.is_some() || is_by_cdi;
        let default_count = settings.default_count.map(Into::into);
        let count = if is_typed { default_count } else { settings.image_count.or(default_count) };
        match count {
            None => return false,
            Some(0) => {
                // Podman 4 ignores the flag, and Podman 5 takes its number for an index.
                let is_dockers = engine::docker::dir_of(container).is_some();
                let flag = if is_dockers { "`--gpus 1` or " } else { "" };
                log::warn!(
                    target: TO_USER,
                    "this container gets no GPU, since only its image asks for one (image-count in \
                     rungpu's config); to get one, give it {flag}{COUNT}=1"
                );
                selection.devices = DeviceList::NONE;
            }
            Some(count) => {
                if is_typed && count < host.gpus.len() {
                    log::warn!(
                        target: TO_USER,
                        "this host gives {count} GPU{} for `all` (default-count in rungpu's \
                         config); ask for a number to get more, as with {COUNT}={}",
                        plural(count),
                        count + 1
                    );
                }
                selection.count = Some(count);
            }
        }
        true
    }
}

/// A container whose `rungpuctl run` has ended asks for what that asked for. What it says itself comes
/// first, since the key may be only its image's.
fn ask_anew(request: &Request, key: &LeaseKey, container: Option<&Container>) -> Result<Selection> {
    let own = &request.selection;
    let runs = key.asked()?.with_context(|| {
        format!(
            "RUNGPU_LEASE names {}, but no `rungpuctl run` holds that (see `rungpuctl status`)",
            key.token
        )
    })?;
    let engines_count = container.and_then(|it| engine::gpu_number(it, request.vendor.name()));
    let leaves_the_choice =
        own.devices == DeviceList::All || !request.nodes.is_empty() || engines_count.is_some();
    Ok(Selection {
        devices: if leaves_the_choice { runs.devices } else { own.devices.clone() },
        origin: own.origin,
        count: own.count.or(engines_count).or(runs.count),
        time: own.time.or(runs.time),
        owner: own.owner.clone().or(runs.owner),
        wait: own.wait,
        ..runs
    })
}

/// MIG devices can change without a trace, so a request that may get some has NVML asked.
pub fn freshness(selection: &Selection, request: &Request) -> Refresh {
    let names_its_gpus =
        selection.devices != DeviceList::All && !selection.assigns() && request.nodes.is_empty();
    if selection.devices.names_mig() {
        Refresh::Always
    } else if names_its_gpus {
        Refresh::Never
    } else {
        Refresh::IfMigIsOn
    }
}

/// What the request itself names, with the GPUs behind its CDI nodes.
pub fn own_selection(request: &Request, host: &Host) -> Selection {
    let mut selection = request.selection.clone();
    if let DeviceList::These(selectors) = &mut selection.devices {
        selectors.extend(behind(&request.nodes, host));
    }
    selection
}

/// Under CDI, `all` arrives as the nodes of every GPU.
pub fn is_all_by_cdi(selection: &Selection, request: &Request, host: &Host) -> bool {
    host.gpus.iter().all(|gpu| request.nodes.contains(&gpu.node().into()))
        && selection.devices == own_selection(request, host).devices
}

/// The GPUs that have their node among these, or those of their MIG devices that have theirs.
pub fn behind(nodes: &[PathBuf], host: &Host) -> Vec<Selector> {
    let is_listed = |mig: &Device| {
        nvidia::mig_nodes(mig).is_ok_and(|own| own.iter().all(|node| nodes.contains(node)))
    };
    let selectors = |gpu: &Gpu| {
        let migs = gpu.slices().filter(is_listed).filter_map(|device| device.mig);
        let migs =
            Vec::from_iter(migs.map(|mig| Selector::MigIndex { gpu: gpu.index, slot: mig.slot }));
        if migs.is_empty() { vec![Selector::Index(gpu.index)] } else { migs }
    };
    let has_node = |path: String| nodes.contains(&path.into());
    // A missing GPU is named too, so that it is refused as its index would be.
    let is_named = |gpu: &&MissingGpu| gpu.minor.is_some_and(|it| has_node(host.vendor.node(it)));
    let missing = host.missing.iter().filter(is_named);
    let present = host.gpus.iter().filter(|gpu| has_node(gpu.node())).flat_map(selectors);
    present.chain(missing.map(|gpu| Selector::Index(gpu.index))).collect()
}
