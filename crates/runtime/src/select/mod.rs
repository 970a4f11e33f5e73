//! Which of the host's GPUs a request names, or could use. No I/O.

mod candidates;
mod requirements;

pub use candidates::{candidates, is_in_pool, within_lease};
pub use requirements::{check, holds_by};

use anyhow::{Context, Result, bail};

use crate::driver::Host;
use crate::gpu::{Device, Gpu, MissingGpu, Vendor};
use crate::request::{DeviceList, Selector};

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
    let mut named = Vec::new();
    for selector in selectors {
        named.extend(devices_of(selector, origin, host)?);
    }
    Ok(host.devices().filter(|device| named.contains(device)).collect())
}

/// For an admin's list. A GPU that needs repair, or must be taken from a container, may be lost.
pub fn uuids_even_if_lost(selectors: &[Selector], host: &Host) -> Result<Vec<String>> {
    let mut uuids = Vec::new();
    for selector in selectors {
        let lost = Vec::from_iter(missing_of(selector, host).filter_map(|gpu| gpu.uuid.clone()));
        let present = match devices_of(selector, "the list", host) {
            Err(_) if !lost.is_empty() => present_of(selector, host),
            present => present?,
        };
        uuids.extend(present.iter().map(|device| device.uuid().to_owned()).chain(lost));
    }
    Ok(uuids)
}

/// The devices of an earlier decision.
pub fn by_uuids<'a>(uuids: &[String], host: &'a Host) -> Result<Vec<Device<'a>>> {
    let gone = |uuid| format!("{uuid} was granted, but is gone (see `rungpuctl list`)");
    uuids.iter().map(|uuid| host.device(uuid).with_context(|| gone(uuid))).collect()
}

/// Whether `list` names this device, or the GPU that it is a part of. The list is one of the config,
/// in which a bare index is always the first vendor's.
pub fn covers(list: &DeviceList, device: &Device) -> bool {
    let takes_bare = !device.gpu.is_secondary;
    let named =
        |selector| [*device, device.gpu.whole()].iter().any(|it| matches(selector, it, takes_bare));
    match list {
        DeviceList::All => true,
        DeviceList::These(selectors) => selectors.iter().any(named),
    }
}

pub fn without_missing(list: &DeviceList, host: &Host) -> DeviceList {
    let mut list = list.clone();
    if let DeviceList::These(selectors) = &mut list {
        for selector in std::mem::take(selectors) {
            if missing_of(&selector, host).next().is_none() {
                selectors.push(selector);
                continue;
            }
            // It may name a card of which only some partitions are missing.
            let rest = present_of(&selector, host).into_iter().map(|device| device.gpu);
            selectors.extend(rest.map(|gpu| Selector::IndexOf(gpu.vendor, gpu.index)));
        }
    }
    list
}

/// That of a GPU which the selector names, whether or not that is lost.
pub fn vendor_of(selector: &Selector, host: &Host) -> Option<Vendor> {
    let present = present_of(selector, host).first().map(|device| device.gpu.vendor);
    present.or(missing_of(selector, host).next().map(|gpu| gpu.vendor))
}

/// One device, unless the selector names a vendor, or a card that has partitions.
fn devices_of<'a>(selector: &Selector, origin: &str, host: &'a Host) -> Result<Vec<Device<'a>>> {
    let found = present_of(selector, host);
    let is_one_card = found
        .iter()
        .zip(found.iter().skip(1))
        .all(|(one, next)| one.mig.is_none() && one.gpu.is_on_card_of(next.gpu));
    let why = if let Some(gpu) = missing_of(selector, host).next() {
        format!("which is {}: {}", gpu.state(), gpu.reason())
    } else if found.is_empty() {
        format!("but this host has {}", inventory(selector, host))
    } else if is_one_card || matches!(selector, Selector::AllOf(_)) {
        return Ok(found);
    } else {
        "which is the start of more than one UUID; give more of it".into()
    };
    let is_bare = matches!(selector, Selector::Index(_) | Selector::IndexOf(..) | Selector::Bus(_));
    let kind = if is_bare { "GPU " } else { "" };
    bail!("{origin} names {kind}{selector}, {why} (see `rungpuctl list`)")
}

fn present_of<'a>(selector: &Selector, host: &'a Host) -> Vec<Device<'a>> {
    host.devices().filter(|it| matches(selector, it, it.gpu.vendor == host.vendor)).collect()
}

fn missing_of<'a>(selector: &Selector, host: &'a Host) -> impl Iterator<Item = &'a MissingGpu> {
    host.missing.iter().filter(move |it| matches_missing(selector, it, it.vendor == host.vendor))
}

/// `takes_bare` says whether an index without a vendor can mean this device.
fn matches(selector: &Selector, device: &Device, takes_bare: bool) -> bool {
    let gpu = device.gpu;
    match (selector, device.mig) {
        (Selector::Index(index), None) => takes_bare && gpu.index == *index,
        (Selector::IndexOf(vendor, index), None) => gpu.vendor == *vendor && gpu.index == *index,
        (Selector::AllOf(vendor), None) => gpu.vendor == *vendor,
        (Selector::Uuid(start), None) => {
            let without_partition = start.split('-').next().unwrap_or_default();
            starts(&gpu.uuid, start)
                || gpu.second_uuid().is_some_and(|uuid| starts(uuid, without_partition))
        }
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

fn matches_missing(selector: &Selector, lost: &MissingGpu, takes_bare: bool) -> bool {
    match selector {
        Selector::Index(index) | Selector::MigIndex { gpu: index, .. } => {
            takes_bare && lost.index == *index
        }
        Selector::IndexOf(vendor, index) => lost.vendor == *vendor && lost.index == *index,
        Selector::AllOf(vendor) => lost.vendor == *vendor,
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
        [gpu] => format!("only GPU {}", gpu.name()),
        gpus => format!("GPUs {}", Device::list(&Vec::from_iter(gpus.iter().map(Gpu::whole)))),
    }
}
