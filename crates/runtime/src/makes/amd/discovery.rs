//! From sysfs to a [`Host`]. That is quick enough to do at each start, so nothing is cached.

use std::path::Path;

use anyhow::Result;

use super::clients::Clients;
use super::numbering::{self, Place};
use super::sysfs::{self, Mode, Node, Properties, Sysfs};
use super::{activity, nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Fault, Gpu, Minor, MissingGpu, NodeList, Vendor};
use crate::version::Version;

/// The graphics in processors. They report half of the machine's memory as their own, and ROCm hardly
/// runs on them. Strix Halo (gfx1151) and MI300A are made for computing, and are not among them.
const BUILT_IN: [&str; 12] = [
    "gfx700", "gfx801", "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103",
    "gfx1150", "gfx1152", "gfx1153",
];

/// `sys` is where sysfs is mounted.
pub fn discover(sys: &Path, refresh: Refresh) -> Result<Host> {
    let sysfs = Sysfs::read(sys)?;
    let wants_usage = matches!(refresh, Refresh::Always | Refresh::UnlessItStartsGpus);
    let clients = Clients::default();
    let mut host = Host::new(Vendor::Amd, driver_version(sys));
    for (index, place) in (0..).zip(numbering::places(&sysfs)?) {
        match describe(index, &place, &sysfs) {
            Ok(mut gpu) => {
                if wants_usage {
                    gpu.usage = activity::read(sys, &place, &clients);
                }
                host.gpus.push(gpu);
            }
            Err(fault) => host.missing.push(MissingGpu {
                // A card that is being reset does not tell its id.
                uuid: (place.node.filter(|_| place.card.mode != Mode::BeingReset))
                    .map(|node| uuid(&place, node, &sysfs)),
                bus_id: Some(place.card.bus_id),
                minor: place.render_minor.map(Minor),
                ..MissingGpu::new(Vendor::Amd, index, fault)
            }),
        }
    }
    let is_built_in = |gpu: &Gpu| gpu.target.as_deref().is_some_and(|it| BUILT_IN.contains(&it));
    // A card that is lost, or hidden from us, does not make the graphics stand in for it.
    let has_a_card = !host.missing.is_empty() || !host.gpus.iter().all(is_built_in);
    for gpu in &mut host.gpus {
        gpu.is_beside_a_card = has_a_card && is_built_in(gpu);
    }
    Ok(host)
}

fn describe(index: u32, place: &Place, sysfs: &Sysfs) -> Result<Gpu, Fault> {
    if place.card.is_off_the_bus {
        return Err(Fault::Lost("it has fallen off the bus".into()));
    }
    if place.card.mode == Mode::BeingReset {
        return Err(Fault::Lost("amdgpu is resetting it".into()));
    }
    let node = place.node.ok_or_else(|| why_undescribed(sysfs))?;
    let Some(drm) = place.drm else {
        return Err(Fault::Lost("sysfs names no card node and render node for it".into()));
    };
    if drm.render > Minor::MAX {
        let limit = Minor::MAX;
        let why = format!(
            "its render node has the minor {}, and a lease can name only those up to {limit}",
            drm.render
        );
        return Err(Fault::Lost(why));
    }
    let Properties { device_id, hive_id, gfx_version, .. } = node.properties;
    let card_name = place.card.name.clone().unwrap_or_else(|| format!("AMD GPU {device_id:04x}"));
    Ok(Gpu {
        index,
        minor: Minor(drm.render),
        nodes: Some(NodeList {
            main: Vendor::Amd.node(Minor(drm.render)),
            others: vec![nodes::card_node(drm.card)],
            extra: Vec::new(),
        }),
        uuid: uuid(place, node, sysfs),
        alias: Some(name_in_rocm(place, node, sysfs)),
        bus_id: Some(place.card.bus_id),
        model: match place.partition {
            Some(partition) => format!("{card_name}, partition {partition}"),
            None => card_name,
        },
        target: gfx_version.map(target),
        memory: node.memory,
        fabric: hive_id,
        is_persistent: true,
        ..Gpu::new(Vendor::Amd)
    })
}

/// An unread node does not say which GPU it is, so a damaged one is the likelier cause.
fn why_undescribed(sysfs: &Sysfs) -> Fault {
    match sysfs.unread_nodes.iter().find(|node| !node.is_forbidden) {
        Some(damaged) => Fault::Lost(damaged.why.clone()),
        None if !sysfs.unread_nodes.is_empty() => Fault::Forbidden,
        None => Fault::Lost(
            "amdgpu drives it but offers no compute on it, so look for kfd in `dmesg`".into(),
        ),
    }
}

/// The `unique_id`, unless it is missing or another card has it too.
fn id_of_card(place: &Place, node: &Node, sysfs: &Sysfs) -> Option<u64> {
    if let Some(id) = place.card.unique_id {
        let with_that_id = sysfs.cards.iter().filter(|card| card.unique_id == Some(id));
        return (with_that_id.count() == 1).then_some(id);
    }
    let id = node.properties.unique_id?;
    let is_only_ours = match place.partition {
        Some(_) => nodes_with(id, sysfs)
            .all(|it| it.properties.location.is_on_device_of(place.card.bus_id)),
        None => nodes_with(id, sysfs).count() == 1,
    };
    is_only_ours.then_some(id)
}

fn nodes_with(id: u64, sysfs: &Sysfs) -> impl Iterator<Item = &Node> {
    sysfs.nodes.iter().filter(move |node| node.properties.unique_id == Some(id))
}

/// The card's id, or else its PCI address. A partition has its number after that.
fn uuid(place: &Place, node: &Node, sysfs: &Sysfs) -> String {
    let card = match id_of_card(place, node, sysfs) {
        Some(id) => uuid_of(id),
        None => format!("GPU-{}", place.card.bus_id.to_string().replace([':', '.'], "-")),
    };
    match place.partition {
        Some(partition) => format!("{card}-{partition}"),
        None => card,
    }
}

pub fn uuid_of(unique_id: u64) -> String {
    format!("GPU-{unique_id:016x}")
}

/// ROCm takes no UUID that several GPUs have. It counts those that it can see, in KFD's order.
fn name_in_rocm(place: &Place, node: &Node, sysfs: &Sysfs) -> String {
    // The other partitions may have the card's id too, and be hidden from us.
    let is_its_own = |id: &u64| {
        let may_be_the_cards = place.card.unique_id.is_none_or(|cards| cards == *id);
        nodes_with(*id, sysfs).count() == 1 && (place.partition.is_none() || !may_be_the_cards)
    };
    match node.properties.unique_id.filter(is_its_own) {
        Some(id) => uuid_of(id),
        None => {
            sysfs.nodes.iter().take_while(|earlier| earlier.dir != node.dir).count().to_string()
        }
    }
}

/// The name by which compilers know it: 90010 is `gfx90a`.
fn target(version: u32) -> String {
    format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)
}

/// AMD's own build of the module has a version. The one that comes with Linux has the kernel's.
fn driver_version(sys: &Path) -> Version {
    let text = sysfs::read(&sys.join("module/amdgpu/version"))
        .unwrap_or_else(|_| rustix::system::uname().release().to_string_lossy().into_owned());
    let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.').next();
    numbers.and_then(|it| Version::parse(it.trim_end_matches('.'))).unwrap_or_default()
}
