//! The name that an engine has for a container. Docker and Podman do not put it in the bundle,
//! but the bundle shows where they keep it.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::linux::file;
use crate::oci::bundle::Bundle;

/// A name is not worth more of a start's time.
const MAX_SIZE: usize = 1 << 20;

pub fn container_name(bundle: &Bundle, id: &str) -> Option<String> {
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
    if bundle.dir.ends_with(Path::new(id).join("userdata")) {
        let all: Vec<Podman> = read(&bundle.dir.parent()?.with_file_name("containers.json"))?;
        return all.into_iter().find(|container| container.id == id)?.names.into_iter().next();
    }
    let hostname = Path::new(id).join("hostname");
    let source = bundle
        .mounts()
        .filter_map(|mount| mount.bound)
        .find(|source| source.ends_with(&hostname))?;
    let container: Docker = read(&source.with_file_name("config.v2.json"))?;
    Some(container.name.trim_start_matches('/').to_owned())
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&file::read(path, MAX_SIZE).ok()?).ok()
}
