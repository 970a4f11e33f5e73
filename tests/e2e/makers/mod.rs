//! NVIDIA's and AMD's own programs, on the emulated kernel modules. `make test-driver` runs these.

mod compat;
mod faults;
mod fence;
mod outside;
mod readings;
mod selftest;
mod ways;

use crate::sim::emulated::BRANCHES;
use crate::sim::{Cgroups, Host, Sim};

/// No GPU's minor is its index, and the minors are in another order than the indexes.
const MINORS: [u32; 4] = [2, 3, 1, 0];

/// NVML's number for a brand that has forward compatibility.
const NVIDIA_RTX: u32 = 13;

fn nvidia_host(branch: &'static str) -> Host {
    Host::with_minors(&MINORS).real_driver(branch)
}

fn amd_host() -> Host {
    Host::with_amd(4).real_rocm()
}

fn with_each_driver(part: impl Fn(&mut Sim)) {
    for branch in BRANCHES {
        nvidia_host(branch).run(&part);
    }
}

/// The engines' tests have cgroup v1, and all others v2.
fn with_each_driver_on_v1(part: impl Fn(&mut Sim)) {
    for branch in BRANCHES {
        nvidia_host(branch).cgroups(Cgroups::V1).run(&part);
    }
}

/// A script that has each of the maker's programs list its GPUs on a line of its own. The dash
/// keeps the line of a program that prints nothing.
fn look(sim: &Sim) -> &'static str {
    if sim.host.amd.is_empty() {
        "echo - $(nvidia-smi -L); echo - $(cuda-gpus)"
    } else {
        "echo - $(rocminfo | grep Uuid); echo - $(amd-smi list)"
    }
}

/// The indexes of the GPUs that each line names by UUID or by bus id, as in `1,3 and 1,3`.
fn gpus_in(sim: &Sim, output: &str) -> String {
    let nvidias = sim.host.gpus.iter().map(|gpu| [gpu.uuid.clone(), gpu.bus_id()]);
    let amds = sim.amd_gpus().into_iter().map(|gpu| [gpu.uuid.clone(), gpu.bus_id().to_owned()]);
    let gpus = Vec::from_iter(nvidias.chain(amds));
    let indexes_in = |line: &str| {
        let is_named = |names: &[String; 2]| names.iter().any(|name| line.contains(name));
        let named = gpus.iter().enumerate().filter(|(_, names)| is_named(names));
        let indexes = Vec::from_iter(named.map(|(index, _)| index.to_string()));
        if indexes.is_empty() { "none".to_owned() } else { indexes.join(",") }
    };
    Vec::from_iter(output.lines().map(indexes_in)).join(" and ")
}

/// Asserts that both programs of [`look`] have listed exactly these GPUs.
#[track_caller]
fn assert_sees(sim: &Sim, output: &str, indexes: &str) {
    assert_eq!(gpus_in(sim, output), format!("{indexes} and {indexes}"), "in:\n{output}");
}
