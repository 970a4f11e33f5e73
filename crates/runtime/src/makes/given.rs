//! Which GPUs are behind the device nodes that an engine or a CDI spec has given.

use std::path::PathBuf;

use super::nvidia;
use crate::driver::Host;
use crate::gpu::{Device, Gpu, MissingGpu};
use crate::request::{DEVICE_FLAG, DeviceList, GivenNodes, Request, Selection, Selector};
use crate::select;

/// What the request itself names, with the GPUs behind its nodes.
pub fn own_selection(request: &Request, host: &Host) -> Selection {
    let mut selection = request.selection.clone();
    if let DeviceList::These(selectors) = &mut selection.devices {
        selectors.extend(behind(&request.nodes, host));
    }
    if let Some(given) = of(request, host)
        && let Some(devices) = with_given(&selection.devices, given, host)
    {
        selection.devices = devices;
        selection.origin = DEVICE_FLAG;
    }
    selection
}

/// The nodes that the engine has given, if any of the host's GPUs is behind them.
pub fn of<'a>(request: &'a Request, host: &Host) -> Option<&'a GivenNodes> {
    request.given.as_ref().filter(|given| !behind(&given.nodes, host).is_empty())
}

/// What the engine's nodes make of a container's list. `None` if the list stands as it is.
fn with_given(list: &DeviceList, given: &GivenNodes, host: &Host) -> Option<DeviceList> {
    if *list == DeviceList::All && given.is_all_typed {
        return None;
    }
    let mut selectors = behind(&given.nodes, host);
    let has_node = |gpu: &Gpu| given.nodes.contains(&gpu.node().into());
    if let DeviceList::These(own) = list {
        // A list that is wrong is refused as it would be without nodes.
        let named = select::named(list, DEVICE_FLAG, host).ok()?;
        let chooses = !named.is_empty() && named.iter().all(|device| has_node(device.gpu));
        if chooses && !given.are_kept {
            return None;
        }
        // A container with a MIG device has its GPU's node, and does not mean the whole GPU by that.
        selectors.retain(|it| named.iter().all(|device| *it != Selector::Index(device.gpu.index)));
        selectors.extend(own.iter().cloned());
    }
    let is_all = host.gpus.iter().all(has_node) && !selectors.iter().any(Selector::is_mig);
    Some(if is_all { DeviceList::All } else { DeviceList::These(selectors) })
}

/// Whether all that is behind these nodes is among the devices.
pub fn includes_all(devices: &[Device], nodes: &[PathBuf], host: &Host) -> bool {
    let behind = select::named(&DeviceList::These(behind(nodes, host)), DEVICE_FLAG, host);
    behind.is_ok_and(|behind| behind.iter().all(|device| devices.contains(device)))
}

/// Under CDI, `all` arrives as the nodes of every GPU.
pub fn is_all_by_cdi(selection: &Selection, request: &Request, host: &Host) -> bool {
    host.gpus.iter().all(|gpu| request.nodes.contains(&gpu.node().into()))
        && selection.devices == own_selection(request, host).devices
}

/// The GPUs that have their node among these, or those of their MIG devices that have theirs.
pub fn behind(nodes: &[PathBuf], host: &Host) -> Vec<Selector> {
    let is_listed = |mig: &Device| {
        nvidia::mig_nodes(mig).is_ok_and(|own| own.iter().all(|node| nodes.contains(node)))
    };
    let selectors = |gpu: &Gpu| {
        let migs = gpu.slices().filter(is_listed).filter_map(|device| device.mig);
        let migs =
            Vec::from_iter(migs.map(|mig| Selector::MigIndex { gpu: gpu.index, slot: mig.slot }));
        if migs.is_empty() { vec![Selector::Index(gpu.index)] } else { migs }
    };
    let has_node = |path: String| nodes.contains(&path.into());
    // A missing GPU is named too, so that it is refused as its index would be.
    let is_named = |gpu: &&MissingGpu| gpu.minor.is_some_and(|it| has_node(host.vendor.node(it)));
    let missing = host.missing.iter().filter(is_named);
    let present = host.gpus.iter().filter(|gpu| has_node(gpu.node())).flat_map(selectors);
    present.chain(missing.map(|gpu| Selector::Index(gpu.index))).collect()
}
