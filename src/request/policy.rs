//! The bounds that a host sets on what an image can ask for.

use serde::Deserialize;

use super::Capabilities;

/// The `[policy]` table of the config.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    pub allow_capabilities: Capabilities,
    pub accept_env_when_unprivileged: bool,
    pub accept_volume_mounts: bool,
    pub accept_imex_channels: bool,
    pub check_requirements: bool,
    /// Variables that name the GPUs ahead of `NVIDIA_VISIBLE_DEVICES`.
    pub device_variables: Vec<String>,
}

impl Policy {
    /// The policy under which every way of asking counts.
    pub fn open() -> Self {
        Self { accept_volume_mounts: true, ..Self::default() }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            allow_capabilities: Capabilities::all(),
            accept_env_when_unprivileged: true,
            accept_volume_mounts: false,
            accept_imex_channels: true,
            check_requirements: true,
            device_variables: Vec::new(),
        }
    }
}
