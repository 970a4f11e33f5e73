//! What a container is to get, with everything decided. Only its image is yet to be looked at.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::memory::Cap;
use crate::container::{Rootfs, Target};
use crate::driver::Host;
use crate::driver::nodes::DeviceNode;
use crate::makes;
use crate::plan::{Action, Inputs, Plan, Step};
use crate::request::NvidiaOptions;

#[derive(Deserialize, Serialize)]
pub struct Delivery {
    /// The driver, and the container's own GPUs.
    pub(super) host: Host,
    pub(super) uuids: Vec<String>,
    /// The nodes that it gets and loses, and as yet no steps.
    pub(super) plan: Plan,
    /// `false` if it gets only nodes.
    pub(super) has_driver: bool,
    /// For what its CDI devices give beyond GPUs and the driver.
    pub(super) extra_steps: Vec<Step>,
    pub(super) options: NvidiaOptions,
    // These three are from the config.
    pub(super) exclude: Vec<String>,
    pub(super) cuda_compat: bool,
    pub(super) nvml_timeout: Duration,
}

impl Delivery {
    /// The plan for a container that has not been served. Without a root, its image is an empty one.
    pub fn whole_plan(&self, root: Option<&Rootfs>) -> Result<Plan> {
        let make = makes::of(self.host.vendor);
        let extra = self.extra_steps.clone();
        let steps = if self.has_driver {
            self.with_inputs(|inputs| make.steps(inputs, &self.plan, extra, root))?
        } else {
            makes::steps_without_driver(&self.plan, extra, root)?
        };
        Ok(Plan { steps, ..self.plan.clone() })
    }

    /// The plan for one that has been served: its nodes, and what shows it its GPUs.
    pub fn device_plan(&self, mut withdrawn: Vec<DeviceNode>, target: &Target) -> Result<Plan> {
        let nodes = self.plan.nodes.clone();
        // Two MIG devices of one GPU have its node in common.
        withdrawn.retain(|node| nodes.nodes.iter().all(|kept| kept.number != node.number));
        let make = makes::of(self.host.vendor);
        let further =
            self.with_inputs(|inputs| make.device_steps(inputs, &nodes, &target.rootfs))?;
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

    /// `share` is that of the container's lease.
    pub fn cap(&self, share: Option<u64>) -> Option<Cap<'_>> {
        let devices = self.host.present(&self.uuids);
        Cap::new(&self.host, &devices, self.options.memory_limits, share, self.nvml_timeout)
    }

    fn with_inputs<T>(&self, plan: impl FnOnce(&Inputs) -> Result<T>) -> Result<T> {
        let exclude = self.exclude.iter().map(|pattern| glob::Pattern::new(pattern));
        plan(&Inputs {
            options: &self.options,
            host: &self.host,
            devices: &self.host.present(&self.uuids),
            exclude: &exclude.collect::<Result<Vec<_>, _>>()?,
            cuda_compat: self.cuda_compat,
        })
    }
}
