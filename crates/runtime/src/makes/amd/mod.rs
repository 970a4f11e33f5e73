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

use super::{Make, Variable};
use crate::config::Config;
use crate::container::{LINK_DIR_IN_DEV, Rootfs};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor, Usage, Vendor};
use crate::plan::{Action, Inputs, Plan, SERVED, Step};
use crate::request::{Container, List, Policy, Reading, Request, Selection};

const SYS: &str = "/sys";
const PCI_VENDOR_ID: &str = "0x1002";
/// ROCm applies each of these to what `ROCR_VISIBLE_DEVICES` leaves, so an old value would hide GPUs.
const FURTHER_FILTERS: [&str; 3] =
    ["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES"];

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
        container.env.list(Vendor::Amd.names().variable).is_some()
            && !container.has_void_list(Vendor::Amd)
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

    /// The mark that it has been served goes into its `/dev`, so the image is not touched.
    fn steps(
        &self,
        _: &Inputs,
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

    fn variables(&self, devices: &[Device]) -> Vec<Variable> {
        let names = Vec::from_iter(devices.iter().filter_map(|device| device.gpu.alias.as_deref()));
        let mut variables = vec![("ROCR_VISIBLE_DEVICES", Some(names.join(",")))];
        variables.extend(FURTHER_FILTERS.map(|name| (name, None)));
        variables
    }
}
