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
pub use devices::{DEVICE_FLAG, DEVICE_MOUNTS, DeviceList, Selector, is_cdi_name};
pub use environment::Environment;
pub use hold::{Hold, Wait};
pub use lease_key::{LeaseKey, hash as hash_secret};
pub use list::List;
pub use nvidia::{Feature, MEMORY_LIMIT, NvidiaOptions, OnUnmet};
pub use policy::{CDI_PREFIX, Policy};
pub use selection::Selection;
pub use token::Token;
pub use variables::{COUNT, HOLD, LEASE, MATCH, MEMORY, OWNER, TIME, WAIT};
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
    /// Only the nodes that its engine has given it ask for GPUs, so it gets nothing of the driver.
    Nodes,
}

/// The device nodes that an engine has given a container, among which are those of GPUs.
#[derive(Clone, Debug)]
pub struct GivenNodes {
    /// By their paths on the host.
    pub nodes: Vec<PathBuf>,
    /// Whether it has run with all of them, so that neither its list nor the config takes one away.
    pub are_kept: bool,
    /// Whether it has Docker's `--gpus all`. Any other `all` may be the image's, and means these nodes.
    pub is_all_typed: bool,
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
    pub given: Option<GivenNodes>,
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
            given: None,
            nvidia: NvidiaOptions::default(),
        }
    }

    pub fn wants_no_driver(&self) -> bool {
        self.reading == Reading::Nodes
    }

    /// The nodes that it has by CDI or from its engine, and of which we may take some away.
    pub fn all_nodes(&self) -> Vec<PathBuf> {
        let given = self.given.iter().flat_map(|given| &given.nodes);
        self.nodes.iter().chain(given).cloned().collect()
    }

    /// Whether there is any of [`Self::all_nodes`].
    pub fn has_nodes(&self) -> bool {
        !self.nodes.is_empty() || self.given.iter().any(|given| !given.nodes.is_empty())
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
