//! From devices to all that a container gets with them, as far as its image has no say.

use std::path::Path;

use anyhow::Result;

use super::delivery::Delivery;
use super::{Resolved, Start, cdi};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::gpu::Device;
use crate::makes::{self, given};
use crate::plan::{Inputs, Plan};

impl Resolved {
    /// The nodes that a container with these devices gets and loses, and as yet no steps.
    fn node_plan(&self, devices: &[Device]) -> Result<Plan> {
        let mut plan = Plan { nodes: self.nodes(devices)?, ..Plan::default() };
        if self.start.request.has_nodes() {
            self.settle_nodes(&mut plan, devices)?;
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
        let request = &self.start.request;
        if request.wants_no_driver() {
            let given = request.all_nodes();
            let mut lacking = devices.to_vec();
            lacking.retain(|device| !given.contains(&device.gpu.node().into()));
            return Ok(Nodes { nodes: self.own_nodes(&lacking)?, ..Nodes::default() });
        }
        let mut nodes = makes::of(self.host.vendor).nodes(
            &self.inputs(devices),
            &self.start.config,
            self.start.caller.is_preview(),
        )?;
        nodes.nodes.retain(|node| !self.is_withheld(&node.path));
        Ok(nodes)
    }

    fn own_nodes(&self, devices: &[Device]) -> Result<Vec<DeviceNode>> {
        makes::of(self.host.vendor).own_nodes(devices, &[], &self.start.config)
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
    fn settle_nodes(&self, plan: &mut Plan, devices: &[Device]) -> Result<()> {
        let request = &self.start.request;
        let of_gpus = self.nodes_of_all_gpus()?;
        let mut further = cdi::nodes(&self.extras, &of_gpus);
        further.retain(|node| plan.nodes.nodes.iter().all(|planned| planned.path != node.path));

        let keeps_all = !self.selection.assigns()
            && given::includes_all(devices, &request.all_nodes(), &self.host);
        if !keeps_all && let Some(container) = self.start.container() {
            let mut chosen = plan.nodes.nodes.clone();
            if request.given.is_some() {
                chosen.extend(self.own_nodes(devices)?);
            }
            let is_unchosen = |node: &&DeviceNode| chosen.iter().all(|it| it.path != node.path);
            for node in of_gpus.iter().filter(is_unchosen) {
                let paths = container.nodes.iter().filter(|it| container.on_host(it) == node.path);
                plan.withdrawn
                    .extend(paths.map(|path| DeviceNode { path: path.clone(), ..node.clone() }));
            }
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
            has_driver: !request.wants_no_driver(),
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
