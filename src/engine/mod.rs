//! The config files of Docker, containerd, CRI-O and Podman.
//!
//! Each is edited as text, so that all but our own lines stay as they are. What `unregister`
//! must put back is noted in the file itself, and so travels with a copy of it. The functions for
//! each engine only read: they return the changes, and [`register`] makes them.

mod containerd;
mod crio;
pub mod docker;
pub mod dockerd;
pub mod gpus_flag;
mod json_text;
mod layers;
pub mod podman;
pub mod register;
pub mod saved;
#[cfg(test)]
mod tests;
mod toml_file;
pub mod toml_text;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rungpu_linux::{file, processes, user};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::installation::{HOOK_NAME, sibling};
use rungpu_runtime::oci::runtime;

use containerd::k3s;
use saved::Change;
use toml_text::TomlText;

pub use self::containerd::has_containerd_2;

const NVIDIAS_PROGRAM: &str = "nvidia-container-runtime";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Docker,
    Containerd,
    #[value(alias = "cri-o")]
    Crio,
    Podman,
}

#[derive(Clone, Copy)]
pub struct Registration<'a> {
    pub name: &'a str,
    pub as_default: bool,
    /// Also turn on the engine's own support for CDI.
    pub enable_cdi: bool,
    /// Put a new runtime into this file, and have the engine read it.
    pub drop_in: Option<&'a Path>,
    /// The config as the engine itself prints it, to copy the default runtime's settings from.
    pub live: Option<&'a TomlText>,
    /// The path at which the engine is to call the shim, so that it hands over to this runtime.
    pub shim_over: &'a dyn Fn(&str) -> String,
    /// Whether a program that the config names is the shim already.
    pub is_shim: &'a dyn Fn(&str) -> bool,
    /// Asked only if containerd's file does not show it.
    pub has_containerd_2: fn() -> bool,
}

/// What is to change in an engine's config, and what its owner should know.
#[derive(Default)]
pub struct Edited {
    /// The file that has the runtime, or that was asked for.
    pub file: PathBuf,
    pub changes: Vec<Change>,
    /// A sentence for each thing that `unregister` took back.
    pub undone: Vec<String>,
    /// `unregister` left the runtime, with the program that it called before `register`.
    pub is_handed_back: bool,
    pub notes: Vec<String>,
    /// A reload is not enough for the engine to take the changes.
    pub needs_restart: bool,
}

impl Edited {
    fn of(file: &Path) -> Self {
        Self { file: file.to_owned(), ..Self::default() }
    }

    fn removed_runtime(&mut self, file: &Path, name: &str) {
        self.undone.push(format!("Removed the runtime {name} from {}.", file.display()));
    }

    fn restored_program(&mut self, file: &Path, name: &str, program: &str) {
        let file = file.display();
        self.is_handed_back = true;
        self.undone.push(format!("The runtime {name} in {file} calls {program} again."));
    }

    fn restored_default(&mut self, file: &Path, name: Option<&str>) {
        self.undone.push(match name {
            Some(name) => format!("The default runtime in {} is {name} again.", file.display()),
            None => format!("Removed the choice of a default runtime from {}.", file.display()),
        });
    }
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

