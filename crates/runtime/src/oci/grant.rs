//! What the shim has decided and added, as it records that in a bundle.
//!
//! The record is an argument of the shim's own hook entry, which an image cannot forge as it
//! could a variable or an annotation. Bundles outlive releases: see [`VERSION`].

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::gpu::Vendor;
use crate::logging;
use crate::request::{Reading, Token};

/// The format of [`Grant`]. A new field has a default; any other change needs a new version.
const VERSION: u32 = 1;
pub(super) const DAMAGED: &str = "the record in rungpu's hook entry is damaged; remove the rungpu-hook \
                                  entry and the GPU devices from config.json";

/// What the shim has decided, for its hook.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Grant {
    version: u32,
    #[serde(default = "Vendor::of_unnamed")]
    pub vendor: Vendor,
    /// The UUIDs of the GPUs and MIG devices.
    pub devices: Vec<String>,
    /// The token of their lease, if there is one.
    pub lease: Option<Token>,
    #[serde(rename = "mode")]
    pub reading: Reading,
    /// The bundle's configuration, which crun lets have any name.
    pub spec: PathBuf,
    pub log: logging::Options,
    /// Whether the container comes from a checkpoint, which has our mounts in it.
    #[serde(default)]
    pub is_restore: bool,
    /// The lines that the hook is to write to the container's terminal.
    #[serde(default)]
    pub notices: Vec<String>,
    pub(super) added: Added,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Added {
    pub nodes: Vec<PathBuf>,
    /// Each a major and a minor.
    pub rules: Vec<[u32; 2]>,
    pub env: Option<String>,
    /// What a CDI spec added: each the path of an array, and an item.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<(String, serde_json::Value)>,
    /// Pointers to the objects and arrays that we had to create, parents first.
    pub parents: Vec<String>,
}

impl Grant {
    pub fn new(vendor: Vendor, reading: Reading, spec: PathBuf, log: logging::Options) -> Self {
        Self {
            version: VERSION,
            vendor,
            devices: Vec::new(),
            lease: None,

            reading,
            spec,
            log,
            is_restore: false,
            notices: Vec::new(),
            added: Added::default(),
        }
    }

    /// Tells the container its GPUs, which it did not choose itself.
    pub fn announce(&mut self) {
        self.added.env = Some(format!("RUNGPU_ASSIGNED={}", self.devices.join(",")));
    }

    pub fn parse(json: &str) -> Result<Self> {
        let grant: Self = serde_json::from_str(json).context(DAMAGED)?;
        ensure!(
            grant.version == VERSION,
            "the bundle was edited by a newer rungpu (record version {}); remove the rungpu-hook \
             entry and the GPU devices from config.json",
            grant.version
        );
        Ok(grant)
    }
}
