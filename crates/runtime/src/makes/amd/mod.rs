//! AMD's GPUs. ROCm is in the image, so a container needs only device nodes, and sysfs says which.

mod activity;
mod clients;
mod discovery;
mod list;
pub mod nodes;
mod numbering;
mod sysfs;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rungpu_linux::pci;

use super::{Make, steps_without_driver};
use crate::config::Config;
use crate::container::Rootfs;
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor, Usage, Vendor};
use crate::plan::{Inputs, Plan, Step};
use crate::request::{Container, List, Policy, Reading, Request, Selection};

const SYS: &str = "/sys";
const PCI_VENDOR_ID: &str = "0x1002";

pub(super) struct Amd;

impl Make for Amd {
    fn is_present(&self, config: &Config) -> bool {
        self.has_driver(config) || pci::has_card_of(PCI_VENDOR_ID)
    }

    fn has_driver(&self, _: &Config) -> bool {
        Path::new(SYS).join(sysfs::CARDS).exists()
    }

    fn discover(&self, _: &Config, refresh: Refresh) -> Result<Host> {
        discovery::discover(Path::new(SYS), refresh)
    }

    fn usage(&self, _: &Host, uuids: &[String], _: Duration) -> Result<Vec<Usage>> {
        let now = discovery::discover(Path::new(SYS), Refresh::Always)?;
        let usage = |uuid: &String| now.device(uuid).map(|device| device.usage().clone());
        Ok(uuids.iter().map(|uuid| usage(uuid).unwrap_or_default()).collect())
    }

    fn is_asked_for(&self, container: &Container, _: &Policy) -> bool {
        let names = Vendor::Amd.names();
        let has_list = container.env.list(names.variable).is_some();
        let is_swarm_task =
            names.swarm_variable.is_some_and(|it| container.env.filled(it).is_some());
        (is_swarm_task || has_list) && !container.has_void_list(Vendor::Amd)
    }

    fn read(
        &self,
        container: &Container,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Option<Request>> {
        let list = List::in_variables(Vendor::Amd, container, policy);
        let Some(List { origin, items }) = list.filter(|list| list.counts(container, policy))
        else {
            return Ok(None);
        };
        let devices = list::parse(origin, &items)?;
        let selection = Selection::read(devices, origin, &container.env)?;
        self.request_for(container, selection, reading, policy).map(Some)
    }

    fn request_for(
        &self,
        _: &Container,
        selection: Selection,
        reading: Reading,
        _: &Policy,
    ) -> Result<Request> {
        Ok(Request { reading, ..Request::new(Vendor::Amd, selection) })
    }

    fn nodes(&self, inputs: &Inputs, _: &Config, _is_preview: bool) -> Result<Nodes> {
        nodes::for_container(inputs.devices)
    }

    fn own_nodes(&self, devices: &[Device], lost: &[Minor], _: &Config) -> Result<Vec<DeviceNode>> {
        Ok(nodes::own(devices, lost))
    }

    fn steps(
        &self,
        _: &Inputs,
        plan: &Plan,
        extra: Vec<Step>,
        root: Option<&Rootfs>,
    ) -> Result<Vec<Step>> {
        steps_without_driver(plan, extra, root)
    }
}
