//! The format of a spec, as far as we use it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::driver;

pub const MAX_SIZE: usize = 4 << 20;
/// The first version that allows a name to start with a digit. An engine rejects a whole spec
/// for one field that it does not know, so no field here is newer.
pub const VERSION: &str = "0.5.0";

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub cdi_version: String,
    pub kind: String,
    pub devices: Vec<Device>,
    #[serde(default)]
    pub container_edits: Edits,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    #[serde(default)]
    pub container_edits: Edits,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Edits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<Hook>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub additional_gids: Vec<u32>,
}

/// Without numbers, so that the engine reads them from the host's node at each start.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<PathBuf>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(default)]
    pub options: Vec<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}

impl Spec {
    /// Its devices' names, each as `<kind>=<name>`.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.devices.iter().map(|device| format!("{}={}", self.kind, device.name))
    }

    /// The device that `<kind>=<name>` names.
    pub fn device(&self, name: &str) -> Option<&Device> {
        let index = self.names().position(|listed| listed.eq_ignore_ascii_case(name))?;
        self.devices.get(index)
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// A name that both define. Engines resolve it in neither, if they are in one directory.
    pub fn clash(&self, other: &Self) -> Option<String> {
        self.names().find(|name| other.names().any(|theirs| theirs == *name))
    }

    /// All that must exist on the host for its devices to work.
    pub fn host_paths(&self) -> impl Iterator<Item = &Path> {
        let of_devices = self.devices.iter().map(|device| &device.container_edits);
        of_devices.chain([&self.container_edits]).flat_map(|edits| {
            let nodes =
                edits.device_nodes.iter().map(|node| node.host_path.as_ref().unwrap_or(&node.path));
            let mounts = edits.mounts.iter().map(|mount| &mount.host_path);
            let hooks = edits.hooks.iter().map(|hook| &hook.path);
            nodes.chain(mounts).chain(hooks).map(PathBuf::as_path)
        })
    }
}

impl Device {
    pub fn with_nodes(name: String, device_nodes: Vec<DeviceNode>) -> Self {
        Self { name, container_edits: Edits { device_nodes, ..Edits::default() } }
    }
}

impl Edits {
    pub fn extend(&mut self, more: &Self) {
        self.env.extend_from_slice(&more.env);
        self.device_nodes.extend_from_slice(&more.device_nodes);
        self.mounts.extend_from_slice(&more.mounts);
        self.hooks.extend_from_slice(&more.hooks);
        self.additional_gids.extend_from_slice(&more.additional_gids);
    }

    pub fn has_only_nodes(&self) -> bool {
        self.env.is_empty()
            && self.mounts.is_empty()
            && self.hooks.is_empty()
            && self.additional_gids.is_empty()
    }
}

/// JSON is YAML too.
pub fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    let first_line = |error: serde_saphyr::Error| {
        anyhow::anyhow!("{}", error.to_string().lines().next().unwrap_or_default())
    };
    serde_saphyr::from_str(text).map_err(first_line)
}

impl From<driver::nodes::DeviceNode> for DeviceNode {
    fn from(node: driver::nodes::DeviceNode) -> Self {
        let host_path = (node.source != node.path).then_some(node.source);
        Self { path: node.path, host_path }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_is_text_however_yaml_spells_it(
            name in "[0-7]|[0-7]:[0-6]|all|GPU-[0-9a-f]{8}",
            quote in "[\"']?",
            end in "\r?\n",
        ) {
            let lines = [
                "---".to_owned(),
                "cdiVersion: 0.5.0 # comment".into(),
                "kind: nvidia.com/gpu".into(),
                "devices:".into(),
                format!("- name: {quote}{name}{quote}"),
                "  containerEdits:".into(),
                "    deviceNodes: [{path: /dev/nvidia0, major: 195}]".into(),
                "    additionalGids: [44]".into(),
                "containerEdits: {hooks: [{hookName: createContainer}]}".into(),
            ];
            let device = &parse::<Spec>(&lines.join(&end)).unwrap().devices[0];
            prop_assert_eq!(&device.name, &name);
            let node = &device.container_edits.device_nodes[0];
            prop_assert_eq!(&node.path, Path::new("/dev/nvidia0"));
        }
    }
}
