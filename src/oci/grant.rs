//! What the shim has decided and added, as it records that in a bundle.
//!
//! The record is an argument of the shim's own hook entry, which an image cannot forge as it
//! could a variable or an annotation. Bundles outlive releases: see [`VERSION`].

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::logging;

/// The format of [`Grant`]. A new field has a default; any other change needs a new version.
const VERSION: u32 = 1;

/// How a bundle's request is read.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Plain,
    /// As `nvidia-container-runtime` does: every capability, and no refusal for a requirement.
    Everything,
    /// The engine has applied a CDI spec, so the bundle's nodes are the request.
    Cdi,
}

/// What the shim has decided, for its hook.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Grant {
    version: u32,
    /// The UUIDs of the GPUs and MIG devices.
    pub devices: Vec<String>,
    /// The token of their lease, if there is one.
    pub lease: Option<String>,
    pub mode: Mode,
    /// The bundle's configuration, which crun lets have any name.
    pub spec: PathBuf,
    pub log: logging::Options,
    pub(super) added: Added,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Added {
    pub nodes: Vec<PathBuf>,
    /// Each a major and a minor.
    pub rules: Vec<[u32; 2]>,
    pub env: Option<String>,
    /// Pointers to the objects and arrays that we had to create, parents first.
    pub parents: Vec<String>,
}

impl Grant {
    pub fn new(
        devices: Vec<String>,
        lease: Option<String>,
        spec: PathBuf,
        log: logging::Options,
    ) -> Self {
        Self { version: VERSION, devices, lease, spec, log, ..Self::default() }
    }

    /// Tells the container its GPUs, which it did not choose itself.
    pub fn announce(&mut self) {
        self.added.env = Some(format!("RUNGPU_ASSIGNED={}", self.devices.join(",")));
    }

    pub fn parse(json: &str) -> Result<Self> {
        let remedy = "remove the rungpu-hook entry and the GPU devices from config.json";
        let grant: Self = serde_json::from_str(json)
            .with_context(|| format!("the record in rungpu's hook entry is damaged; {remedy}"))?;
        ensure!(
            grant.version == VERSION,
            "the bundle was edited by a newer rungpu (record version {}); {remedy}",
            grant.version
        );
        Ok(grant)
    }
}
