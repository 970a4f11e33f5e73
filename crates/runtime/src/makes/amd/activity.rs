//! What a GPU is doing, as far as sysfs says. A file that cannot be read leaves its part unknown.

use std::path::Path;

use rungpu_linux::file;

use super::clients::Clients;
use super::numbering::Place;
use super::sysfs::{self, KFD, Node};
use crate::gpu::{Computing, OCCUPYING_MEMORY, Usage};
use crate::text;

pub fn read(sys: &Path, place: &Place, clients: &Clients) -> Usage {
    let card = &place.card.dir;
    let mut processes = place.node.map(|node| processes(sys, node)).unwrap_or_default();
    let percent = busy_percent(card);
    if place.partition.is_none() {
        let memory = sysfs::number(&card.join("mem_info_vram_used"));
        // Finding Vulkan's processes takes a search of /proc, so it needs a sign that there are any.
        let of_rocm = processes.iter().filter_map(|it| it.memory).fold(0, u64::saturating_add);
        let has_others = memory
            .is_some_and(|used| used.saturating_sub(of_rocm) >= OCCUPYING_MEMORY)
            || processes.is_empty() && percent > Some(0);
        if has_others {
            let mut others = clients.computing_on(place.card.bus_id);
            others.retain(|other| processes.iter().all(|known| known.pid != other.pid));
            processes.extend(others);
        }
        return Usage { percent, memory, processes, ..Usage::default() };
    }
    Usage {
        // The driver measures only the whole card. If that is busy, it may be another partition.
        percent: percent.filter(|percent| *percent == 0),
        memory: Some(
            processes.iter().filter_map(|process| process.memory).fold(0, u64::saturating_add),
        ),
        processes,
        ..Usage::default()
    }
}

fn busy_percent(card: &Path) -> Option<u32> {
    // Asking a card that sleeps would wake it, or fail.
    let power = sysfs::read(&card.join("power/runtime_status")).unwrap_or_default();
    if power.trim() == "suspended" {
        return Some(0);
    }
    let percent = sysfs::number(&card.join("gpu_busy_percent"))?;
    u32::try_from(percent).ok().filter(|percent| *percent <= 100)
}

/// KFD lists a process for every GPU that it can see. Those that use this one have memory on it.
fn processes(sys: &Path, node: &Node) -> Vec<Computing> {
    let Some(gpu_id) = sysfs::number(&node.dir.join("gpu_id")) else { return Vec::new() };
    let all = sys.join(KFD).join("proc");
    let mut processes = Vec::new();
    for name in file::names(&all) {
        if let Some(pid) = text::number(&name)
            && let Some(bytes) = sysfs::number(&all.join(format!("{pid}/vram_{gpu_id}")))
            && bytes > 0
        {
            processes.push(Computing { pid, memory: Some(bytes), ..Computing::default() });
        }
    }
    processes
}
