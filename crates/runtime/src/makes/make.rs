//! What a start needs of each make.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::config::Config;
use crate::container::{LINK_DIR_IN_DEV, Rootfs};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor, Usage};
use crate::plan::{Action, Inputs, Plan, SERVED, Step};
use crate::request::{Container, Policy, Reading, Request, Selection};

/// What differs between makes. The `Host` that a function gets is always that vendor's part.
pub trait Make {
    /// Whether the host has the driver, or a card that lacks it. It loads nothing.
    fn is_present(&self, config: &Config) -> bool;

    /// Whether the driver is loaded.
    fn has_driver(&self, config: &Config) -> bool;

    /// Whether all GPUs are behind the same nodes, so that no filter can tell them apart.
    fn shares_nodes(&self, _: &Config) -> bool {
        false
    }

    /// The GPUs, and with [`Refresh::Always`] what they are doing.
    fn discover(&self, config: &Config, refresh: Refresh) -> Result<Host>;

    /// What the devices with these UUIDs are doing now, in the same order.
    fn usage(&self, host: &Host, uuids: &[String], limit: Duration) -> Result<Vec<Usage>>;

    /// `false` if we can tell without starting a GPU that nobody computes.
    fn may_be_in_use(&self) -> bool {
        true
    }

    /// Whether the container names this vendor's GPUs, whatever the policy says to that.
    fn is_asked_for(&self, container: &Container, policy: &Policy) -> bool;

    /// Whether such a container is refused on a host that serves only other makes.
    fn is_insisted_on(&self, _: &Container, _: &Policy) -> bool {
        false
    }

    /// What the container asks of this vendor. A count is enough, if it has no list.
    fn read(
        &self,
        container: &Container,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Option<Request>>;

    /// These GPUs, with whatever else the container's variables ask for.
    fn request_for(
        &self,
        container: &Container,
        selection: Selection,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Request>;

    /// All nodes that a container needs for these devices. A preview makes and loads nothing.
    fn nodes(&self, inputs: &Inputs, config: &Config, is_preview: bool) -> Result<Nodes>;

    /// The nodes that these devices, and these GPUs that may be lost, share with no other GPU.
    fn own_nodes(
        &self,
        devices: &[Device],
        lost: &[Minor],
        config: &Config,
    ) -> Result<Vec<DeviceNode>>;

    /// All steps for a container that has not been served, with those for the plan's nodes and the
    /// `extra` ones of a CDI spec. Without a root, the image is taken to be an empty one.
    fn steps(
        &self,
        inputs: &Inputs,
        plan: &Plan,
        extra: Vec<Step>,
        root: Option<&Rootfs>,
    ) -> Result<Vec<Step>>;

    // The rest is for a driver that has a cache, or files for containers.

    /// What the driver last said in this boot, however stale.
    fn last_known(&self) -> Option<Host> {
        None
    }

    /// What it has said to root, if that still holds.
    fn known_to_root(&self, _: &Config, _: Refresh) -> Option<Host> {
        None
    }

    /// Whether a container gets this file of the host from us, with some release of the driver.
    fn brings(&self, _on_host: &Path) -> bool {
        false
    }

    /// The steps beside the nodes that must be taken again when a container's GPUs change.
    fn device_steps(&self, _: &Inputs, _: &Nodes, _: &Rootfs) -> Result<Vec<Step>> {
        Ok(Vec::new())
    }
}

/// All steps for a container that gets only nodes. The mark that it has been served goes into its
/// `/dev`, so the image is not touched.
pub fn steps_without_driver(
    plan: &Plan,
    extra: Vec<Step>,
    root: Option<&Rootfs>,
) -> Result<Vec<Step>> {
    let mut steps = plan.node_steps();
    steps.extend(extra);
    let dir = Path::new(LINK_DIR_IN_DEV);
    if root.map_or(Ok(true), |root| root.has_room_at(dir))? {
        steps.push(Step::new(dir, Action::Tmpfs));
        steps.push(Step::new(dir.join(SERVED), Action::Write(Vec::new())));
    }
    Ok(steps)
}
