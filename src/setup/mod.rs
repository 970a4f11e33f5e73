//! `rungpuctl setup`: which changes take this host to a working GPU container, and making them.
//!
//! The steps are found by comparing the host with what it should be, and each is all or nothing. So a
//! second run finds only what the first could not do.

pub mod lab;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rungpu_linux::processes;
use rungpu_runtime::config::{Config, Loaded, Scheduler};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::installation::sibling;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::text::OneLine;
use rungpu_runtime::{cdi, makes};

use crate::engine::docker::Runtimes;
use crate::engine::register::{self, Options, Target};
use crate::engine::saved::{self, Saved};
use crate::engine::{self, Edited, Engine, dockerd};
use crate::specs::{self, Shape};

const SHIM: &str = "rungpu";

pub enum Step {
    /// With the file that gets it.
    Register(Runtime, PathBuf),
    /// With the text that its config had before, which is put back if the daemon refuses the new one.
    ReloadDocker(String),
    WriteSpec(Vendor, PathBuf),
    Lab(Box<lab::NewConfig>),
}

/// One that an engine is to have.
pub struct Runtime {
    engine: Engine,
    name: &'static str,
    /// The name under which the engine calls the shim.
    program: &'static str,
    is_default: bool,
}

pub struct Plan {
    /// Docker and Podman, as far as they are installed and no kubelet depends on them.
    pub engines: Vec<Engine>,
    pub steps: Vec<Step>,
    /// A sentence for each thing that is left as it is on purpose.
    pub notes: Vec<String>,
}

impl Plan {
    pub fn for_this_host(is_for_lab: bool, loaded: &Loaded) -> Result<Self> {
        let config = loaded.strict()?;
        let mut plan = Self { engines: Vec::new(), steps: Vec::new(), notes: Vec::new() };
        plan.find_engines();
        // AMD's containers ask by their nodes, and a lab's or a job's by a variable. None names a runtime.
        let wants_default = is_for_lab
            || config.allocator.scheduler == Some(Scheduler::Slurm)
            || makes::first(config) == Vendor::Amd;
        for engine in plan.engines.clone() {
            plan.add_engine(engine, wants_default, config)?;
        }
        if !plan.engines.is_empty() {
            for vendor in makes::served(config) {
                let path = missing_spec(vendor, config)?;
                plan.steps.extend(path.map(|path| Step::WriteSpec(vendor, path)));
            }
        }
        if is_for_lab && let Some(new) = lab::NewConfig::unless_there(loaded)? {
            plan.steps.push(Step::Lab(Box::new(new)));
        }
        Ok(plan)
    }

    fn find_engines(&mut self) {
        self.engines = vec![Engine::Docker, Engine::Podman];
        self.engines.retain(|engine| engine.is_installed());
        if !engine::is_kubernetes_node() {
            return;
        }
        let mut left_alone = "containerd or CRI-O";
        if self.engines.contains(&Engine::Docker) && docker_may_run_pods() {
            self.engines.retain(|engine| *engine != Engine::Docker);
            left_alone = "Docker, containerd or CRI-O";
        }
        self.notes.push(format!(
            "This is a Kubernetes node, so its {left_alone} is left to `rungpuctl register`."
        ));
    }

    fn add_engine(&mut self, engine: Engine, wants_default: bool, config: &Config) -> Result<()> {
        // Its containers would lose their sandbox.
        let other = if wants_default { engine.default_of_another_kind()? } else { None };
        if let Some(other) = &other {
            self.notes.push(format!(
                "{}'s default runtime stays {}, so a container that wants GPUs needs `--runtime rungpu`.",
                engine.title(),
                OneLine(other)
            ));
        }
        let before = self.steps.len();
        for runtime in runtimes_of(engine, wants_default && other.is_none(), config)? {
            let (edited, link) = runtime.register(true, config)?;
            if !edited.changes.is_empty() || link.is_some() {
                self.steps.push(Step::Register(runtime, edited.file));
            }
        }
        // Of a daemon that cannot be asked, `doctor` tells in the end.
        if engine == Engine::Docker
            && dockerd::is_running()
            && let Ok(loaded) = dockerd::runtimes()
        {
            let path = engine.config_path();
            let configured = Runtimes::in_file(&path)?;
            if self.steps.len() > before || !loaded.has_all_of(&configured) {
                self.steps.push(Step::ReloadDocker(Saved::read(&path)?.text().into()));
            }
        }
        Ok(())
    }
}

