//! The makes of GPU, by name. What rungpu does for each is in `makes/`.

use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail};
use rungpu_linux::devices::Majors;
use rungpu_linux::processes;
use serde::{Deserialize, Serialize};

use super::Minor;
use crate::text::{self, Quoted};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// What a vendor calls things.
pub struct Names {
    /// In the config, in JSON and in `amd:0`. Records store it, so it must stay.
    pub name: &'static str,
    /// In a sentence.
    pub title: &'static str,
    /// The variable in which a container lists its GPUs.
    pub variable: &'static str,
    /// The variable in which its own shim takes the GPUs of a Swarm task, without any config.
    pub swarm_variable: Option<&'static str>,
    /// The variables by which its libraries choose among the GPUs that they can open.
    pub filter_variables: &'static [&'static str],
    pub cdi_kind: &'static str,
    /// With a [`Minor`] after it, this is the path of a GPU's node.
    pub node_prefix: &'static str,
    /// The minors that GPUs can have. The others under the same major are control nodes.
    pub node_minors: Range<u32>,
    /// What `/proc/devices` may call the major of those nodes.
    pub node_drivers: &'static [&'static str],
    /// The patterns beneath `/dev` for the nodes that a bug report lists.
    pub node_patterns: &'static [&'static str],
    /// The nodes without which nothing computes.
    pub compute_nodes: &'static [&'static str],
    /// A GPU's node may be there only to draw with, unless a container has this one too.
    pub companion_node: Option<&'static str>,
    /// Whether SELinux's policies label all those nodes as devices of the X server.
    pub has_xserver_label: bool,
    /// The file that has the version of the kernel module.
    pub version_file: &'static str,
    /// What the name of an architecture begins with, unless those are version numbers.
    pub arch_prefix: Option<&'static str>,
    /// The vendor's program that lists the GPUs.
    pub smi: &'static str,
    /// A command that shows a container's GPUs, in an image that has nothing of the vendor's.
    pub trial: &'static str,
    /// The vendor's own shim.
    pub runtime: &'static str,
    /// The program without which Docker's `--gpus` does not know this vendor.
    pub docker_looks_for: &'static str,
}

const NVIDIA: Names = Names {
    name: "nvidia",
    title: "NVIDIA",
    variable: "NVIDIA_VISIBLE_DEVICES",
    swarm_variable: None,
    filter_variables: &["CUDA_VISIBLE_DEVICES"],
    cdi_kind: "nvidia.com/gpu",
    node_prefix: "/dev/nvidia",
    node_minors: 0..254,
    // Older drivers have the second name.
    node_drivers: &["nvidia", "nvidia-frontend"],
    node_patterns: &["nvidia*", "nvidia*/*", "dri/*", "dxg", "nvgpu/*/*", "nvhost*", "nvmap"],
    compute_nodes: &["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"],
    companion_node: None,
    has_xserver_label: true,
    version_file: "/proc/driver/nvidia/version",
    arch_prefix: None,
    smi: "nvidia-smi",
    trial: "nvidia-smi",
    runtime: "nvidia-container-runtime",
    docker_looks_for: "nvidia-container-runtime-hook",
};

const AMD: Names = Names {
    name: "amd",
    title: "AMD",
    variable: "AMD_VISIBLE_DEVICES",
    swarm_variable: Some("DOCKER_RESOURCE_AMD_GPU"),
    filter_variables: &[
        "ROCR_VISIBLE_DEVICES",
        "CUDA_VISIBLE_DEVICES",
        "GPU_DEVICE_ORDINAL",
        "HIP_VISIBLE_DEVICES",
    ],
    cdi_kind: "amd.com/gpu",
    node_prefix: "/dev/dri/renderD",
    node_minors: 128..u32::MAX,
    node_drivers: &["drm"],
    node_patterns: &["kfd", "dri/*"],
    compute_nodes: &["/dev/kfd"],
    companion_node: Some("/dev/kfd"),
    has_xserver_label: false,
    version_file: "/sys/module/amdgpu/version",
    arch_prefix: Some("gfx"),
    smi: "rocminfo",
    trial: "ls /dev/dri",
    runtime: "amd-container-runtime",
    docker_looks_for: "amd-container-runtime",
};

impl Vendor {
    /// In the order in which `vendors = "auto"` looks for them.
    pub const ALL: [Self; 2] = [Self::Nvidia, Self::Amd];

    /// The vendor of stored data that names none. The first releases served only NVIDIA.
    pub fn of_unnamed() -> Self {
        Self::Nvidia
    }

    pub fn names(self) -> &'static Names {
        match self {
            Self::Nvidia => &NVIDIA,
            Self::Amd => &AMD,
        }
    }

    pub fn name(self) -> &'static str {
        self.names().name
    }

    /// The path of the node of a GPU.
    pub fn node(self, Minor(minor): Minor) -> String {
        format!("{}{minor}", self.names().node_prefix)
    }

    /// The GPU whose node has this path.
    pub fn minor_of(self, path: &Path) -> Option<Minor> {
        text::number(path.to_str()?.strip_prefix(self.names().node_prefix)?).map(Minor)
    }

    /// This vendor's GPUs that a process has open.
    pub fn opened_by(self, pid: u32) -> Vec<Minor> {
        processes::open_files(pid).iter().filter_map(|path| self.minor_of(path)).collect()
    }

    /// The major of its GPUs' nodes, if the driver is loaded.
    pub fn major(self) -> Result<Option<u32>> {
        Ok(Majors::read()?.of(self.names().node_drivers))
    }
}

impl FromStr for Vendor {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|vendor| vendor.name().eq_ignore_ascii_case(name.trim())) {
            Some(vendor) => Ok(vendor),
            None => {
                let known = Self::ALL.map(Self::name).join(" and ");
                bail!("there is no vendor {}; rungpu knows {known}", Quoted(name))
            }
        }
    }
}
