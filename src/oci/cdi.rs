//! Container Device Interface specs: the ones that we write, and the names in the host's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::linux::file;
use crate::text::{self, Quoted};

pub const MAX_SIZE: usize = 4 << 20;
pub const KIND: &str = crate::config::nvidia::CDI_KIND;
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

pub fn is_spec_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json" || extension == "yaml")
}

/// The host's specs, in rising precedence.
pub fn installed(dirs: &[PathBuf]) -> Vec<(PathBuf, Result<Spec>)> {
    let paths =
        dirs.iter().flat_map(|dir| file::names(dir).into_iter().map(move |name| dir.join(name)));
    paths.filter(|path| is_spec_name(path)).map(|path| (path.clone(), read(&path))).collect()
}

/// All that the specs in `dirs` say of these devices, each `<kind>=<name>`.
pub fn edits_for(names: &[String], dirs: &[PathBuf]) -> Result<Edits> {
    let (mut specs, mut unreadable) = (Vec::new(), String::new());
    for (path, spec) in installed(dirs).into_iter().rev() {
        // Another vendor's broken file must not stop us.
        match spec {
            Ok(spec) => specs.push((path, spec)),
            Err(error) => unreadable += &format!("; {} cannot be read: {error}", path.display()),
        }
    }
    let mut parts: Vec<&Edits> = Vec::new();
    for name in names {
        let mut found = specs.iter().filter_map(|(path, spec)| {
            let index = spec.names().position(|its| its.eq_ignore_ascii_case(name))?;
            Some((path, spec, spec.devices.get(index)?))
        });
        let (path, spec, device) = found.next().with_context(|| {
            let dirs = Vec::from_iter(dirs.iter().map(|dir| dir.to_string_lossy())).join(" or ");
            let advice = match name.contains("nvidia.com/") {
                true => "write one with `rungpuctl cdi --output /etc/cdi/rungpu.json`",
                false => "it is a device of another vendor, whose tools must write one",
            };
            format!("the CDI device {} is in no spec in {dirs}; {advice}{unreadable}", Quoted(name))
        })?;
        if let Some((other, ..)) = found.find(|(other, ..)| other.parent() == path.parent()) {
            bail!(
                "{} and {} both define the CDI device {}; remove one of them",
                other.display(),
                path.display(),
                Quoted(name)
            );
        }
        for part in [&spec.container_edits, &device.container_edits] {
            parts.extend(Some(part).filter(|part| !parts.contains(part)));
        }
    }
    let stages =
        ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];
    if let Some(hook) = parts
        .iter()
        .flat_map(|part| &part.hooks)
        .find(|hook| !stages.contains(&hook.hook_name.as_str()))
    {
        bail!("the CDI spec has a hook for the unknown stage {}", Quoted(&hook.hook_name));
    }
    fn all<T: Clone>(parts: &[&Edits], of: fn(&Edits) -> &Vec<T>) -> Vec<T> {
        parts.iter().flat_map(|part| of(part)).cloned().collect()
    }
    Ok(Edits {
        env: all(&parts, |part| &part.env),
        device_nodes: all(&parts, |part| &part.device_nodes),
        mounts: all(&parts, |part| &part.mounts),
        hooks: all(&parts, |part| &part.hooks),
        additional_gids: all(&parts, |part| &part.additional_gids),
    })
}

fn read(path: &Path) -> Result<Spec> {
    let bytes = file::read(path, MAX_SIZE)?;
    parse(&text::decode(&bytes))
}

/// JSON is YAML too.
pub fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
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
            let device = &parse::<Spec>(&lines.join(&end)).unwrap().devices[0];
            prop_assert_eq!(&device.name, &name);
            let node = &device.container_edits.device_nodes[0];
            prop_assert_eq!(&node.path, Path::new("/dev/nvidia0"));
        }
    }
}