/// A daemon that is stopped, or does not answer, may.
fn docker_may_run_pods() -> bool {
    let containers = dockerd::is_running().then(dockerd::running_containers).and_then(Result::ok);
    containers.is_none_or(|containers| containers.iter().any(dockerd::Container::is_in_a_pod))
        || processes::pids().any(|pid| processes::name(pid) == "cri-dockerd")
}

/// A config that the daemon refuses now would keep it from starting the next time.
fn reload_docker(old_text: &str) -> Result<()> {
    let path = Engine::Docker.config_path();
    let Err(error) = dockerd::reload(&Runtimes::in_file(&path)?) else { return Ok(()) };
    saved::apply(Saved::read(&path)?.change_to(old_text, false).as_slice())?;
    bail!("{error:#}; {} is back as it was", path.display())
}

fn runtimes_of(engine: Engine, is_default: bool, config: &Config) -> Result<Vec<Runtime>> {
    let mut runtimes = vec![Runtime { engine, name: SHIM, program: SHIM, is_default }];
    if engine != Engine::Docker {
        return Ok(runtimes);
    }
    let configured = Runtimes::in_file(&engine.config_path())?;
    for vendor in makes::served(config) {
        let name = vendor.name();
        // One that works stays as it is, be it ours or that of the maker's toolkit.
        let present = configured.programs.get(name).and_then(|it| runtime::find(&[it]).ok());
        let makers_name = vendor.names().runtime;
        let has_compat = sibling(makers_name).is_ok_and(|program| engine::is_ours(&program));
        let is_plain_shim = present.as_ref().is_some_and(|program| program.ends_with(SHIM));
        if present.is_none() || is_plain_shim {
            let program = if has_compat { makers_name } else { SHIM };
            runtimes.push(Runtime { engine, name, program, is_default: false });
        }
    }
    Ok(runtimes)
}

/// Where to write a CDI spec for the vendor's GPUs, unless there is one or `warm` writes it.
fn missing_spec(vendor: Vendor, config: &Config) -> Result<Option<PathBuf>> {
    let dirs = &config.policy.cdi_spec_dirs;
    let is_warms = vendor == Vendor::Nvidia && specs::nvidia::in_toolkits_place(dirs)?.is_some();
    if is_warms || cdi::has_kind(vendor.names().cdi_kind, dirs) {
        return Ok(None);
    }
    let usual = PathBuf::from("/etc/cdi/rungpu.json");
    let is_free = !config.vendors.is_secondary(vendor) && !usual.exists();
    Ok(Some(if is_free { usual } else { format!("/etc/cdi/rungpu-{}.json", vendor.name()).into() }))
}

impl Runtime {
    fn register(&self, is_dry_run: bool, config: &Config) -> Result<(Edited, Option<PathBuf>)> {
        let target = Target { engine: self.engine, config: None, name: self.name, is_dry_run };
        let options = Options { as_default: self.is_default, ..Options::default() };
        register::register(&target, self.program, &options, config)
    }
}

impl Step {
    pub fn take(&self, config: &Config) -> Result<()> {
        match self {
            Self::Register(runtime, _) => runtime.register(false, config).map(drop),
            Self::ReloadDocker(old_text) => reload_docker(old_text),
            Self::WriteSpec(vendor, path) => {
                let spec = specs::generate(config, &Shape::usual(*vendor))?;
                specs::save(&spec, path)
            }
            Self::Lab(config) => config.install(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Register(Runtime { name, is_default, .. }, file) => {
                let role = if *is_default { ", as the default" } else { "" };
                write!(f, "Add the runtime {name} to {}{role}.", file.display())
            }
            Self::ReloadDocker(_) => f.write_str("Reload Docker. Its containers go on running."),
            Self::WriteSpec(vendor, path) => {
                let kind = vendor.names().cdi_kind;
                write!(f, "Write {}, for `--device {kind}=all`.", path.display())
            }
            Self::Lab(config) => config.fmt(f),
        }
    }
}
