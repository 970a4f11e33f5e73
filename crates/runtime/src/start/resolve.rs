//! From a request to what it comes to on this host.

use anyhow::{Context, Result, bail, ensure};

use super::stays_ended::Comeback;
use super::{Resolved, Start, cdi};
use crate::driver::{Host, Refresh};
use crate::gpu::Vendor;
use crate::logging::TO_USER;
use crate::makes::{self, given};
use crate::oci::engine;
use crate::request::{COUNT, Container, DeviceList, LeaseKey, Request, Selection};
use crate::share::allocated_by::AllocatedBy;
use crate::share::lease::ledger::Lease;
use crate::text::plural;

impl Start {
    /// Loads as much of the host as the request needs.
    pub fn resolve(mut self) -> Result<Resolved> {
        self.ensure_vendor_is_served()?;
        let mut run = None;
        let mut anew = None;
        if let Some(key) = &self.request.selection.lease {
            run = Lease::of_run(key)?;
            if run.is_none() {
                anew = Some(self.ask_anew(key)?);
            }
        }
        self.request.nvidia.imex_channels = self.imex_channels(run.as_ref())?;
        let refresh = freshness(anew.as_ref().unwrap_or(&self.request.selection), &self.request);
        let mut resolved = self.on_host(refresh)?;
        resolved.run = run;
        if let Some(selection) = anew {
            resolved.selection = selection;
        }
        resolved.narrow()?;
        if !resolved.start.caller.is_preview() {
            resolved.remember_narrowing();
        }
        Ok(resolved)
    }

    /// Those that it asks for, or under Slurm its job's.
    fn imex_channels(&self, run: Option<&Lease>) -> Result<Vec<u32>> {
        let asked = &self.request.nvidia.imex_channels;
        let may_have_some = self.starting_container().is_some()
            && self.request.vendor == Vendor::Nvidia
            && !self.request.only_watches
            && self.config.policy.accept_imex_channels;
        match self.allocated_by.scheduled() {
            Some(scheduled) if may_have_some => scheduled.imex_channels(asked, run),
            _ => Ok(asked.clone()),
        }
    }

    /// What the request itself says, with nothing decided yet.
    pub(super) fn on_host(self, refresh: Refresh) -> Result<Resolved> {
        let host = makes::discover(self.request.vendor, &self.config, refresh)?;
        let selection = given::own_selection(&self.request, &host);
        let mut extras = self.cdi.clone();
        if let Some(container) = self.container() {
            cdi::keep_extras(&mut extras, container, &host)?;
        }
        Ok(Resolved { start: self, host, selection, has_default_count: false, extras, run: None })
    }

    /// A container whose `rungpuctl run` has ended asks for what that asked for. What it says itself comes
    /// first, since the key may be only its image's.
    fn ask_anew(&self, key: &LeaseKey) -> Result<Selection> {
        ensure!(
            self.allocated_by.scheduled().is_none(),
            "the `rungpuctl run` of RUNGPU_LEASE has ended, and its GPUs may be another job's by \
             now; create the container anew under one that is running"
        );
        let request = &self.request;
        let own = &request.selection;
        let runs = Selection::in_key(key)?.with_context(|| {
            format!(
                "RUNGPU_LEASE names {}, but no `rungpuctl run` holds that (see `rungpuctl status`)",
                key.token
            )
        })?;
        let engines_count =
            self.container().and_then(|it| engine::gpu_number(it, request.vendor.name()));
        let leaves_the_choice =
            own.devices == DeviceList::All || request.has_nodes() || engines_count.is_some();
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

    fn ensure_vendor_is_served(&self) -> Result<()> {
        let asked = self.request.vendor;
        let Err(unserved) = makes::ensure_served(asked, &self.config) else { return Ok(()) };
        if self.starting_container().is_none() {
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
        let given = given::of(&self.request, host);
        let keeps_its_nodes = given.is_some_and(|given| given.are_kept);
        if keeps_its_nodes || !joins && !self.allocated_by.gives_counts(&self.config) {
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
        let is_by_cdi =
            engines_count.is_none() && given::is_all_by_cdi(selection, &self.request, host);
        let is_all = selection.devices == DeviceList::All || is_by_cdi;
        if !is_all || selection.hold.is_some() || selection.assigns() {
            return false;
        }
        let is_typed = flag.is_some() || is_by_cdi || given.is_some();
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

impl Resolved {
    /// Applies what else has a say in the selection: an earlier ending, the config's counts, a
    /// checkpoint and the scheduler.
    fn narrow(&mut self) -> Result<()> {
        if let Some(container) = self.start.starting_container()
            && !self.selection.devices.is_none()
        {
            let comeback =
                if self.start.caller.is_preview() { None } else { Comeback::of(container) };
            if let Some(comeback) = &comeback {
                comeback.settle()?;
            }
            if comeback.is_none_or(|comeback| comeback.gets_gpus()) {
                self.has_default_count =
                    self.start.apply_counts(container, &mut self.selection, &self.host);
            } else {
                self.selection.devices = DeviceList::NONE;
                self.run = None;
            }
        }
        ensure!(
            self.selection.matching.is_none() || self.selection.number().is_some(),
            "RUNGPU_MATCH says which GPUs a count may take, but {COUNT} is not set"
        );
        if let Some(checkpoint) = &self.start.checkpoint {
            self.selection = checkpoint.selection(&self.selection, self.hold()?, &self.host)?;
        }
        if let Some(scheduled) = self.start.allocated_by.scheduled() {
            self.selection.devices = scheduled.confine(self.asking())?;
        }
        if let Some(container) = self.start.starting_container()
            && !self.selection.devices.is_none()
        {
            self.check_spelling(container)?;
        }
        Ok(())
    }
}

/// MIG devices can change without a trace, so a request that may get some has NVML asked.
pub fn freshness(selection: &Selection, request: &Request) -> Refresh {
    let names_its_gpus =
        selection.devices != DeviceList::All && !selection.assigns() && !request.has_nodes();
    if selection.devices.names_mig() {
        Refresh::Always
    } else if names_its_gpus {
        Refresh::Never
    } else {
        Refresh::IfMigIsOn
    }
}
