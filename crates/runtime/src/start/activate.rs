//! Giving a live container what it has been assigned. Every way in ends here.

use anyhow::Result;

use super::memory::Cap;
use super::served::Served;
use super::{Assignment, Requested, cdi};
use crate::container::Target;
use crate::plan::Plan;
use crate::share::lease::ledger::Lease;

/// What a container is to be given. A way in that has no use for a part leaves it empty.
#[derive(Default)]
pub struct Delivery<'a> {
    /// The shim's lease, which is yet to be bound to the container.
    pub shims_lease: Option<Lease>,
    /// A lease that was taken for the container just now, and is of no use if it gets nothing.
    pub new_lease: Option<Lease>,
    pub cap: Option<Cap<'a>>,
    pub plan: Plan,
    pub sets_cgroup: bool,
}

pub fn activate(delivery: Delivery, target: &Target) -> Result<()> {
    if let Some(mut lease) = delivery.shims_lease {
        lease.pass_to(target.life()?)?;
    }
    if let Some(cap) = delivery.cap
        && let Err(error) = cap.apply(target)
    {
        return give_up(delivery.new_lease, error);
    }
    // From here on the container may be able to open its GPUs, so it keeps its lease.
    if delivery.sets_cgroup {
        target.set_devices(&delivery.plan)?;
    }
    target.apply(delivery.plan.steps)
}

/// Run by hand, we cannot stop the container. But until its cgroup is changed it can open no GPU,
/// so the lease can still be given back.
fn give_up(new_lease: Option<Lease>, error: anyhow::Error) -> Result<()> {
    if let Some(lease) = new_lease {
        lease.release();
    }
    Err(error)
}

impl Requested {
    /// Goes through the rest of the flow for a container that has been created.
    ///
    /// `target` is opened before the host is looked at, because that refuses a hook which runs
    /// inside the container, where the image could have chosen the config and so the driver that
    /// we load.
    pub fn serve(self, target: &Target) -> Result<()> {
        let follows_shim = self.caller.follows_shim();
        if !follows_shim && target.is_served()? {
            return Ok(());
        }
        let resolved = self.resolve()?;
        if !follows_shim {
            cdi::check_without_shim(&resolved.extras)?;
        }
        let life = target.life()?;
        if let Some(scheduled) = resolved.requested.allocated_by.scheduled() {
            scheduled.ensure_stays_in_job(&life)?;
        }
        resolved.assign(life)?.activate(target)
    }
}

impl Assignment {
    pub fn activate(mut self, target: &Target) -> Result<()> {
        let caller = &self.resolved.requested.caller;
        let share = self.lease.as_ref().and_then(|lease| lease.terms().share);
        let mut delivery = Delivery { sets_cgroup: caller.sets_cgroup, ..Delivery::default() };
        if caller.follows_shim() {
            delivery.shims_lease = self.lease.take();
        } else {
            delivery.new_lease = self.lease.take();
        }
        match self.plan_for(target).and_then(|plan| Ok((plan, self.cap(share)?))) {
            Ok((plan, cap)) => activate(Delivery { plan, cap, ..delivery }, target),
            Err(error) => give_up(delivery.new_lease, error),
        }
    }

    fn plan_for(&self, target: &Target) -> Result<Plan> {
        let resolved = &self.resolved;
        let caller = &resolved.requested.caller;
        // CRIU brings back the nodes and the mounts.
        if caller.grant().is_some_and(|grant| grant.is_restore) {
            return Ok(Plan::default());
        }
        let is_addition = caller.addition().is_some();
        let devices = if is_addition {
            resolved.host.present(&Served::devices_of(&target.life()?)?)
        } else {
            self.devices()?
        };
        if !target.is_served()? {
            resolved.whole_plan(&devices, Some(&target.rootfs))
        } else if is_addition {
            resolved.device_plan(&devices, Vec::new(), target)
        } else {
            Ok(Plan::default())
        }
    }

    fn cap(&self, share: Option<u64>) -> Result<Option<Cap<'_>>> {
        let Requested { request, config, .. } = &self.resolved.requested;
        Ok(Cap::new(
            &self.resolved.host,
            config,
            &self.devices()?,
            request.nvidia.memory_limits,
            share,
        ))
    }
}
