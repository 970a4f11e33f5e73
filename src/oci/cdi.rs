//! Container Device Interface specs: the ones that we write, and the names in the host's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::linux::file;
use crate::text::{self, Quoted};

/// Of two specs with one device, the one in the later directory wins.
const DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const MAX_SIZE: usize = 4 << 20;
pub const KIND: &str = "nvidia.com/gpu";
/// The first version that allows a name to start with a digit. An engine rejects a whole spec
/// for one field that it does not know, so no field here is newer.
pub const VERSION: &str = "0.5.0";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub cdi_version: String,
    pub kind: String,
    pub devices: Vec<Device>,
    #[serde(default)]
    pub container_edits: Edits,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub container_edits: Edits,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Edits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<Hook>,
}

/// Without numbers, so that the engine reads them from the host's node at each start.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<PathBuf>,
}

#[derive(Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(default)]
    pub options: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<String>,
}

impl Spec {
    pub fn calls_our_hook(&self) -> bool {
        self.container_edits.hooks.iter().any(|hook| hook.path.ends_with(super::edit::HOOK_NAME))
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

pub fn is_spec_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json" || extension == "yaml")
}

/// The host's specs, in rising precedence.
pub fn installed() -> Vec<(PathBuf, Result<Spec>)> {
    let paths = DIRS
        .iter()
        .flat_map(|dir| file::names(dir).into_iter().map(move |name| Path::new(dir).join(name)));
    paths.filter(|path| is_spec_name(path)).map(|path| (path.clone(), read(&path))).collect()
}

/// The paths of the device nodes that these names, each `<kind>=<device>`, stand for. A spec's
/// mounts and hooks are what rungpu does itself.
pub fn nodes_of(names: &[String]) -> Result<Vec<PathBuf>> {
    let (mut specs, mut unreadable) = (Vec::new(), String::new());
    for (path, spec) in installed() {
        // Another vendor's broken file must not stop us.
        match spec {
            Ok(spec) => specs.push(spec),
            Err(error) => unreadable += &format!("; {} cannot be read: {error}", path.display()),
        }
    }
    let mut nodes = Vec::new();
    for name in names {
        let (kind, wanted) = name.split_once('=').unwrap_or_default();
        let mut of_kind = specs.iter().rev().filter(|spec| spec.kind.eq_ignore_ascii_case(kind));
        let found = of_kind.find_map(|spec| {
            Some((spec, spec.devices.iter().find(|d| d.name.eq_ignore_ascii_case(wanted))?))
        });
        let (spec, device) = found.with_context(|| {
            format!(
                "the CDI device {} is in no spec in {}; write one with `rungpuctl cdi --output \
                 /etc/cdi/rungpu.json`{unreadable}",
                Quoted(name),
                DIRS.join(" or ")
            )
        })?;
        let listed =
            spec.container_edits.device_nodes.iter().chain(&device.container_edits.device_nodes);
        nodes.extend(listed.map(|node| node.path.clone()));
    }
    Ok(nodes)
}

fn read(path: &Path) -> Result<Spec> {
    let bytes = file::read(path, MAX_SIZE)?;
    parse(&text::decode(&bytes))
}

/// JSON is YAML too.
fn parse(text: &str) -> Result<Spec> {
    let first_line = |error: serde_saphyr::Error| {
        anyhow::anyhow!("{}", error.to_string().lines().next().unwrap_or_default())
    };
    serde_saphyr::from_str(text).map_err(first_line)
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
            let device = &parse(&lines.join(&end)).unwrap().devices[0];
            prop_assert_eq!(&device.name, &name);
            let node = &device.container_edits.device_nodes[0];
            prop_assert_eq!(&node.path, Path::new("/dev/nvidia0"));
        }
    }
}
