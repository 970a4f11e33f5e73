//! `nvidia-cdi-hook`: the hooks of the CDI specs that NVIDIA's tools have left on a host.
//!
//! Such a spec has the engine mount the driver, and runs these in the container's namespaces
//! before `pivot_root`. They may have the image's environment, so they read no config.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use rustix::fs::CWD;

use crate::config::Config;
use crate::container::{self, Rootfs};
use crate::driver::{Library, listing, module};
use crate::linux::tree::Node;
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::state::State;
use crate::plan::mounted;
use crate::request::Capabilities;
use crate::version::Version;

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
        known if does_work.contains(&known) => {}
        // A newer spec must still start its containers.
        _ => {
            log::warn!("skipping the CDI hook {name:?}, which rungpu does not have");
            return Ok(());
        }
    }
    let cli = parse()?;
    let bundle = Bundle::open(&State::read(std::io::stdin().lock())?.bundle, SPEC_NAME.as_ref())?;
    let rootfs = Rootfs::new(Node::at(CWD, bundle.rootfs()?)?, &bundle);
    let steps = match name.as_str() {
        "create-symlinks" => {
            let pairs = cli
                .link
                .iter()
                .map(|pair| pair.split_once("::").context("--link takes TARGET::LINK"));
            mounted::links(&pairs.collect::<Result<Vec<_>>>()?)
        }
        "update-application-profile" => mounted::profile(&bundle.gpu_minors()),
        "disable-device-node-modification" => {
            mounted::proc_view(container::proc_dir(&rootfs)?, &module::status_files())
        }
        _ => {
            let in_folders = bundle.mounts().filter(|mount| {
                cli.folder.iter().any(|folder| mount.destination.parent() == Some(folder))
            });
            let libraries: Vec<Library> =
                in_folders.filter_map(|mount| Library::at(&mount.bound?)).collect();
            let cache_file = container::cache_file(&rootfs)?;
            let image = container::read_image(&rootfs, &cache_file, Capabilities::empty())?;
            mounted::loader(&libraries, compat_driver(&bundle).as_ref(), image)
        }
    };
    container::apply_from_inside(&bundle, &rootfs, steps)
}

/// The host's driver, if the spec asks for forward compatibility and the GPUs have it.
fn compat_driver(bundle: &Bundle) -> Option<Version> {
    let is_consumer =
        |gpu: &listing::Listed| gpu.model.contains("GeForce") || gpu.model.contains("TITAN");
    let version = bundle
        .hook_arguments()
        .find_map(|argument| argument.strip_prefix("--host-driver-version="))?;
    let gpus = listing::describe(&listing::bus_ids(), Config::default().nvml_timeout);
    Version::parse(version).filter(|_| !gpus.iter().any(is_consumer))
}
