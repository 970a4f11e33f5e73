//! `rungpuctl warm`: what the first container after a boot would otherwise wait for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{cdi, whole_host};
use crate::config::{Config, Loaded};
use crate::lease::Ledger;
use crate::linux::{file, user};
use crate::oci;
use crate::oci::edit::HOOK_NAME;
use crate::start::Caller;

/// Where NVIDIA's own service keeps a spec, which Docker's `--gpus` looks for.
const NVIDIAS_SPEC: &str = "/var/run/cdi/nvidia.yaml";

pub fn run(loaded: &Loaded) -> Result<()> {
    prepare_devices(loaded.strict()?)?;
    if !user::is_admin() {
        return Ok(());
    }
    Ledger::set_up().context("cannot set up the ledger")?;
    // After a reboot, this closes the jobs that were running before it.
    super::history::collect_if_root(&Ledger::open()?);
    for path in our_specs(loaded.strict()?)? {
        cdi::run(&cdi::Args { output: Some(path), self_contained: false }, loaded)?;
    }
    Ok(())
}

/// Those that we wrote and nobody has changed, and NVIDIA's if we are installed in the place of its
/// toolkit.
fn our_specs(config: &Config) -> Result<Vec<PathBuf>> {
    let mut specs = oci::cdi::installed(&config.policy.cdi_spec_dirs);
    // A spec that calls our hook and has been adapted is the admin's.
    let calls_our_hook = |spec: &oci::cdi::Spec| {
        spec.container_edits.hooks.iter().any(|hook| hook.path.ends_with(HOOK_NAME))
    };
    let is_taken = specs.iter().any(|(path, spec)| {
        let is_ours_or_other = |spec: &oci::cdi::Spec| {
            spec.kind == oci::cdi::KIND && (calls_our_hook(spec) || path != Path::new(NVIDIAS_SPEC))
        };
        path.starts_with("/var/run/cdi") && spec.as_ref().is_ok_and(is_ours_or_other)
    });
    specs.retain(|(_, spec)| spec.as_ref().is_ok_and(cdi::is_usual));
    let mut paths = Vec::from_iter(specs.into_iter().map(|(path, _)| path));
    let this = std::env::current_exe()?;
    let replaces_toolkit = file::is_same(&this.with_file_name("nvidia-ctk"), &this);
    if replaces_toolkit && !is_taken {
        paths.push(NVIDIAS_SPEC.into());
    }
    Ok(paths)
}

/// Fills the cache, and makes every node with its link.
pub fn prepare_devices(config: &Config) -> Result<()> {
    let resolved = whole_host(config, Caller::command())?;
    resolved.plan(&resolved.named()?, None).map(|plan| plan.nodes.link_for_systemd())
}
