//! The hosts that the model runs on, and what the test does differently on each.

use std::fs;

use super::operation::{Activity, Gpus, OUTSIDERS_MEMORY};
use crate::sim::{Bundle, Health, Host, Sim, write};
use crate::{amd, ways};

/// Whose four GPUs the model has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Make {
    Nvidia,
    Amd,
    /// On a host whose first vendor is NVIDIA. Nothing may ever get one of those GPUs.
    AmdBesideNvidia,
}

impl Make {
    /// No GPU's minor follows from its index, so that a program that confuses the two fails.
    pub fn host(self) -> Host {
        let mut host = match self {
            Self::Nvidia => Host::with_minors(&[2, 0, 3, 1]),
            Self::Amd => Host::with_amd(4),
            Self::AmdBesideNvidia => Host::with_gpus(4).and_amd(4),
        };
        // The size that the model's shares are parts of.
        host.amd.iter_mut().for_each(|card| card.gibibytes = 80);
        host
    }

    /// The first lines of the config.
    pub fn config(self) -> &'static str {
        if self == Self::AmdBesideNvidia { "vendors = ['nvidia', 'amd']\n" } else { "" }
    }

    /// Each GPU's UUID and minor.
    pub fn gpus(self, sim: &Sim) -> Vec<(String, u32)> {
        match self {
            Self::Nvidia => sim.host.gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.minor)).collect(),
            _ => sim.amd_gpus().into_iter().map(|gpu| (gpu.uuid, gpu.minor)).collect(),
        }
    }

    /// An index, or `all`, as commands and the config take it.
    pub fn name(self, gpu: impl std::fmt::Display) -> String {
        if self == Self::AmdBesideNvidia { format!("amd:{gpu}") } else { gpu.to_string() }
    }

    pub fn names(self, gpus: &Gpus) -> String {
        Vec::from_iter(gpus.iter().map(|gpu| self.name(gpu))).join(",")
    }

    pub fn with_list(self, bundle: Bundle, list: &str) -> Bundle {
        if self == Self::Nvidia { bundle.gpus(list) } else { bundle.amd(list) }
    }

    pub fn with_cdi(self, bundle: Bundle, minors: &[u32]) -> Bundle {
        match self {
            Self::Nvidia => ways::with_cdi(bundle, minors),
            _ => amd::with_cdi(bundle, minors),
        }
    }

    pub fn with_nodes(self, mut bundle: Bundle, minors: &[u32]) -> Bundle {
        let (common, prefix) = match self {
            Self::Nvidia => ("/dev/nvidiactl", "/dev/nvidia"),
            _ => ("/dev/kfd", "/dev/dri/renderD"),
        };
        for minor in minors {
            bundle = bundle.device(&format!("{prefix}{minor}"));
        }
        bundle.device(common)
    }

    pub fn set_activity(self, sim: &Sim, gpu: usize, activity: Activity) {
        let (path, rest) = match self {
            Self::Nvidia => (format!("/run/sim/use/{}", sim.uuid(gpu)), " 9000"),
            _ => (format!("{}/gpu_busy_percent", sim.amd_gpus()[gpu].dir), "\n"),
        };
        match activity {
            Activity::Busy => write(path, format!("80{rest}")),
            Activity::Idle => write(path, format!("0{rest}")),
            Activity::Unknown => drop(fs::remove_file(path)),
        }
    }

    /// Has the driver list this process on the GPU, or none.
    pub fn set_outsider(self, sim: &Sim, gpu: usize, pid: Option<u32>) {
        let mebibytes = OUTSIDERS_MEMORY << 10;
        match (self, pid) {
            (Self::Nvidia, Some(pid)) => sim.list_process(sim.uuid(gpu), pid, mebibytes, "c"),
            // With an empty list, the GPU would be idle whatever its activity.
            (Self::Nvidia, None) => {
                drop(fs::remove_file(format!("/run/sim/processes/{}", sim.uuid(gpu))))
            }
            (_, Some(pid)) => sim.amd_gpus()[gpu].list_process(pid, mebibytes.into()),
            (_, None) => sim.amd_gpus()[gpu].vacate(),
        }
        sim.forget_readings();
    }

    pub fn set_health(self, sim: &mut Sim, gpu: usize, health: Health) {
        match self {
            Self::Nvidia => sim.set_health(gpu, health),
            _ => sim.amd_gpus()[gpu].set_on_the_bus(health == Health::Sound),
        }
    }
}
