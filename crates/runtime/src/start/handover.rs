//! What the shim hands to its hook, so that the hook reads no config and decides nothing.
//!
//! It is a file in the bundle, which the hook removes. As part of `config.json` it would slow each
//! later call of the runtime. Where there is none, the hook works the same out from the grant: after
//! the shim of an earlier release, or in a bundle that takes no file.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_linux::life::Life;
use rungpu_linux::tree::Node;
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

use super::Assignment;
use super::activate::{Activation, activate};
use super::delivery::Delivery;
use super::read::read_granted;
use crate::config::Loaded;
use crate::container::Target;
use crate::driver::Refresh;
use crate::logging;
use crate::oci::grant::Grant;
use crate::plan::Plan;
use crate::request::{Container, Token};
use crate::share::lease::ledger::{Lease, Record, containers};
use crate::share::scheduler::{Scheduled, SlurmStep};
use crate::state;
use crate::state::json::{self, Format};

#[derive(Deserialize, Serialize)]
pub struct Handover {
    // These two tell it from what another start of the same bundle has left.
    container_id: Option<String>,
    lease: Option<Token>,
    delivery: Delivery,
    /// For a container that gets no GPU, the record by which `attach` finds it.
    without_gpus: Option<Record>,
    /// The step of a Slurm job that the container must stay in.
    slurm_step: Option<SlurmStep>,
    debug_log: Option<PathBuf>,
}

impl Format for Handover {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 16 << 20;
}

impl Handover {
    pub(super) fn of(assignment: &Assignment) -> Result<Self> {
        let start = &assignment.resolved.start;
        Ok(Self {
            lease: assignment.lease.as_ref().map(Lease::token),
            container_id: start.container().and_then(|container| container.id.clone()),
            delivery: assignment.resolved.delivery(&assignment.devices()?)?,
            without_gpus: assignment.without_gpus.clone(),
            slurm_step: start.allocated_by.scheduled().and_then(Scheduled::step).cloned(),
            debug_log: start.config.debug_log().map(PathBuf::from),
        })
    }

    /// The nodes that the runtime is to make, and to leave out.
    pub(super) fn node_plan(&self) -> &Plan {
        &self.delivery.plan
    }

    pub(super) fn leave_in(&self, bundle: &Path) {
        if let Err(error) = json::write(bundle.join(state::HANDOVER), self) {
            log::debug!("{error:#}");
        }
    }

    pub(super) fn remove_from(bundle: &Path) {
        let _ = fs::remove_file(bundle.join(state::HANDOVER));
    }

    pub(super) fn receive(container: &Container, grant: &Grant, target: &Target) -> Result<Self> {
        let is_for_us = |it: &Self| {
            it.container_id == container.id
                && it.lease == grant.lease
                && it.delivery.uuids == grant.devices
        };
        if let Some(handover) =
            Self::read(&container.bundle.join(state::HANDOVER)).filter(is_for_us)
        {
            Self::remove_from(&container.bundle);
            logging::add_debug_log(handover.debug_log.as_deref());
            return Ok(handover);
        }
        let resolved = read_granted(container, grant, &Loaded::read())?.on_host(Refresh::Never)?;
        Self::of(&resolved.with_grant(grant, target.life()?)?)
    }

    /// A bundle can be in a directory such as `/tmp`, so only a file of our own is believed.
    fn read(path: &Path) -> Option<Self> {
        let file = Node::child_of(CWD, path).ok()??;
        let is_ours = file.stat.st_uid == rustix::process::geteuid().as_raw();
        json::parse(&file.read(Self::MAX_SIZE).ok().filter(|_| is_ours)?).ok()
    }

    /// The runtime has set up the container's cgroup from `config.json`.
    pub(super) fn carry_out(mut self, grant: &Grant, target: &Target) -> Result<()> {
        let life = target.life()?;
        if let Some(step) = &self.slurm_step {
            step.ensure_has(&life)?;
        }
        // The shim has taken those out of `config.json`, so the container never had them.
        self.delivery.plan.withdrawn.clear();
        // CRIU brings back the nodes and the mounts.
        let has_all = grant.is_restore || target.is_served()?;
        let plan = if has_all {
            Plan::default()
        } else {
            self.delivery.whole_plan(Some(&target.rootfs))?
        };

        // Only now, so that the history says of an image that we refuse that it failed to start.
        let lease = take_over_lease(grant, &life)?;
        if let Some(mut record) = self.without_gpus {
            record.life = life;
            containers::remember(&record);
        }
        let cap = self.delivery.cap(lease.and_then(|lease| lease.terms().share));
        activate(Activation { cap, plan, ..Activation::default() }, target)
    }
}

/// Binds the shim's lease to the container, so that it outlasts the runtime's call.
pub(super) fn take_over_lease(grant: &Grant, container: &Life) -> Result<Option<Lease>> {
    let Some(token) = grant.lease else { return Ok(None) };
    let mut lease = Lease::of_shim(token, container)?;
    lease.pass_to(container.clone())?;
    Ok(Some(lease))
}
