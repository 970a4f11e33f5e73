//! What Docker stores of a container, in `<data root>/containers/<id>`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::read;
use crate::request::Container;

/// Where the daemon writes its pid, unless it is told otherwise.
pub const PID_FILE: &str = "/run/docker.pid";

/// A container's `config.v2.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Created {
    #[serde(deserialize_with = "date")]
    pub created: SystemTime,
    /// It begins with a slash.
    pub name: String,
    pub config: Settings,
    #[serde(rename = "HasBeenStartedBefore")]
    pub has_run: bool,
    pub state: State,
    mount_points: Option<BTreeMap<String, MountPoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Settings {
    /// As it was typed.
    pub image: String,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub user: String,
    pub tty: bool,
    pub labels: Option<BTreeMap<String, String>>,
    attach_stdin: bool,
    attach_stdout: bool,
    attach_stderr: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct State {
    pub running: bool,
    pub restarting: bool,
    /// Why its last start failed.
    pub error: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct MountPoint {
    source: PathBuf,
}

/// A container's `hostconfig.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct HostConfig {
    pub device_requests: Option<Vec<DeviceRequest>>,
    pub auto_remove: bool,
    pub restart_policy: RestartPolicy,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct RestartPolicy {
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct DeviceRequest {
    pub driver: String,
    pub count: i64,
}

impl HostConfig {
    pub fn of(container: &Container) -> Option<Self> {
        read(&dir_of(container)?.join("hostconfig.json")).ok()
    }
}

impl Created {
    pub fn of(container: &Container) -> Option<Self> {
        Self::read(&dir_of(container)?).ok()
    }

    pub fn read(dir: &Path) -> Result<Self> {
        read(&dir.join("config.v2.json"))
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        Some(self.config.labels.as_ref()?.get(name)?)
    }

    /// Whether Compose has made it, and not by `compose run`.
    pub fn is_service(&self) -> bool {
        self.label("com.docker.compose.oneoff") == Some("False")
    }

    pub fn is_attached(&self) -> bool {
        self.config.attach_stdin || self.config.attach_stdout || self.config.attach_stderr
    }

    pub fn mounts(&self, source: &Path) -> bool {
        self.mount_points.iter().flatten().any(|(_, mount)| mount.source == source)
    }

    /// One with these settings, that is about to start.
    #[cfg(test)]
    pub fn sample(config: &str) -> Self {
        let text = format!(
            r#"{{"Created": "2026-01-02T03:04:05.678901234Z", "Name": "/bold_curie", "State": {{}},
            "HasBeenStartedBefore": false, "MountPoints": {{"/work": {{"Source": "/home/ann"}}}},
            "Config": {config}}}"#
        );
        serde_json::from_str(&text).unwrap()
    }
}

/// `None` if the container is not Docker's.
pub fn dir_of(container: &Container) -> Option<PathBuf> {
    let own = Path::new("containers").join(container.id.as_ref().filter(|id| !id.is_empty())?);
    // Docker binds `hostname`, `hosts` and `resolv.conf` from there.
    if let Some(dir) = container.bound().filter_map(Path::parent).find(|dir| dir.ends_with(&own)) {
        return Some(dir.to_owned());
    }
    // Those may be the files of another container, whose network it joins, or the user's own. But
    // each storage driver has the root in the data root too. Docker's namespace in containerd is
    // `moby`, with the ids appended if it remaps users.
    let namespace = container.bundle.parent()?.file_name()?;
    if !namespace.as_encoded_bytes().starts_with(b"moby") {
        return None;
    }
    let above_root = container.root.as_ref()?.ancestors().skip(1);
    above_root.map(|dir| dir.join(&own)).find(|dir| dir.is_dir())
}

fn date<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
    humantime::parse_rfc3339(&String::deserialize(from)?).map_err(D::Error::custom)
}
