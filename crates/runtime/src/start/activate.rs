//! Giving a live container what has been decided for it. Every way in ends here.

use anyhow::Result;

use super::delivery::Delivery;
use super::memory::Cap;
use super::served::Served;
use super::{Assignment, Start, Subject, cdi};
use crate::container::Target;
use crate::plan::Plan;
use crate::share::lease::ledger::{Lease, containers};
use crate::share::scheduler::Scheduled;

/// What is done to the container. A way in that has no use for a part leaves it empty.
#[derive(Default)]
pub struct Activation<'a> {
    /// A lease that was taken for the container just now, and is of no use if it gets nothing.
    pub new_lease: Option<Lease>,
    pub cap: Option<Cap<'a>>,
    pub plan: Plan,
    pub sets_cgroup: bool,
}

pub fn activate(activation: Activation, target: &Target) -> Result<()> {
    if let Some(cap) = activation.cap
        && let Err(error) = cap.apply(target)
    {
        return give_up(activation.new_lease, error);
    }
    // From here on the container may be able to open its GPUs, so it keeps its lease.
    if activation.sets_cgroup {
        target.set_devices(&activation.plan)?;
    }
    target.apply(activation.plan.steps)
}

/// Run by hand, we cannot stop the container. But until its cgroup is changed it can open no GPU, so
/// the lease can still be given back.
fn give_up(new_lease: Option<Lease>, error: anyhow::Error) -> Result<()> {
    if let Some(lease) = new_lease {
        lease.release();
    }
    Err(error)
}

impl Start {
    /// Goes through the rest of the flow for a container that has been created without the shim.
    ///
    /// `target` is opened before the host is looked at, because that refuses a hook which runs inside
    /// the container, where the image could have chosen the config and so the driver that we load.
    pub fn serve(self, target: &Target, sets_cgroup: bool) -> Result<()> {
        if target.is_served()? || self.has_only_unknown_nodes()? {
            return Ok(());
        }
        let resolved = self.resolve()?;
        cdi::check_without_shim(&resolved.extras)?;
        let life = target.life()?;
        if let Some(step) = resolved.start.allocated_by.scheduled().and_then(Scheduled::step) {
            step.ensure_has(&life)?;
        }
        resolved.assign(life)?.activate(target, sets_cgroup)
    }
}

impl Assignment {
    pub fn activate(mut self, target: &Target, sets_cgroup: bool) -> Result<()> {
        if let Some(record) = &self.without_gpus {
            containers::remember(record);
        }
        let new_lease = self.lease.take();
        let share = new_lease.as_ref().and_then(|lease| lease.terms().share);
        match self.plan_for(target) {
            Ok((delivery, plan)) => activate(
                Activation { new_lease, cap: delivery.cap(share), plan, sets_cgroup },
                target,
            ),
            Err(error) => give_up(new_lease, error),
        }
    }

    fn plan_for(&self, target: &Target) -> Result<(Delivery, Plan)> {
        let devices = match self.resolved.start.subject {
            // It keeps those that it has.
            Subject::Running(..) => {
                self.resolved.host.present(&Served::devices_of(&target.life()?)?)
            }
            _ => self.devices()?,
        };
        let mut delivery = self.resolved.delivery(&devices)?;
        let plan = if target.is_served()? {
            delivery.device_plan(Vec::new(), target)?
        } else {
            delivery.whole_plan(Some(&target.rootfs))?
        };
        // The memory is capped only on the new ones.
        delivery.uuids = self.uuids.clone();
        Ok((delivery, plan))
    }
}
