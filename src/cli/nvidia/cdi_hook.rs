//! `nvidia-cdi-hook`: the hooks of the CDI specs that NVIDIA's tools have left on a host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use rungpu_runtime::oci::state::State;

use crate::ways::nvidia_hooks::{self, Task};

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
    let state = || State::read(std::io::stdin().lock());
    let task = match name.as_str() {
        // `update-ldcache` sees from the bundle that the first was asked for. The second gives
        // directories in /dev the mode that today's runtimes give them.
        "enable-cuda-compat" | "chmod" | "--help" | "-h" => return parse().map(drop),
        "apply-cuda-memory-limits" => {
            let cli = parse()?;
            let driver_root = cli.driver_root.as_ref().map(Path::new);
            return nvidia_hooks::limit_memory(&state()?, cli.gpu_id.as_slice(), driver_root);
        }
        "create-symlinks" => {
            Task::CreateLinks(parse()?.link.iter().map(|pair| link(pair)).collect::<Result<_>>()?)
        }
        "update-ldcache" => Task::UpdateLdCache(parse()?.folder),
        "disable-device-node-modification" => parse().map(|_| Task::DisableNodeCreation)?,
        "update-application-profile" => parse().map(|_| Task::WriteApplicationProfile)?,
        // A newer spec must still start its containers.
        _ => {
            log::warn!("skipping the CDI hook {name:?}, which rungpu does not have");
            return Ok(());
        }
    };
    nvidia_hooks::carry_out(task, &state()?)
}

fn link(pair: &str) -> Result<(PathBuf, PathBuf)> {
    let (target, link) = pair.split_once("::").context("--link takes TARGET::LINK")?;
    Ok((target.into(), link.into()))
}
