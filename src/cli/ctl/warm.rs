//! `rungpuctl warm`: what the first container after a boot would otherwise wait for.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{cdi, whole_host};
use crate::config::{Config, Loaded};
use crate::lease::Ledger;
use crate::linux::{file, user};
use crate::oci;
use crate::start::Caller;

/// Where NVIDIA's own service keeps a spec, which Docker's `--gpus` looks for.
const NVIDIAS_SPEC: &str = "/var/run/cdi/nvidia.yaml";

pub fn run(loaded: &Loaded) -> Result<()> {
    prepare_devices(loaded.strict()?)?;
    if !user::is_admin() {
        return Ok(());
    }
    Ledger::set_up().context("cannot set up the ledger")?;
    for path in our_specs()? {
        cdi::run(&cdi::Args { output: Some(path), self_contained: false }, loaded)?;
    }
    Ok(())
}

/// Those that call our hook, and NVIDIA's if we are installed in the place of its toolkit.
fn our_specs() -> Result<Vec<PathBuf>> {
    let mut specs = oci::cdi::installed();
    specs.retain(|(_, spec)| spec.as_ref().is_ok_and(oci::cdi::Spec::calls_our_hook));
    let mut paths = Vec::from_iter(specs.into_iter().map(|(path, _)| path));
    let this = std::env::current_exe()?;
    let replaces_toolkit = file::is_same(&this.with_file_name("nvidia-ctk"), &this);
    if replaces_toolkit && !paths.iter().any(|path| path.starts_with("/var/run/cdi")) {
        paths.push(NVIDIAS_SPEC.into());
    }
    Ok(paths)
}

/// Fills the cache, and makes every node with its link.
pub fn prepare_devices(config: &Config) -> Result<()> {
    let resolved = whole_host(config, Caller::command())?;
    resolved.plan(&resolved.named()?, None).map(|plan| plan.nodes.link_for_systemd())
}