    /// In a sentence.
    pub fn title(self) -> &'static str {
        match self {
            Self::Docker => "Docker",
            Self::Containerd => "containerd",
            Self::Crio => "CRI-O",
            Self::Podman => "Podman",
        }
    }

    /// The file that we edit unless we are told another.
    pub fn config_path(self) -> PathBuf {
        self.config_paths().swap_remove(0)
    }

    /// The same for each copy of the engine on this host. k3s and RKE2 bring their own containerd,
    /// which comes first: the other one on such a host is usually Docker's.
    pub fn config_paths(self) -> Vec<PathBuf> {
        let base = user::config_dir();
        match self {
            Self::Docker => vec![base.join("docker/daemon.json")],
            Self::Containerd if !user::is_admin() => vec![containerd::usual_path()],
            Self::Containerd => [k3s::templates(), vec![containerd::usual_path()]].concat(),
            Self::Crio => vec![base.join("crio/crio.conf.d/99-rungpu.conf")],
            Self::Podman => vec![podman::config_path()],
        }
    }

    /// Root's, which an ordinary user's engine reads too, or whose daemon they talk to.
    pub fn system_config_path(self) -> PathBuf {
        let path = match self {
            Self::Docker => "docker/daemon.json",
            Self::Containerd => "containerd/config.toml",
            Self::Crio => "crio/crio.conf.d/99-rungpu.conf",
            Self::Podman => "containers/containers.conf",
        };
        Path::new("/etc").join(path)
    }

    /// The files that go with the one at `path` are read too, and are changed where they would
    /// override it.
    pub fn register(self, path: &Path, registration: &Registration) -> Result<Edited> {
        match self {
            Self::Docker => docker::register(path, registration),
            Self::Containerd if k3s::is_template(path) => k3s::register(path, registration),
            Self::Containerd => containerd::register(path, registration),
            Self::Crio => crio::register(path, registration),
            Self::Podman => podman::register(path, registration),
        }
    }

    pub fn unregister(self, path: &Path, name: &str) -> Result<Edited> {
        match self {
            Self::Docker => docker::unregister(path, name),
            Self::Containerd if k3s::is_template(path) => k3s::unregister(path, name),
            Self::Containerd => containerd::unregister(path, name),
            Self::Crio => crio::unregister(path, name),
            Self::Podman => podman::unregister(path, name),
        }
    }

    /// The command that makes the engine read its config again.
    pub fn reload_command(self, edited: &Edited) -> Option<String> {
        let systemctl = if user::is_admin() { "systemctl" } else { "systemctl --user" };
        let action = match (self, k3s::distribution(&edited.file)) {
            (Self::Docker, _) if edited.needs_restart => "restart docker",
            (Self::Docker, _) => "reload docker",
            // A node has one of the two units.
            (Self::Containerd, Some("rke2")) => "try-restart 'rke2-*'",
            (Self::Containerd, Some(_)) if has_unit("k3s-agent") => "restart k3s-agent",
            (Self::Containerd, Some(_)) => "restart k3s",
            (Self::Containerd, None) => "restart containerd",
            (Self::Crio, _) => "restart crio",
            (Self::Podman, _) => return None,
        };
        Some(format!("{systemctl} {action}"))
    }

    /// Runs `command` in a container that has a GPU.
    pub fn trial_command(self, name: &str, command: &str) -> String {
        match self {
            Self::Docker => {
                format!("docker run --rm --runtime {name} -e RUNGPU_COUNT=1 debian {command}")
            }
            Self::Podman => {
                format!("podman --runtime {name} run --rm -e RUNGPU_COUNT=1 debian {command}")
            }
            Self::Containerd | Self::Crio => format!(
                "kubectl run gpu --rm -i --restart=Never --image=debian --env=RUNGPU_COUNT=1 \
                 --overrides='{{\"spec\":{{\"runtimeClassName\":\"{name}\"}}}}' -- {command}"
            ),
        }
    }

    /// The config that containerd or CRI-O says it has.
    pub fn live_config(self, program: Option<&str>, file: Option<&Path>) -> Result<TomlText> {
        let program = program.unwrap_or(self.name());
        let mut command = Command::new(program);
        if self == Self::Crio {
            command.args(["status", "config"]);
        } else {
            if let Some(file) = file.filter(|file| file.exists()) {
                command.arg("--config").arg(file);
            }
            command.args(["config", "dump"]);
        }
        let mut ask = || {
            let output = command.output()?;
            let complaint = String::from_utf8_lossy(&output.stderr);
            ensure!(output.status.success(), "{}", complaint.lines().last().unwrap_or("it failed"));
            TomlText::parse(&String::from_utf8_lossy(&output.stdout))
        };
        ask().with_context(|| {
            format!("--config-source=command cannot get the config from {program}")
        })
    }

    /// The default runtime of Docker or Podman, if that is one which the shim cannot stand in for, such
    /// as gVisor's or Kata's.
    pub fn default_of_another_kind(self) -> Result<Option<String>> {
        let (name, programs) = match self {
            Self::Docker => {
                let docker::Runtimes { default, mut programs } =
                    docker::Runtimes::in_file(&self.config_path())?;
                let program = default.as_ref().and_then(|name| programs.remove(name));
                (default, Vec::from_iter(program))
            }
            Self::Podman => podman::default_runtime()?,
            Self::Containerd | Self::Crio => return Ok(None),
        };
        let can_stand_in = |program: &String| is_like_runc(program) || names_shim(program);
        Ok(name.filter(|name| !can_stand_in(programs.first().unwrap_or(name))))
    }

    pub fn is_installed(self) -> bool {
        let program = if self == Self::Docker { "dockerd" } else { self.name() };
        runtime::find(&[program]).is_ok() || self.config_paths().len() > 1
    }

    /// The paths of the shim in the config that `path` is a part of, under our name or a vendor's.
    pub fn registered_programs(self, path: &Path) -> Result<Vec<String>> {
        let mut programs = match self {
            Self::Docker => docker::Runtimes::in_file(path)?.programs.into_values().collect(),
            Self::Containerd if k3s::is_template(path) => k3s::programs(path)?,
            Self::Containerd => containerd::programs(path)?,
            Self::Crio => crio::layers(path)?.all_programs(),
            Self::Podman => podman::programs(path)?,
        };
        programs.retain(|program| names_shim(program));
        Ok(programs)
    }
}

/// Whether a kubelet runs its pods here.
pub fn is_kubernetes_node() -> bool {
    let is_kubelet = |pid| processes::name(pid) == "kubelet";
    !k3s::templates().is_empty() || processes::pids().any(is_kubelet)
}

/// Whether this program is one of ours, under whatever name.
pub fn is_ours(program: &Path) -> bool {
    let mut ours = ["rungpu", HOOK_NAME].into_iter().flat_map(sibling);
    ours.any(|ours| file::is_same(program, &ours))
}

fn names_shim(program: &str) -> bool {
    let name = file_name(program);
    name == "rungpu" || Vendor::ALL.iter().any(|vendor| vendor.names().runtime == name)
}

fn has_unit(name: &str) -> bool {
    Path::new(&format!("/etc/systemd/system/{name}.service")).exists()
}

/// Refuses to change a runtime that has our name but nothing to do with GPUs.
fn ensure_is_ours(file: &Path, name: &str, program: Option<&str>) -> Result<()> {
    let is_for_gpus = |name: &str| {
        name.starts_with("rungpu") || Vendor::ALL.iter().any(|it| name.starts_with(it.name()))
    };
    ensure!(
        program.is_some_and(|program| is_for_gpus(file_name(program)) || is_for_gpus(name)),
        "the runtime {name} in {} calls neither rungpu nor a vendor's runtime; choose another name",
        file.display()
    );
    Ok(())
}

/// Whether the shim can stand in for a runtime. A GPU vendor's would inject a second time.
fn is_like_runc(program: &str) -> bool {
    let name = file_name(program);
    ["runc", "crun", "youki"].iter().any(|known| name.contains(known)) && !name.contains("sysbox")
}

fn file_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// What an installed program prints for `--version`.
fn version_line(program: &str) -> Option<String> {
    let output = Command::new(runtime::find(&[program]).ok()?).arg("--version").output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
