//! The bounds that a host sets on what an image can ask for.

use std::path::PathBuf;

use serde::Deserialize;

use super::{Capabilities, Container};

/// The annotations that engines act on themselves.
pub const CDI_PREFIX: &str = "cdi.k8s.io/";

/// The `[policy]` table of the config.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    pub allow_capabilities: Capabilities,
    pub accept_env_when_unprivileged: bool,
    pub accept_volume_mounts: bool,
    pub accept_imex_channels: bool,
    pub check_requirements: bool,
    /// Variables that name the GPUs ahead of a vendor's own.
    pub device_variables: Vec<String>,
    /// Whether variables, which an image can set, may name the devices of installed CDI specs.
    pub accept_cdi_names: bool,
    /// The kinds that they may name beside those of the GPUs' makers, and the default kind.
    pub cdi_kinds: Vec<String>,
    pub cdi_annotation_prefixes: Vec<String>,
    /// Unless it is empty, a plain index or UUID is the name of a CDI device of this kind.
    pub cdi_default_kind: String,
    /// Of two specs with one device, the one in the later directory wins.
    pub cdi_spec_dirs: Vec<PathBuf>,
}

impl Policy {
    pub fn accepts_variables_of(&self, container: &Container) -> bool {
        container.privileged || self.accept_env_when_unprivileged
    }

    /// Whether a variable may name the CDI devices of this `<vendor>/<class>`. An image sets its own
    /// variables, and a spec can give it host directories and have hooks run as root.
    pub fn lets_variables_name(&self, kind: &str) -> bool {
        let vendor = format!(".{}", kind.split('/').next().unwrap_or_default().to_lowercase());
        let is_a_makers = [".nvidia.com", ".amd.com"].iter().any(|maker| vendor.ends_with(maker));
        is_a_makers || kind == self.cdi_default_kind || self.cdi_kinds.iter().any(|it| it == kind)
    }

    /// The policy under which every way of asking counts.
    pub fn open() -> Self {
        let cdi_annotation_prefixes = vec![CDI_PREFIX.into(), format!("nvidia.{CDI_PREFIX}")];
        // The names that Swarm's manuals use, for a file whose mistake is in that very key.
        let device_variables =
            ["GPU", "NVIDIA-GPU", "AMD_GPU"].map(|it| format!("DOCKER_RESOURCE_{it}"));
        Self {
            accept_volume_mounts: true,
            cdi_annotation_prefixes,
            device_variables: device_variables.into(),
            ..Self::default()
        }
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
            accept_cdi_names: true,
            cdi_kinds: Vec::new(),
            cdi_annotation_prefixes: vec![CDI_PREFIX.into()],
            cdi_default_kind: String::new(),
            cdi_spec_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
        }
    }
}
