//! `nvidia-cdi-hook`: the hooks of the CDI specs that NVIDIA's tools have left on a host.
//!
//! Such a spec has the engine mount the driver, and runs these in the container's namespaces
//! before `pivot_root`. They may have the image's environment, so they read no config.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;

use crate::config::{Config, Loaded};
use crate::container::{self, Rootfs, Target};
use crate::driver::{Host, Library, Refresh, listing, module};
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::state::State;
use crate::plan::{self, Step};
use crate::request::{self, Capabilities, Container, Mount};
use crate::version::Version;
use crate::{select, start};

/// The flags of all the hooks together.
#[derive(Parser)]
#[command(name = "nvidia-cdi-hook")]
struct Cli {
    /// create-symlinks, update-ldcache, enable-cuda-compat, disable-device-node-modification,
    /// update-application-profile or chmod
    name: Option<String>,
    #[arg(long, value_name = "TARGET::LINK")]
    link: Vec<String>,
    #[arg(long)]
    folder: Vec<PathBuf>,
    #[arg(long)]
    host_driver_version: Option<String>,
    /// Has no effect: ldconfig is never run
    #[arg(long)]
    ldconfig_path: Option<PathBuf>,
    #[arg(long, value_parser = ["755"])]
    mode: Option<String>,
    #[arg(long)]
    path: Vec<PathBuf>,
    #[arg(long)]
    driver_root: Option<String>,
    #[arg(long, value_name = "UUID")]
    gpu_id: Option<String>,
}

pub fn run(args: Vec<OsString>) -> Result<()> {
    let name = args.first().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
    let parse =
        || super::parse_from::<Cli>([OsString::new()].into_iter().chain(args.iter().cloned()));
    let does_work = [
        "create-symlinks",
        "update-ldcache",
        "disable-device-node-modification",
        "update-application-profile",
    ];
    match name.as_str() {
        // `update-ldcache` sees from the bundle that the first was asked for. The second gives
        // directories in /dev the mode that today's runtimes give them.
        "enable-cuda-compat" | "chmod" | "--help" | "-h" => return parse().map(drop),
        "apply-cuda-memory-limits" => return limit_memory(&parse()?),
        known if does_work.contains(&known) => {}
        // A newer spec must still start its containers.
        _ => {
            log::warn!("skipping the CDI hook {name:?}, which rungpu does not have");
            return Ok(());
        }
    }
    let cli = parse()?;
    let state = State::read(std::io::stdin().lock())?;
    let container = Bundle::open(&state.bundle, SPEC_NAME.as_ref())?.container(&state.id)?;
    let target = Target::current_namespace(&container)?;
    target.apply(match name.as_str() {
        "create-symlinks" => cli.link.iter().map(|pair| link(pair)).collect::<Result<_>>()?,
        "update-application-profile" => plan::profile(container.gpu_minors()),
        "disable-device-node-modification" => {
            // Every GPU stays in sight, as those specs have it.
            let view = |dir: PathBuf| {
                plan::proc_view(&dir, &module::status_files(), &["gpus", "capabilities"])
            };
            container::proc_dir(&target.rootfs)?
                .filter(|_| !container.has_uncovered_proc)
                .map(view)
                .unwrap_or_default()
        }
        _ => update_ldcache(&container, &target.rootfs, &cli.folder)?,
    })
}

/// Unlike the other hooks, this one runs on the host. Opening the target makes sure of that.
fn limit_memory(cli: &Cli) -> Result<()> {
    let state = State::read(std::io::stdin().lock())?;
    let container = Bundle::open(&state.bundle, SPEC_NAME.as_ref())?.container(&state.id)?;
    let Some(limits) = request::memory_limits(&container.env)? else { return Ok(()) };
    let target = Target::process(state.pid, &container)?;
    let loaded = Loaded::read().with_driver_root(cli.driver_root.as_ref().map(Path::new));
    let host = Host::load(loaded.strict()?, Refresh::Never)?;
    let devices = select::by_uuids(cli.gpu_id.as_slice(), &host)?;
    start::memory::warn_if_ignored(Some(limits), &host, &devices);
    start::memory::cap(&host, loaded.strict()?, &devices, &target, Some(limits), None)
}

/// A file that is in the link's place stays.
fn link(pair: &str) -> Result<Step> {
    let (target, link) = pair.split_once("::").context("--link takes TARGET::LINK")?;
    Ok(Step::link(link, target, Path::new("")).optional())
}

/// The driver's libraries are those that the spec has mounted in these folders.
fn update_ldcache(
    container: &Container,
    rootfs: &Rootfs,
    folders: &[PathBuf],
) -> Result<Vec<Step>> {
    let is_inside =
        |mount: &&Mount| folders.iter().any(|dir| mount.destination.parent() == Some(dir));
    let mounts = container.mounts.iter().filter(is_inside);
    let libraries = Vec::from_iter(mounts.filter_map(|mount| Library::at(mount.bound.as_ref()?)));
    let (chosen, cache_file) = (Vec::from_iter(&libraries), container::cache_file(rootfs)?);
    let image = container::read_image(rootfs, &cache_file, Capabilities::empty())?;
    let compat = image.compat.as_ref().zip(compat_driver(container));
    let use_compat = compat
        .is_some_and(|(compat, driver)| plan::compat_obstacle(compat, &driver, &[]).is_none());
    Ok(plan::with_loader(plan::library_steps(&chosen, &image), &chosen, use_compat, image))
}

/// The host's driver, if the spec asks for forward compatibility and the GPUs have it.
fn compat_driver(container: &Container) -> Option<Version> {
    let is_consumer =
        |gpu: &listing::Listed| gpu.model.contains("GeForce") || gpu.model.contains("TITAN");
    let version = container
        .hooks
        .iter()
        .flat_map(|hook| &hook.args)
        .find_map(|argument| argument.strip_prefix("--host-driver-version="))?;
    let gpus = listing::describe(&listing::bus_ids(), Config::default().nvml_timeout);
    Version::parse(version).filter(|_| !gpus.iter().any(is_consumer))
}
