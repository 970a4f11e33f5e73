//! From devices to all that a container gets with them, as far as its image has no say.

use std::path::Path;

use anyhow::Result;

use super::delivery::Delivery;
use super::{Resolved, Start, cdi};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::gpu::Device;
use crate::makes::{self, given};
use crate::plan::{Inputs, Plan};
use crate::select;

impl Resolved {
    /// The nodes that a container with these devices gets and loses, and as yet no steps.
    fn node_plan(&self, devices: &[Device]) -> Result<Plan> {
        let mut plan = Plan { nodes: self.nodes(devices)?, ..Plan::default() };
        if !self.start.request.nodes.is_empty() {
            self.settle_cdi_nodes(&mut plan, devices)?;
        }
        // A CDI spec may list such nodes too, or the engine have given them.
        plan.nodes.nodes.retain(|node| !self.is_withheld(&node.path));
        let given = self.start.container().into_iter().flat_map(|container| &container.nodes);
        let withheld = given.filter(|path| self.is_withheld(path));
        plan.withdrawn.extend(withheld.filter_map(|path| DeviceNode::at(path, path.clone())));
        Ok(plan)
    }

    /// Whether it is a node to compute with, and the container may only watch.
    fn is_withheld(&self, path: &Path) -> bool {
        let mut compute_nodes = self.host.vendor.names().compute_nodes.iter();
        self.start.request.only_watches && compute_nodes.any(|node| path == Path::new(node))
    }

    fn nodes(&self, devices: &[Device]) -> Result<Nodes> {
        let mut nodes = makes::of(self.host.vendor).nodes(
            &self.inputs(devices),
            &self.start.config,
            self.start.caller.is_preview(),
        )?;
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
        makes::of(host.vendor).own_nodes(&Vec::from_iter(host.devices()), &lost, &self.start.config)
    }

    /// Adds the further nodes that the CDI spec lists. If the engine has given the container GPUs
    /// to choose from, it loses those that were not chosen.
    fn settle_cdi_nodes(&self, plan: &mut Plan, devices: &[Device]) -> Result<()> {
        let of_gpus = self.nodes_of_all_gpus()?;
        let is_planned = |node: &DeviceNode| plan.nodes.nodes.iter().any(|it| it.path == node.path);
        let mut further = cdi::nodes(&self.extras, &of_gpus);
        further.retain(|node| !is_planned(node));

        let given = given::own_selection(&self.start.request, &self.host);
        let named = select::named(&given.devices, given.origin, &self.host);
        let keeps_all = !self.selection.assigns() && named.is_ok_and(|named| named == devices);
        if !keeps_all && let Some(container) = self.start.container() {
            let is_unchosen =
                |node: &DeviceNode| container.nodes.contains(&node.path) && !is_planned(node);
            plan.withdrawn = of_gpus.into_iter().filter(is_unchosen).collect();
        }
        plan.nodes.nodes.extend(further);
        Ok(())
    }

    /// What a container is to get with these devices.
    pub fn delivery(&self, devices: &[Device]) -> Result<Delivery> {
        let Start { request, config, .. } = &self.start;
        Ok(Delivery {
            host: self.host.with_only(devices),
            uuids: devices.iter().map(|device| device.uuid().into()).collect(),
            plan: self.node_plan(devices)?,
            extra_steps: cdi::steps(&self.extras, self.host.vendor)?,
            options: request.nvidia.clone(),
            exclude: config.files.exclude.iter().map(ToString::to_string).collect(),
            cuda_compat: config.cuda_compat,
            nvml_timeout: config.nvml_timeout,
        })
    }

    pub fn inputs<'a>(&'a self, devices: &'a [Device]) -> Inputs<'a> {
        Inputs::new(&self.start.request, &self.host, &self.start.config, devices)
    }
}
