//! From devices to a plan: their nodes, and the steps that their vendor adds.

use std::path::Path;

use anyhow::Result;

use super::{Resolved, cdi, resolve};
use crate::container::{Rootfs, Target};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::gpu::Device;
use crate::plan::{Action, Inputs, Plan, Step};
use crate::{makes, select};

impl Resolved {
    /// The nodes that a container with these devices gets and loses, and as yet no steps.
    pub fn node_plan(&self, devices: &[Device]) -> Result<Plan> {
        let mut plan = Plan { nodes: self.nodes(devices)?, ..Plan::default() };
        if !self.requested.request.nodes.is_empty() {
            self.settle_cdi_nodes(&mut plan, devices)?;
        }
        // A CDI spec may list such nodes too, or the engine have given them.
        plan.nodes.nodes.retain(|node| !self.is_withheld(&node.path));
        let given = self.requested.container().into_iter().flat_map(|container| &container.nodes);
        let withheld = given.filter(|path| self.is_withheld(path));
        plan.withdrawn.extend(withheld.filter_map(|path| DeviceNode::at(path, path.clone())));
        Ok(plan)
    }

    /// Whether it is a node to compute with, and the container may only watch.
    fn is_withheld(&self, path: &Path) -> bool {
        let mut compute_nodes = self.host.vendor.names().compute_nodes.iter();
        self.requested.request.only_watches && compute_nodes.any(|node| path == Path::new(node))
    }

    /// The plan for a container that has not been served. Without a root, its image is an empty one.
    pub fn whole_plan(&self, devices: &[Device], root: Option<&Rootfs>) -> Result<Plan> {
        let vendor = self.host.vendor;
        let mut plan = self.node_plan(devices)?;
        let extra = cdi::steps(&self.extras, vendor)?;
        plan.steps = makes::of(vendor).steps(&self.inputs(devices), &plan, extra, root)?;
        Ok(plan)
    }

    /// The plan for one that has: its nodes, and what shows it its GPUs.
    pub fn device_plan(
        &self,
        devices: &[Device],
        mut withdrawn: Vec<DeviceNode>,
        target: &Target,
    ) -> Result<Plan> {
        let nodes = self.nodes(devices)?;
        // Two MIG devices of one GPU have its node in common.
        withdrawn.retain(|node| nodes.nodes.iter().all(|kept| kept.number != node.number));
        let further = makes::of(self.host.vendor).device_steps(
            &self.inputs(devices),
            &nodes,
            &target.rootfs,
        )?;
        let mut plan = Plan { nodes, withdrawn, ..Plan::default() };
        plan.steps = plan.node_steps();
        let mounted_before = target.our_mounts();
        for step in further {
            if step.action == Action::Tmpfs && mounted_before.contains(&step.path) {
                plan.steps.push(Step::new(&step.path, Action::Unmount).optional());
            }
            plan.steps.push(step);
        }
        Ok(plan)
    }

    fn nodes(&self, devices: &[Device]) -> Result<Nodes> {
        let mut nodes = makes::of(self.host.vendor)
            .nodes(&self.inputs(devices), self.requested.caller.is_preview())?;
        nodes.nodes.retain(|node| !self.is_withheld(&node.path));
        Ok(nodes)
    }

    /// The nodes that belong to one GPU or MIG device, for all that the host has or has lost.
    fn nodes_of_all_gpus(&self) -> Result<Vec<DeviceNode>> {
        let host = &self.host;
        if host.shares_nodes {
            return Ok(Vec::new());
        }
        let lost = Vec::from_iter(host.missing.iter().filter_map(|gpu| gpu.minor));
        makes::of(host.vendor).own_nodes(
            &Vec::from_iter(host.devices()),
            &lost,
            &self.requested.config,
        )
    }

    /// Adds the further nodes that the CDI spec lists. If the engine has given the container GPUs
    /// to choose from, it loses those that were not chosen.
    fn settle_cdi_nodes(&self, plan: &mut Plan, devices: &[Device]) -> Result<()> {
        let of_gpus = self.nodes_of_all_gpus()?;
        let is_planned = |node: &DeviceNode| plan.nodes.nodes.iter().any(|it| it.path == node.path);
        let mut further = cdi::nodes(&self.extras, &of_gpus);
        further.retain(|node| !is_planned(node));

        let given = resolve::own_selection(&self.requested.request, &self.host);
        let named = select::named(&given.devices, given.origin, &self.host);
        let keeps_all = !self.selection.assigns() && named.is_ok_and(|named| named == devices);
        if !keeps_all && let Some(container) = self.requested.container() {
            let is_unchosen =
                |node: &DeviceNode| container.nodes.contains(&node.path) && !is_planned(node);
            plan.withdrawn = of_gpus.into_iter().filter(is_unchosen).collect();
        }
        plan.nodes.nodes.extend(further);
        Ok(())
    }

    pub fn inputs<'a>(&'a self, devices: &'a [Device]) -> Inputs<'a> {
        let request = &self.requested.request;
        Inputs { request, host: &self.host, config: &self.requested.config, devices }
    }
}
