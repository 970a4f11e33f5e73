//! The config files of Docker, containerd, CRI-O and Podman.
//!
//! Each is edited as text, so that all but our own lines stay as they are. What `unregister`
//! must put back is noted in the file itself, and so travels with a copy of it.

mod containerd;
mod crio;
mod docker;
mod k3s;
mod podman;
#[cfg(test)]
mod tests;
mod toml_file;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::linux::{file, user};
use crate::oci::runtime;
use crate::text;

const MAX_SIZE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Docker,
    Containerd,
    Crio,
    Podman,
}

pub struct Registration<'a> {
    pub name: &'a str,
    pub as_default: bool,
    /// The path at which the engine is to call the shim, so that it hands over to this runtime.
    pub shim_over: &'a dyn Fn(&str) -> String,
}

/// A config file's new text, and what its owner should know.
#[derive(Default)]
pub struct Edited {
    pub text: String,
    pub notes: Vec<String>,
}

impl Engine {
    /// As the command line spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Containerd => "containerd",
            Self::Crio => "crio",
            Self::Podman => "podman",
        }
    }

    /// The file that we edit unless we are told another.
    pub fn config_path(self) -> PathBuf {
        let base = user::config_dir();
        match self {
            Self::Docker => base.join("docker/daemon.json"),
            Self::Containerd => {
                let usual = base.join("containerd/config.toml");
                k3s::template().filter(|_| !usual.exists()).unwrap_or(usual)
            }
            Self::Crio => base.join("crio/crio.conf.d/99-rungpu.conf"),
            Self::Podman => base.join("containers/containers.conf"),
        }
    }

    /// `old` is the text of the file at `path`. The files that go with it are read too.
    pub fn register(self, path: &Path, old: &str, registration: &Registration) -> Result<Edited> {
        edit_as_saved(path, old, |text| match self {
            Self::Docker => docker::register(text, registration),
            Self::Containerd if k3s::is_template(path) => k3s::register(path, text, registration),
            Self::Containerd => containerd::register(path, text, registration),
            Self::Crio => crio::register(path, text, registration),
            Self::Podman => podman::register(text, registration),
        })
    }

    pub fn unregister(self, path: &Path, old: &str, name: &str) -> Result<Edited> {
        edit_as_saved(path, old, |text| {
            let text = match self {
                Self::Docker => docker::unregister(text, name)?,
                Self::Containerd if k3s::is_template(path) => k3s::unregister(text, name),
                Self::Containerd => containerd::unregister(text, name)?,
                Self::Crio => crio::unregister(text, name)?,
                Self::Podman => podman::unregister(text, name)?,
            };
            Ok(Edited { text, notes: Vec::new() })
        })
    }

    /// The command that makes the engine read the file again.
    pub fn reload_command(self, path: &Path) -> Option<String> {
        let systemctl = if user::is_admin() { "systemctl" } else { "systemctl --user" };
        let action = match self {
            Self::Docker => "reload docker",
            Self::Containerd if k3s::is_template(path) => "restart k3s",
            Self::Containerd => "restart containerd",
            Self::Crio => "restart crio",
            Self::Podman => return None,
        };
        Some(format!("{systemctl} {action}"))
    }

    pub fn trial_command(self, name: &str) -> String {
        match self {
            Self::Docker => {
                format!("docker run --rm --runtime {name} -e RUNGPU_COUNT=1 debian nvidia-smi")
            }
            Self::Podman => {
                format!("podman --runtime {name} run --rm -e RUNGPU_COUNT=1 debian nvidia-smi")
            }
            Self::Containerd | Self::Crio => format!(
                "kubectl run gpu --rm -i --restart=Never --image=debian --env=RUNGPU_COUNT=1 \
                 --overrides='{{\"spec\":{{\"runtimeClassName\":\"{name}\"}}}}' -- nvidia-smi"
            ),
        }
    }

    pub fn is_installed(self) -> bool {
        runtime::find(&[if self == Self::Docker { "dockerd" } else { self.name() }]).is_ok()
    }

    /// The paths of the shim in the file, under our name or NVIDIA's.
    pub fn registered_programs(self, path: &Path) -> Result<Vec<String>> {
        let text = read(path)?;
        // Only for the error that a file gets if it cannot be parsed.
        self.unregister(path, &text, "rungpu")?;
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let is_shim =
            |word: &&str| word.ends_with("/rungpu") || word.ends_with("nvidia-container-runtime");
        let strings = lines.flat_map(|line| line.split(['"', '\'']));
        Ok(strings.filter(is_shim).map(str::to_owned).collect())
    }
}

/// The text of a config file. A missing one is empty.
pub fn read(path: &Path) -> Result<String> {
    let bytes = match file::read(path, MAX_SIZE) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    String::from_utf8(bytes).map_err(|error| {
        let line = text::line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        anyhow::anyhow!(
            "{}: line {line} is not UTF-8; save the file in that encoding",
            path.display()
        )
    })
}

/// Gives `edit` plain text, and its result the file's own byte order mark and line ends.
fn edit_as_saved(
    path: &Path,
    old: &str,
    edit: impl FnOnce(&str) -> Result<Edited>,
) -> Result<Edited> {
    let (mark, text) = old.strip_prefix('\u{feff}').map_or(("", old), |text| ("\u{feff}", text));
    let plain = text.replace("\r\n", "\n");
    let mut edited = edit(&plain).with_context(|| format!("{} was left alone", path.display()))?;
    edited.text = match text.contains("\r\n") {
        _ if edited.text == plain => old.to_owned(),
        true => format!("{mark}{}", edited.text.replace('\n', "\r\n")),
        false => format!("{mark}{}", edited.text),
    };
    Ok(edited)
}

/// Whether the shim can stand in for a runtime. NVIDIA's would inject a second time.
fn is_like_runc(program: &str) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    ["runc", "crun", "youki"].iter().any(|known| name.contains(known)) && !name.contains("sysbox")
}
