//! The name that an engine has for a container. Docker and Podman do not put it in the bundle,
//! but the bundle shows where they keep it.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::linux::file;
use crate::request::Container;

/// A name is not worth more of a start's time.
const MAX_SIZE: usize = 1 << 20;

/// The container as its user knows it.
pub fn label(container: &Container) -> String {
    let id = container.id.as_deref().unwrap_or_default();
    let pod = container.pod().map(|(namespace, pod)| format!("{namespace}/{pod}"));
    let annotated = pod.or_else(|| container.annotation(&["nerdctl/name"]).map(str::to_owned));
    // Engines show their ids cut to twelve digits.
    let short_id = || id.chars().take(if id.len() == 64 { 12 } else { usize::MAX }).collect();
    container
        .name
        .clone()
        .or(annotated)
        .or_else(|| stored_name(container, id))
        .unwrap_or_else(short_id)
}

fn stored_name(container: &Container, id: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Docker {
        #[serde(rename = "Name")]
        name: String,
    }
    #[derive(Deserialize)]
    struct Podman {
        id: String,
        #[serde(default)]
        names: Vec<String>,
    }
    // Podman's bundle is <storage>/<id>/userdata, and Docker mounts <containers>/<id>/hostname.
    if container.bundle.ends_with(Path::new(id).join("userdata")) {
        let all: Vec<Podman> = read(&container.bundle.parent()?.with_file_name("containers.json"))?;
        return all.into_iter().find(|container| container.id == id)?.names.into_iter().next();
    }
    let hostname = Path::new(id).join("hostname");
    let source = container.bound().find(|source| source.ends_with(&hostname))?;
    let container: Docker = read(&source.with_file_name("config.v2.json"))?;
    Some(container.name.trim_start_matches('/').to_owned())
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&file::read(path, MAX_SIZE).ok()?).ok()
}
