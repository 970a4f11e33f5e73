//! What a container or a command asks for. No I/O.

mod capabilities;
mod container;
mod devices;
mod environment;
mod hold;
mod lease_key;
mod list;
mod nvidia;
mod policy;
pub mod requirement;
mod selection;
mod token;
mod variables;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::gpu::Vendor;

pub use capabilities::Capabilities;
pub use container::{Container, HookCall, Mount};
pub use devices::{DEVICE_MOUNTS, DeviceList, Selector, is_cdi_name};
pub use environment::Environment;
pub use hold::{Hold, Wait};
pub use lease_key::{LeaseKey, hash as hash_secret};
pub use list::List;
pub use nvidia::{Feature, MEMORY_LIMIT, NvidiaOptions, OnUnmet};
pub use policy::{CDI_PREFIX, Policy};
pub use selection::Selection;
pub use token::Token;
pub use variables::{COUNT, LEASE, MATCH, MEMORY, OWNER, TIME, WAIT};
pub use variables::{
    asks_without_list, declared_owner, misspellings, parse_count, parse_share, time_limit,
};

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

#[derive(Clone, Debug)]
pub struct Request {
    pub vendor: Vendor,
    pub selection: Selection,
    /// How it was read.
    pub reading: Reading,
    /// Whether it is a monitor that is to get nothing to compute with.
    pub only_watches: bool,
    /// CDI devices, each `<kind>=<name>`.
    pub cdi_names: Vec<String>,
    /// The device nodes that CDI gives. Only the host can say which GPUs are behind them.
    pub nodes: Vec<PathBuf>,
    pub nvidia: NvidiaOptions,
}

impl Request {
    /// These GPUs, and no part of the driver.
    pub fn new(vendor: Vendor, selection: Selection) -> Self {
        Self {
            vendor,
            selection,
            reading: Reading::Plain,
            only_watches: false,
            cdi_names: Vec::new(),
            nodes: Vec::new(),
            nvidia: NvidiaOptions::default(),
        }
    }

    pub fn confine_to_watching(&mut self, policy: &Policy) {
        self.only_watches = true;
        if !self.nvidia.capabilities.is_empty() {
            self.nvidia.capabilities =
                Capabilities::UTILITY.intersection(policy.allow_capabilities);
        }
        self.nvidia.features.clear();
        self.nvidia.imex_channels.clear();
    }

    /// All GPUs with these parts of the driver, for a command about the host itself.
    pub fn for_host(vendor: Vendor, capabilities: Capabilities) -> Self {
        let all = Selection::new(DeviceList::All, "this command");
        let mut request = Self::new(vendor, all);
        request.nvidia.capabilities = capabilities;
        request
    }
}
