//! How the GPUs are connected. What NVML does not say counts as far apart.

use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::{Device, Nvml};

use super::raw;
use crate::gpu::{BusId, Gpu, Link};

const MAX_NVLINKS: u32 = 18;

/// Where a GPU's active NVLinks end.
#[derive(Default)]
struct Ends {
    switches: u8,
    others: Vec<BusId>,
}

pub fn add_links(nvml: &Nvml, gpus: Vec<&mut Gpu>) {
    let ends = |index| nvml.device_by_index(index).map(|device| ends(&device)).unwrap_or_default();
    let all =
        Vec::from_iter(gpus.iter().map(|gpu| (gpu.index, gpu.minor, gpu.bus_id, ends(gpu.index))));
    for (gpu, (.., ours)) in gpus.into_iter().zip(&all) {
        for (index, minor, bus_id, theirs) in all.iter().filter(|other| other.0 != gpu.index) {
            let direct = ours.others.iter().map(|end| u8::from(Some(*end) == *bus_id)).sum::<u8>();
            let nvlinks = direct + ours.switches.min(theirs.switches);
            let pcie = pcie(nvml, gpu.index, *index).unwrap_or(0);
            gpu.links.push((*minor, Link { nvlinks, pcie }));
        }
    }
}

fn ends(device: &Device) -> Ends {
    let mut ends = Ends::default();
    for number in 0..MAX_NVLINKS {
        let link = device.link_wrapper_for(number);
        if !link.is_active().unwrap_or(false) {
            continue;
        }
        if raw::link_ends_at_switch(device, number) {
            ends.switches += 1;
        } else {
            ends.others
                .extend(link.remote_pci_info().ok().and_then(|far| BusId::parse(&far.bus_id)));
        }
    }
    ends
}

fn pcie(nvml: &Nvml, a: u32, b: u32) -> Option<u8> {
    let [a, b] = [a, b].map(|index| nvml.device_by_index(index).ok());
    Some(match a?.topology_common_ancestor(b?).ok()? {
        TopologyLevel::System => 0,
        TopologyLevel::Node => 1,
        TopologyLevel::HostBridge => 2,
        TopologyLevel::Multiple => 3,
        TopologyLevel::Single => 4,
        TopologyLevel::Internal => 5,
    })
}
