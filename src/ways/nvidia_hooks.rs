//! The way in for the hooks of the CDI specs that NVIDIA's tools have left on a host.
//!
//! Such a spec has the engine mount the driver, and runs these in the container's namespaces
//! before `pivot_root`. They may have the image's environment, so they read no config. They take no
//! lease either: each does one part of what our own hook does.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::container::{Rootfs, Target};
use rungpu_runtime::driver::{Library, Refresh};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes::nvidia::{image, listing, module, plan, request};
use rungpu_runtime::oci::bundle::{Bundle, SPEC_NAME};
use rungpu_runtime::oci::state::State;
use rungpu_runtime::plan::{Plan, Step};
use rungpu_runtime::request::{Capabilities, Container, Mount};
use rungpu_runtime::start::activate::{Activation, activate};
use rungpu_runtime::start::memory::{self, Cap};
use rungpu_runtime::version::Version;
use rungpu_runtime::{makes, select};

pub enum Task {
    /// Each pair is a link's target, and its path.
    CreateLinks(Vec<(PathBuf, PathBuf)>),
    /// For the libraries that the spec has mounted in these directories.
    UpdateLdCache(Vec<PathBuf>),
    DisableNodeCreation,
    WriteApplicationProfile,
}

pub fn carry_out(task: Task, state: &State) -> Result<()> {
    let container = open(state)?;
    let target = Target::current_namespace(&container)?;
    let steps = match task {
        Task::CreateLinks(links) => {
            // A file that is in the link's place stays.
            let step = |(target, link)| Step::link(link, target, Path::new("")).optional();
            links.into_iter().map(step).collect()
        }
        Task::UpdateLdCache(dirs) => update_ld_cache(&container, &target.rootfs, &dirs)?,
        Task::DisableNodeCreation => cover_proc(&container, &target.rootfs)?,
        Task::WriteApplicationProfile => {
            plan::profile(container.gpu_minors(Vendor::Nvidia).map(|minor| minor.0))
        }
    };
    activate(
        Activation { plan: Plan { steps, ..Plan::default() }, ..Activation::default() },
        &target,
    )
}

/// Unlike the other hooks, this one runs on the host. Opening the target makes sure of that.
pub fn limit_memory(state: &State, uuids: &[String], driver_root: Option<&Path>) -> Result<()> {
    let container = open(state)?;
    let Some(limits) = request::memory_limits(&container.env)? else { return Ok(()) };
    let target = Target::process(state.pid, &container)?;
    let loaded = Loaded::read().with_driver_root(driver_root);
    let config = loaded.strict()?;
    let host = makes::discover(Vendor::Nvidia, config, Refresh::Never)?;
    let devices = select::by_uuids(uuids, &host)?;
    memory::warn_if_ignored(Some(limits), &host, &devices);
    let cap = Cap::new(&host, &devices, Some(limits), None, config.nvml_timeout);
    activate(Activation { cap, ..Activation::default() }, &target)
}

fn open(state: &State) -> Result<Container> {
    Bundle::open(&state.bundle, Path::new(SPEC_NAME))?.container(&state.id)
}

/// Every GPU stays in sight, as those specs have it.
fn cover_proc(container: &Container, rootfs: &Rootfs) -> Result<Vec<Step>> {
    match image::proc_dir(rootfs)? {
        Some(dir) if !container.has_uncovered_proc => {
            Ok(plan::proc_view(&dir, &module::status_files(), &["gpus", "capabilities"]))
        }
        _ => Ok(Vec::new()),
    }
}

fn update_ld_cache(container: &Container, rootfs: &Rootfs, dirs: &[PathBuf]) -> Result<Vec<Step>> {
    let is_inside = |mount: &&Mount| dirs.iter().any(|dir| mount.destination.parent() == Some(dir));
    let mounts = container.mounts.iter().filter(is_inside);
    let libraries = Vec::from_iter(mounts.filter_map(|mount| Library::at(mount.bound.as_ref()?)));
    let chosen = Vec::from_iter(&libraries);
    let cache_file = image::cache_file(rootfs)?;
    let image = image::read_image(rootfs, &cache_file, Capabilities::empty())?;
    let use_compat = match (&image.compat, compat_driver(container)) {
        (Some(compat), Some(driver)) => plan::compat::obstacle(compat, &driver, &[]).is_none(),
        _ => false,
    };
    Ok(plan::with_loader(plan::library_steps(&chosen, &image), &chosen, use_compat, image))
}

/// The host's driver, if the spec asks for forward compatibility and the GPUs have it.
fn compat_driver(container: &Container) -> Option<Version> {
    let mut arguments = container.hooks.iter().flat_map(|hook| &hook.args);
    // Only a Jetson's spec has this, and its libraries for that are of another kind.
    if arguments.clone().any(|argument| argument.starts_with("--host-cuda-version")) {
        return None;
    }
    let version = arguments.find_map(|argument| argument.strip_prefix("--host-driver-version="))?;
    let is_consumer =
        |gpu: &listing::Listed| gpu.model.contains("GeForce") || gpu.model.contains("TITAN");
    let gpus = listing::describe(&listing::bus_ids(), Config::default().nvml_timeout);
    if gpus.iter().any(is_consumer) { None } else { Version::parse(version) }
}
