//! Which of the host's GPUs a request names, or could use. No I/O.

mod candidates;
mod requirements;

pub use candidates::{candidates, is_in_pool, within_lease};
pub use requirements::{check, holds_by};

use anyhow::{Context, Result, bail};

use crate::driver::Host;
use crate::gpu::{Device, MissingGpu};
use crate::request::{DeviceList, Selector};
use crate::text;

/// The devices that `list` names, in the host's order. `origin` is where it came from.
pub fn named<'a>(list: &DeviceList, origin: &str, host: &'a Host) -> Result<Vec<Device<'a>>> {
    let DeviceList::These(selectors) = list else {
        if host.gpus.is_empty() {
            let why =
                host.missing.first().map_or("the driver finds none".into(), ToString::to_string);
            bail!(
                "{origin} asks for all GPUs, but this host has no usable one: {why} (see \
                 `rungpuctl list`)"
            );
        }
        // A GPU that is divided is there as its parts.
        let undivided =
            |device: &Device| device.mig.is_some() || device.gpu.slices().next().is_none();
        return Ok(host.devices().filter(undivided).collect());
    };
    let named = selectors.iter().map(|selector| one(selector, origin, host));
    let named = named.collect::<Result<Vec<_>>>()?;
    Ok(host.devices().filter(|device| named.contains(device)).collect())
}

/// For an admin's list. A GPU that needs repair, or must be taken from a container, may be lost.
pub fn uuids_even_if_lost(selectors: &[Selector], host: &Host) -> Result<Vec<String>> {
    let mut uuids = Vec::new();
    for selector in selectors {
        let lost = host.missing.iter().find(|gpu| matches_missing(selector, gpu));
        match lost.and_then(|gpu| gpu.uuid.clone()) {
            Some(uuid) => uuids.push(uuid),
            None => uuids.push(one(selector, "the list", host)?.uuid().into()),
        }
    }
    Ok(uuids)
}

/// The devices of an earlier decision.
pub fn by_uuids<'a>(uuids: &[String], host: &'a Host) -> Result<Vec<Device<'a>>> {
    let gone = |uuid| format!("{uuid} was granted, but is gone (see `rungpuctl list`)");
    uuids.iter().map(|uuid| host.device(uuid).with_context(|| gone(uuid))).collect()
}

/// Whether `list` names this device, or the GPU that it is a part of.
pub fn covers(list: &DeviceList, device: &Device) -> bool {
    let named = |selector| matches(selector, device) || matches(selector, &device.gpu.whole());
    match list {
        DeviceList::All => true,
        DeviceList::These(selectors) => selectors.iter().any(named),
    }
}

pub fn without_missing(list: &DeviceList, host: &Host) -> DeviceList {
    let mut list = list.clone();
    if let DeviceList::These(selectors) = &mut list {
        selectors.retain(|selector| !host.missing.iter().any(|gpu| matches_missing(selector, gpu)));
    }
    list
}

fn one<'a>(selector: &Selector, origin: &str, host: &'a Host) -> Result<Device<'a>> {
    let found: Vec<Device> = host.devices().filter(|device| matches(selector, device)).collect();
    let lost = host.missing.iter().find(|gpu| matches_missing(selector, gpu));
    let why = match (found.as_slice(), lost) {
        ([device], None) => return Ok(*device),
        ([], Some(gpu)) => format!("which is {}: {}", gpu.state(), gpu.reason()),
        ([], None) => format!("but this host has {}", inventory(selector, host)),
        _ => "which is the start of more than one UUID; give more of it".into(),
    };
    let kind = if matches!(selector, Selector::Index(_) | Selector::Bus(_)) { "GPU " } else { "" };
    bail!("{origin} names {kind}{selector}, {why} (see `rungpuctl list`)")
}

fn matches(selector: &Selector, device: &Device) -> bool {
    let gpu = device.gpu;
    match (selector, device.mig) {
        (Selector::Index(index), None) => gpu.index == *index,
        (Selector::Uuid(start), None) => starts(&gpu.uuid, start),
        (Selector::Bus(bus_id), None) => gpu.bus_id == Some(*bus_id),
        (Selector::MigIndex { gpu: index, slot }, Some(mig)) => {
            (gpu.index, mig.slot) == (*index, *slot)
        }
        (Selector::MigUuid(start), Some(mig)) => starts(&mig.uuid, start),
        (Selector::MigInstance { gpu: start, ids }, Some(mig)) => {
            starts(&gpu.uuid, start) && mig.ids == *ids
        }
        _ => false,
    }
}

fn matches_missing(selector: &Selector, lost: &MissingGpu) -> bool {
    match selector {
        Selector::Index(index) | Selector::MigIndex { gpu: index, .. } => lost.index == *index,
        Selector::Uuid(start) => lost.uuid.as_ref().is_some_and(|uuid| starts(uuid, start)),
        Selector::Bus(bus_id) => lost.bus_id == Some(*bus_id),
        Selector::MigUuid(_) | Selector::MigInstance { .. } => false,
    }
}

/// Whether `uuid` starts so after its `GPU-` or `MIG-`.
fn starts(uuid: &str, start: &str) -> bool {
    uuid.get(4..4 + start.len()).is_some_and(|part| part.eq_ignore_ascii_case(start))
}

/// What there is of the kind that `selector` names.
fn inventory(selector: &Selector, host: &Host) -> String {
    if selector.is_mig() {
        let migs = host.gpus.iter().flat_map(|gpu| gpu.slices()).map(|mig| mig.to_string());
        return match migs.collect::<Vec<_>>().as_slice() {
            [] => "no MIG device".into(),
            migs => format!("the MIG devices {}", migs.join(",")),
        };
    }
    match host.gpus.as_slice() {
        [] => "no usable GPU".into(),
        [gpu] => format!("only GPU {}", gpu.index),
        gpus => format!("GPUs {}", text::ranges(gpus.iter().map(|gpu| gpu.index))),
    }
}
