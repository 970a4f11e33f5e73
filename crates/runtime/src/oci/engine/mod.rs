//! What an engine knows of a container and does not put in the bundle. The bundle shows where
//! Docker and Podman keep it.

pub mod docker;
pub mod restarts;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rungpu_linux::file;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::request::Container;
use docker::{Created, DeviceRequest, HostConfig};

/// This is not worth more of a start's time.
const MAX_SIZE: usize = 1 << 20;
/// The number of hexadecimal digits in an id of Docker's or Podman's.
const ID_LENGTH: usize = 64;

pub struct Identity {
    /// The container as its user knows it.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Whether a daemon starts it, so that our ancestors say nothing of who asked for it.
    pub is_by_daemon: bool,
}

pub fn identity(container: &Container) -> Identity {
    let id = container.id.as_deref().unwrap_or_default();
    let docker = Created::of(container);
    let pod = container.pod().map(|(namespace, pod)| format!("{namespace}/{pod}"));
    let stored = || Some(docker.as_ref()?.name.trim_start_matches('/').to_owned());
    // Engines show their ids cut to twelve digits.
    let short_id =
        || id.chars().take(if id.len() == ID_LENGTH { 12 } else { usize::MAX }).collect();
    let name = container
        .name
        .clone()
        .or(pod)
        .or_else(|| container.annotation(&["nerdctl/name"]).map(str::to_owned));
    let name = name
        .or_else(stored)
        .or_else(|| podmans_entry(container)?.names.into_iter().next())
        .unwrap_or_else(short_id);
    let is_by_daemon = docker.is_some() || is_containerds(container);
    let labels = docker.and_then(|docker| docker.config.labels);
    Identity { name, is_by_daemon, labels: labels.unwrap_or_else(|| container.annotations.clone()) }
}

fn is_containerds(container: &Container) -> bool {
    container.bundle.to_string_lossy().contains("/io.containerd.")
}

/// The number in Docker's `--gpus N` or Compose's `count: N`, which is -1 for `all`.
pub fn gpu_count(container: &Container, vendor: &str) -> Option<i64> {
    let requests = HostConfig::of(container)?.device_requests?;
    let is_ours =
        |request: &&DeviceRequest| request.driver.is_empty() || request.driver.starts_with(vendor);
    requests.iter().filter(is_ours).map(|request| request.count).find(|count| *count != 0)
}

/// The same, unless it is `all`.
pub fn gpu_number(container: &Container, vendor: &str) -> Option<usize> {
    usize::try_from(gpu_count(container, vendor)?).ok()
}

/// Whether its root is a layer that the engine has made for it, and keeps when it has ended. That
/// is how a step of a build runs, and what `commit` and `export` take.
pub fn may_become_image(container: &Container) -> bool {
    if container.pod().is_some() {
        return false;
    }
    if let Some(docker) = HostConfig::of(container) {
        return !docker.auto_remove;
    }
    if let Some(storage) = podmans_storage(container).and_then(Path::parent) {
        // With `--rootfs` it is a directory of the user's, which others may run from.
        let is_layer = container.root.as_ref().is_some_and(|root| root.starts_with(storage));
        let is_removed = container.annotation(&["io.podman.annotations.autoremove"]);
        return is_layer && is_removed != Some("TRUE");
    }
    // `podman build` has Buildah run each step.
    container.id.as_ref().is_some_and(|id| id.starts_with("buildah-"))
}

/// Podman's bundle is `<storage>/<id>/userdata`.
fn podmans_storage(container: &Container) -> Option<&Path> {
    let own = Path::new(container.id.as_ref()?).join("userdata");
    if container.bundle.ends_with(own) { container.bundle.ancestors().nth(2) } else { None }
}

/// A directory of the engine's that lasts as long as the container does.
pub fn lasting_dir(container: &Container) -> Option<PathBuf> {
    docker::dir_of(container)
        .or_else(|| podmans_storage(container).map(|_| container.bundle.clone()))
}

/// A container in the lists of Podman's storage.
#[derive(Deserialize)]
struct Podman {
    id: String,
    #[serde(default)]
    names: Vec<String>,
    created: Option<String>,
}

impl Podman {
    fn created(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.created.as_ref()?).ok()
    }
}

fn podmans_entry(container: &Container) -> Option<Podman> {
    let storage = podmans_storage(container)?;
    // The second has those of `--rm` and `--transient-store`.
    for list in ["containers.json", "volatile-containers.json"] {
        let all: Vec<Podman> = read(&storage.join(list)).unwrap_or_default();
        if let Some(found) = all.into_iter().find(|it| container.id.as_ref() == Some(&it.id)) {
            return Some(found);
        }
    }
    None
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || anyhow::Ok(serde_json::from_slice(&file::read(path, MAX_SIZE)?)?);
    parse().with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn podman_has_two_lists_of_names() {
        let storage = tempfile::tempdir().unwrap();
        let write = |name, text| std::fs::write(storage.path().join(name), text).unwrap();
        let name_of = |id: &str| {
            let bundle = storage.path().join(id).join("userdata");
            identity(&Container { id: Some(id.into()), bundle, ..Container::default() }).name
        };
        write("volatile-containers.json", r#"[{"id": "b2", "names": ["brief"]}]"#);
        assert_eq!(name_of("b2"), "brief");
        write("containers.json", r#"[{"id": "a1", "names": ["kept"]}]"#);
        assert_eq!(["a1", "b2", "c3"].map(name_of), ["kept", "brief", "c3"]);
    }
}
