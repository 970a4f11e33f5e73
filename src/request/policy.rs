//! The bounds that a host sets on what an image can ask for.

use serde::Deserialize;

use super::Capabilities;

/// The `[policy]` table of the config.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    pub allow_capabilities: Capabilities,
    pub accept_env_when_unprivileged: bool,
    pub accept_volume_mounts: bool,
}

impl Policy {
    /// The policy under which every way of asking counts.
    pub const OPEN: Self = Self {
        allow_capabilities: Capabilities::ALL,
        accept_env_when_unprivileged: true,
        accept_volume_mounts: true,
    };
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            allow_capabilities: Capabilities::ALL,
            accept_env_when_unprivileged: true,
            accept_volume_mounts: false,
        }
    }
}
