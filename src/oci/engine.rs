//! What an engine knows of a container and does not put in the bundle. The bundle shows where
//! Docker and Podman keep it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::linux::file;
use crate::request::Container;

/// This is not worth more of a start's time.
const MAX_SIZE: usize = 1 << 20;

pub struct Identity {
    /// The container as its user knows it.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Whether a daemon starts it, so that our ancestors say nothing of who asked for it.
    pub is_by_daemon: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Docker {
    name: String,
    config: Option<Box<Docker>>,
    labels: Option<BTreeMap<String, String>>,
    device_requests: Option<Vec<DeviceRequest>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct DeviceRequest {
    driver: String,
    count: i64,
}

pub fn identity(container: &Container) -> Identity {
    let id = container.id.as_deref().unwrap_or_default();
    let docker: Option<Docker> =
        docker_file(container, "config.v2.json").and_then(|path| read(&path));
    let pod = container.pod().map(|(namespace, pod)| format!("{namespace}/{pod}"));
    let stored = || Some(docker.as_ref()?.name.trim_start_matches('/').to_owned());
    // Engines show their ids cut to twelve digits.
    let short_id = || id.chars().take(if id.len() == 64 { 12 } else { usize::MAX }).collect();
    let name = container
        .name
        .clone()
        .or(pod)
        .or_else(|| container.annotation(&["nerdctl/name"]).map(str::to_owned));
    let name =
        name.or_else(stored).or_else(|| podmans_name(container, id)).unwrap_or_else(short_id);
    let is_by_daemon =
        docker.is_some() || container.bundle.to_string_lossy().contains("/io.containerd.");
    let labels = docker.and_then(|docker| docker.config?.labels);
    Identity { name, is_by_daemon, labels: labels.unwrap_or_else(|| container.annotations.clone()) }
}

/// The number in Docker's `--gpus N` or Compose's `count: N`, which is -1 for `all`.
pub fn gpu_count(container: &Container) -> Option<i64> {
    let requests = read::<Docker>(&docker_file(container, "hostconfig.json")?)?.device_requests?;
    let is_ours = |request: &&DeviceRequest| {
        request.driver.is_empty() || request.driver.starts_with("nvidia")
    };
    requests.iter().filter(is_ours).map(|request| request.count).find(|count| *count != 0)
}

/// Docker binds `hostname`, `hosts` and `resolv.conf` from the directory of the container's files.
fn docker_file(container: &Container, name: &str) -> Option<PathBuf> {
    let own = Path::new("containers").join(container.id.as_ref().filter(|id| !id.is_empty())?);
    container
        .bound()
        .filter_map(Path::parent)
        .find(|dir| dir.ends_with(&own))
        .map(|dir| dir.join(name))
}

/// Podman's bundle is `<storage>/<id>/userdata`.
fn podmans_name(container: &Container, id: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Podman {
        id: String,
        #[serde(default)]
        names: Vec<String>,
    }
    let dir =
        Some(&container.bundle).filter(|dir| dir.ends_with(Path::new(id).join("userdata")))?;
    let all: Vec<Podman> = read(&dir.parent()?.with_file_name("containers.json"))?;
    all.into_iter().find(|container| container.id == id)?.names.into_iter().next()
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&file::read(path, MAX_SIZE).ok()?).ok()
}
