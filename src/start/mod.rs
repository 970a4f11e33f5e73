//! The flow of a start, which every way in shares:
//!
//! ```text
//! Container --read--> Requested --resolve--> Resolved --assign--> Assignment --plan--> Plan
//!                     what it asks for       plus the host        plus GPUs and lease
//! ```
//!
//! A way in differs only in the [`Caller`] that it passes, and in what it does with the plan: the
//! shim writes it into `config.json`, a hook applies it with [`serve`], and `explain` prints it.

mod assign;
mod caller;
pub mod failures;
mod resolve;

pub use caller::{Caller, reading_for};

use anyhow::Result;

use crate::config::{Config, Loaded};
use crate::container::{self, Rootfs, Target};
use crate::driver::{Host, module};
use crate::gpu::Device;
use crate::lease::{Lease, Life};
use crate::plan::{self, Image, Inputs, Plan};
use crate::request::{Container, Hold, Request};
use crate::select;

pub struct Requested {
    pub container: Container,
    pub request: Request,
    pub config: Config,
    pub caller: Caller,
}

pub struct Resolved {
    pub requested: Requested,
    pub host: Host,
}

pub struct Assignment {
    pub resolved: Resolved,
    /// The UUIDs of its GPUs and MIG devices.
    pub uuids: Vec<String>,
    pub lease: Option<Lease>,
}

/// `None` if the container wants nothing of us. Only otherwise does the config have to be sound.
pub fn read(container: &Container, caller: Caller, loaded: &Loaded) -> Result<Option<Requested>> {
    let Some(request) = resolve::request(container, &caller, &loaded.lenient().policy)? else {
        return Ok(None);
    };
    let config = loaded.strict()?.clone();
    Ok(Some(Requested { container: container.clone(), request, config, caller }))
}

/// Goes through the rest of the flow for a live container.
///
/// `target` is opened before the host is looked at, because that refuses a hook which runs inside
/// the container, where the image could have chosen the config and so the driver that we load.
pub fn serve(requested: Requested, target: &Target) -> Result<()> {
    let (life, sets_cgroup) = (target.life()?, requested.caller.sets_cgroup);
    requested.caller.adopt_lease(&life)?;
    if target.is_served()? {
        return Ok(());
    }
    let mut assignment = requested.resolve()?.assign(life)?;
    // Run by hand, we cannot stop the container. Until its cgroup is changed it can open no GPU,
    // so the lease can still be given back.
    let plan = assignment.plan_for(&target.rootfs);
    let plan =
        plan.inspect_err(|_| assignment.lease.take().into_iter().for_each(Lease::release))?;
    if sets_cgroup {
        target.allow(&plan.nodes)?;
    }
    target.apply(plan.steps)
}

impl Requested {
    /// For a command that has a request, but no container.
    pub fn of(request: Request, config: &Config, caller: Caller) -> Self {
        Self { container: Container::default(), request, config: config.clone(), caller }
    }

    pub fn resolve(mut self) -> Result<Resolved> {
        Ok(Resolved { host: resolve::host(&mut self)?, requested: self })
    }
}

impl Resolved {
    /// Chooses the GPUs, waits for them if need be, and leases them for as long as `life` lasts.
    pub fn assign(mut self, life: Life) -> Result<Assignment> {
        let (uuids, lease) = assign::assign(&mut self, life)?;
        Ok(Assignment { resolved: self, uuids, lease })
    }

    /// What a container with these devices gets. Without an image that is only the nodes.
    pub fn plan(&self, devices: &[Device], image: Option<Image>) -> Result<Plan> {
        let Requested { request, config, caller, .. } = &self.requested;
        let nodes = (caller.find_nodes)(&plan::needs(request, &self.host, devices), config)?;
        let Some(image) = image else { return Ok(Plan { nodes, ..Plan::default() }) };
        let (host, module_files) = (&self.host, &module::status_files());
        Ok(Plan::new(&Inputs { request, host, config, devices, module_files }, nodes, image))
    }

    /// The devices that the request names, whether or not they are free.
    pub fn named(&self) -> Result<Vec<Device<'_>>> {
        let request = &self.requested.request;
        select::named(&request.devices, request.origin, &self.host)
    }
}

impl Assignment {
    pub fn devices(&self) -> Result<Vec<Device<'_>>> {
        select::by_uuids(&self.uuids, &self.resolved.host)
    }

    pub fn plan(&self, image: Option<Image>) -> Result<Plan> {
        self.resolved.plan(&self.devices()?, image)
    }

    /// How the GPUs are held. A container that joins a lease holds them as that lease does.
    pub fn hold(&self) -> Result<Hold> {
        let Requested { request, config, .. } = &self.resolved.requested;
        let run = request.claim.lease.map(Lease::of_run).transpose()?;
        run.map_or_else(|| config.allocator.hold_for(request), |run| Ok(run.hold()))
    }

    fn plan_for(&self, rootfs: &Rootfs) -> Result<Plan> {
        let cache_file = container::cache_file(rootfs)?;
        let capabilities = self.resolved.requested.request.capabilities;
        self.plan(Some(container::read_image(rootfs, &cache_file, capabilities)?))
    }
}
