//! `nvidia-cdi-hook`: the hooks of the CDI specs that NVIDIA's tools have left on a host.

use std::ffi::OsString;
use std::fs::File;
use std::io;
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
    /// Has no effect: a Jetson's containers get the host's libcuda
    #[arg(long)]
    host_cuda_version: Option<String>,
    /// Has no effect: only /usr/local/cuda/compat is looked at
    #[arg(long)]
    cuda_compat_container_root: Option<PathBuf>,
    /// Has no effect: ldconfig is never run
    #[arg(long)]
    ldconfig_path: Option<PathBuf>,
    #[arg(long, value_parser = ["755", "0755"])]
    mode: Option<String>,
    #[arg(long)]
    path: Vec<PathBuf>,
    #[arg(long)]
    driver_root: Option<String>,
    #[arg(long, value_name = "UUID")]
    gpu_id: Option<String>,
    /// Read the container's state from this file instead of stdin
    #[arg(long, value_name = "FILE")]
    container_spec: Option<PathBuf>,
    /// Has no effect
    #[arg(long, short, overrides_with = "debug")]
    debug: bool,
    /// Has no effect
    #[arg(long, overrides_with = "quiet")]
    quiet: bool,
}

pub fn run(args: Vec<OsString>) -> Result<()> {
    let is_general = |arg: &&OsString| ["--debug", "-d", "--quiet"].iter().any(|it| arg == it);
    let name = args.iter().find(|arg| !is_general(arg)).map(|name| name.to_string_lossy());
    let name = name.unwrap_or_default().into_owned();
    let parse =
        || super::parse_from::<Cli>([OsString::new()].into_iter().chain(args.iter().cloned()));
    let state = || parse()?.state();
    let task = match name.as_str() {
        // `update-ldcache` sees from the bundle that the first was asked for. The second gives
        // directories in /dev the mode that today's runtimes give them.
        "enable-cuda-compat" | "chmod" | "noop" | "--help" | "-h" => return parse().map(drop),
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

impl Cli {
    fn state(&self) -> Result<State> {
        let named = self.container_spec.as_deref().filter(|path| *path != Path::new("-"));
        let Some(path) = named else { return State::read(io::stdin().lock()) };
        State::read(File::open(path).with_context(|| format!("cannot open {}", path.display()))?)
    }
}

fn link(pair: &str) -> Result<(PathBuf, PathBuf)> {
    let (target, link) = pair.split_once("::").context("--link takes TARGET::LINK")?;
    Ok((target.into(), link.into()))
}
