//! What a container or a command asks for. No I/O.

mod capabilities;
mod claim;
mod container;
mod devices;
mod environment;
mod features;
mod lease_key;
mod list;
mod policy;
pub mod requirement;
mod selection;
#[cfg(test)]
mod tests;
mod token;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::gpu::Vendor;
use requirement::Requirement;

pub use capabilities::Capabilities;
pub use claim::{COUNT, LEASE, MATCH, MEMORY, OWNER, TIME, WAIT};
pub use claim::{Claim, Hold, Wait, misspellings};
pub use claim::{declared_owner, parse_count, parse_share, time_limit};
pub use container::{Container, DEVICE_MOUNTS, HookCall, Mount};
pub use devices::{DeviceList, Selector, is_cdi_name};
pub use environment::Environment;
pub use features::{Feature, MEMORY_LIMIT};
pub use lease_key::{LeaseKey, hash as hash_secret};
pub use list::List;
pub use policy::{CDI_PREFIX, Policy};
pub use selection::Selection;
pub use token::Token;

/// How a container's request is read. Bundles store this, so its names must stay.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reading {
    /// From its variables.
    #[default]
    Plain,
    /// The same, but as `nvidia-container-runtime` does it: the container gets every capability,
    /// and an unmet requirement is only a warning.
    Everything,
    /// Like `Everything`, but the engine has applied a CDI spec, so the nodes name the GPUs.
    Cdi,
}

/// What an unmet `NVIDIA_REQUIRE_*` leads to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnUnmet {
    Refuse,
    Warn,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub vendor: Vendor,
    pub selection: Selection,
    /// How it was read.
    pub reading: Reading,
    pub capabilities: Capabilities,
    /// Whether it is a monitor that is to get nothing to compute with.
    pub only_watches: bool,
    pub requirements: Vec<Requirement>,
    pub on_unmet: OnUnmet,
    pub imex_channels: Vec<u32>,
    pub features: Vec<Feature>,
    /// NVIDIA's soft and hard limit on the memory of each GPU, in bytes.
    pub memory_limits: Option<[u64; 2]>,
    /// CDI devices, each `<kind>=<name>`.
    pub cdi_names: Vec<String>,
    /// The device nodes that CDI gives. Only the host can say which GPUs are behind them.
    pub nodes: Vec<PathBuf>,
    /// Whether a variable tells the loader of Vulkan or EGL which manifests to read.
    pub names_manifests: bool,
    /// Whether `/proc/driver/nvidia` may be covered, so that it shows only the container's GPUs.
    pub may_cover_proc: bool,
    /// Its `LD_LIBRARY_PATH`.
    pub library_path: String,
}

impl Request {
    /// These GPUs, and no part of the driver.
    pub fn new(vendor: Vendor, selection: Selection) -> Self {
        Self {
            vendor,
            selection,
            reading: Reading::Plain,
            capabilities: Capabilities::empty(),
            only_watches: false,
            requirements: Vec::new(),
            on_unmet: OnUnmet::Refuse,
            imex_channels: Vec::new(),
            features: Vec::new(),
            memory_limits: None,
            cdi_names: Vec::new(),
            nodes: Vec::new(),
            names_manifests: false,
            may_cover_proc: true,
            library_path: String::new(),
        }
    }

    pub fn confine_to_watching(&mut self, policy: &Policy) {
        self.only_watches = true;
        if !self.capabilities.is_empty() {
            self.capabilities = Capabilities::UTILITY.intersection(policy.allow_capabilities);
        }
        self.features.clear();
        self.imex_channels.clear();
    }

    /// All GPUs with these parts of the driver, for a command about the host itself.
    pub fn for_host(vendor: Vendor, capabilities: Capabilities) -> Self {
        let all =
            Selection { devices: DeviceList::All, origin: "this command", claim: Claim::default() };
        Self { capabilities, ..Self::new(vendor, all) }
    }
}
