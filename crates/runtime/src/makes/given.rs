//! Which GPUs are behind the device nodes that an engine or a CDI spec has given.

use std::path::PathBuf;

use super::nvidia;
use crate::driver::Host;
use crate::gpu::{Device, Gpu, MissingGpu};
use crate::request::{DeviceList, Request, Selection, Selector};

/// What the request itself names, with the GPUs behind its CDI nodes.
pub fn own_selection(request: &Request, host: &Host) -> Selection {
    let mut selection = request.selection.clone();
    if let DeviceList::These(selectors) = &mut selection.devices {
        selectors.extend(behind(&request.nodes, host));
    }
    selection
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
