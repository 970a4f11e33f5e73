//! The device numbers by which the host's GPUs are reached, and the gates that a filter has for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use rungpu_linux::device_filter::{DeviceNumber, Gate};
use rungpu_linux::{pci, user};
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::fence::Opening;
use rungpu_runtime::gpu::{Device, Gpu, Vendor};
use rungpu_runtime::{makes, select};

pub struct Gpus {
    /// With the GPUs of every make.
    pub host: Host,
    /// Each number, with the UUIDs of the devices that need it.
    numbers: BTreeMap<DeviceNumber, Vec<String>>,
    /// Whether the driver of a make that the host serves is not loaded.
    lacks_a_driver: bool,
}

impl Gpus {
    pub fn find(loaded: &Loaded) -> Result<Self> {
        let config = &loaded.lenient().without_loading();
        // A broken config does not say which makes it serves.
        let mut vendors =
            if loaded.error().is_some() { Vendor::ALL.into() } else { makes::served(config) };
        let served = vendors.len();
        vendors.retain(|vendor| makes::of(*vendor).has_driver(config));
        let lacks_a_driver = vendors.len() < served;

        let mut parts = Vec::new();
        let mut numbers = BTreeMap::<DeviceNumber, Vec<String>>::new();
        for vendor in vendors {
            let make = makes::of(vendor);
            // A driver that is being upgraded does not answer, and its GPUs must stay closed.
            let part = makes::discover(vendor, config, Refresh::Never)
                .or_else(|error| make.last_known().ok_or(error))
                .context("cannot tell which GPUs there are")?;
            if part.shares_nodes {
                continue;
            }
            // A lost GPU may be back at any moment, so it stays open to its holders and closed to others.
            for lost in &part.missing {
                for node in make.own_nodes(&[], lost.minor.as_slice(), config)? {
                    numbers.entry(node.number).or_default().extend(lost.uuid.clone());
                }
            }
            for device in part.devices() {
                for node in make.own_nodes(&[device], &[], config)? {
                    numbers.entry(node.number).or_default().push(device.uuid().into());
                }
            }
            parts.push(part);
        }
        Ok(Self { host: makes::joined(parts, config), numbers, lacks_a_driver })
    }

    /// Those that leave a job only these devices.
    pub fn gates_for_job(&self, own: &[String]) -> Vec<Gate> {
        let mut gates = Vec::new();
        for (&number, uuids) in &self.numbers {
            if !uuids.iter().any(|uuid| own.contains(uuid)) {
                gates.push(Gate { number, users: Vec::new() });
            }
        }
        gates
    }

    /// Those that leave each user the devices of their leases, and everybody the `unfenced` ones.
    pub fn gates_for_logins(
        &self,
        leases: &[Opening],
        unfenced: &[String],
        fenced_before: &[DeviceNumber],
    ) -> Vec<Gate> {
        let mut numbers = self.numbers.clone();
        // Otherwise a driver that is being upgraded would come back with its GPUs open.
        if self.lacks_a_driver {
            for &number in fenced_before {
                numbers.entry(number).or_default();
            }
        }
        let further_ids = user::SubordinateIds::read();
        let mut gates = Vec::new();
        for (number, uuids) in numbers {
            let needs_it = |devices: &[String]| devices.iter().any(|uuid| uuids.contains(uuid));
            if needs_it(unfenced) {
                continue;
            }
            let on_it = leases.iter().filter(|opening| needs_it(&opening.devices));
            let mut users = Vec::from(user::SYSTEM_IDS);
            for uid in BTreeSet::from_iter(on_it.filter_map(|opening| opening.user)) {
                users.push(uid..=uid);
                // The processes of a rootless container run as these.
                users.extend(further_ids.of(uid));
            }
            gates.push(Gate { number, users });
        }
        gates
    }
}

/// The UUIDs of the devices that everybody may open without a lease.
pub fn unfenced(host: &Host, config: &Config) -> Vec<String> {
    let is_unfenced =
        |device: &Device| !select::is_in_pool(config, device) || drives_a_display(device.gpu);
    host.devices().filter(is_unfenced).map(|device| device.uuid().into()).collect()
}

/// Without `nvidia-drm`, only NVML knows of NVIDIA's displays.
fn drives_a_display(gpu: &Gpu) -> bool {
    gpu.has_display || gpu.bus_id.is_some_and(|bus_id| pci::has_display(&bus_id.to_string()))
}
