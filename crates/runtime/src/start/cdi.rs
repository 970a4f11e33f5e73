//! What a CDI spec gives beyond GPUs and the driver, when a container names its devices to us.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::cdi::{self, Edits};
use crate::driver::Host;
use crate::driver::nodes::DeviceNode;
use crate::gpu::Vendor;
use crate::installation::{CDI_HOOKS, HOOK_NAME};
use crate::logging::TO_USER;
use crate::makes;
use crate::plan::{Access, Action, Step};
use crate::request::Container;

/// The hooks in NVIDIA's specs whose work is part of every plan of ours.
const DONE_BY_US: [&str; 7] = [
    "apply-cuda-memory-limits",
    "chmod",
    "create-symlinks",
    "disable-device-node-modification",
    "enable-cuda-compat",
    "update-application-profile",
    "update-ldcache",
];

/// Drops from `edits` what rungpu provides by itself, or the container has already.
pub fn keep_extras(edits: &mut Edits, container: &Container, host: &Host) -> Result<()> {
    // These would change the request that the hook reads after the shim.
    let list = format!("{}=", host.vendor.names().variable);
    edits.env.retain(|entry| !entry.starts_with(&list) && !entry.starts_with("RUNGPU_"));
    let is_drivers = |mount: &cdi::Mount| {
        let name = mount.host_path.file_name().unwrap_or_default();
        let is_file = host.files.iter().any(|file| file.path.file_name() == Some(name));
        is_file || makes::of(host.vendor).brings(&mount.host_path)
    };
    // A spec that wants a file of the driver at a path of its own choosing gets it there too.
    let is_needless = |mount @ cdi::Mount { host_path, container_path, .. }: &cdi::Mount| {
        let inside = container_path.strip_prefix("/").unwrap_or(container_path);
        is_drivers(mount) && (host_path.ends_with(inside) || !host_path.exists())
            || container.mounts.iter().any(|old| old.destination == *container_path)
    };
    edits.mounts.retain(|mount| !is_needless(mount));
    let mut sources = edits.mounts.iter().filter(|mount| is_bind(mount)).map(|it| &it.host_path);
    if let Some(gone) = sources.find(|path| !path.exists()).map(|path| path.display()) {
        bail!("the CDI spec mounts {gone}, which this host does not have; correct the spec");
    }
    Ok(())
}

/// The hooks that are neither ours nor do work that we do.
pub fn foreign_hooks(edits: &Edits) -> impl Iterator<Item = &cdi::Hook> {
    edits.hooks.iter().filter(|hook| {
        // NVIDIA's programs skip a hook that they lack, so one that is not installed is no loss.
        let is_needless = || {
            !hook.path.exists()
                || hook.args.iter().take(3).any(|arg| DONE_BY_US.contains(&arg.as_str()))
        };
        !(hook.path.ends_with(HOOK_NAME) || is_nvidias(hook) && is_needless())
    })
}

/// The nodes that the spec lists and the host has. A GPU's own come only with its lease.
pub fn nodes(edits: &Edits, of_gpus: &[DeviceNode]) -> Vec<DeviceNode> {
    let found = edits.device_nodes.iter().filter_map(|node| {
        let source = node.host_path.as_ref().unwrap_or(&node.path).canonicalize().ok()?;
        DeviceNode::at(&node.path, source)
    });
    found.filter(|node| of_gpus.iter().all(|gpus| gpus.number != node.number)).collect()
}

/// The mounts that the runtime has not made, and the links that are not the driver's.
pub fn steps(edits: &Edits, vendor: Vendor) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for mount in &edits.mounts {
        let shown = mount.container_path.display();
        ensure!(is_bind(mount), "the CDI spec mounts a file system on {shown}, {USE_THE_SHIM}");
        let source = mount.host_path.canonicalize();
        let source = source.with_context(|| format!("cannot find the source of {shown}"))?;
        let is_read_only = mount.options.iter().any(|option| option == "ro");
        let access = if is_read_only { Access::ReadOnly } else { Access::Writable };
        steps.push(Step::new(&mount.container_path, Action::Bind { source, access }));
    }
    let arguments = edits.hooks.iter().filter(|hook| is_nvidias(hook)).flat_map(|hook| &hook.args);
    let links = arguments.filter_map(|arg| arg.trim_start_matches("--link=").split_once("::"));
    for (target, link) in links {
        if !link.starts_with("/dev/") && !makes::of(vendor).brings(Path::new(target)) {
            steps.push(Step::new(link, Action::LinkIfMissing(PathBuf::from(target))).optional());
        }
    }
    Ok(steps)
}

const USE_THE_SHIM: &str = "which a hook cannot do; use rungpu as the runtime, or give the \
                            device to the engine with --device";

/// For a caller that cannot edit `config.json`.
pub fn check_without_shim(edits: &Edits) -> Result<()> {
    if let Some(hook) = foreign_hooks(edits).next() {
        bail!("the CDI spec has the runtime run {}, {USE_THE_SHIM}", hook.path.display());
    }
    let has_variables = edits.env.iter().any(|entry| !entry.starts_with("NVIDIA_CTK_"));
    if has_variables || !edits.additional_gids.is_empty() {
        log::warn!(target: TO_USER, "the CDI spec sets variables or groups, {USE_THE_SHIM}");
    }
    Ok(())
}

fn is_nvidias(hook: &cdi::Hook) -> bool {
    CDI_HOOKS.iter().any(|program| hook.path.ends_with(program))
}

fn is_bind(mount: &cdi::Mount) -> bool {
    mount.kind.as_deref().is_none_or(|kind| ["", "bind", "none"].contains(&kind))
}
