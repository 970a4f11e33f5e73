//! The parts of a CDI spec that only NVIDIA's has.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rungpu_linux::file;
use rungpu_runtime::cdi::{self, Edits, Mount, Spec, VERSION};
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::nodes::Nodes;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::installation::HOOK_NAME;
use rungpu_runtime::makes::nvidia::nodes::{self, Need};
use rungpu_runtime::makes::nvidia::plan::{self, Image};
use rungpu_runtime::plan::{Access, Action, Inputs};

/// Where NVIDIA's own service keeps a spec, which Docker's `--gpus` looks for.
const NVIDIAS_SPEC: &str = "/var/run/cdi/nvidia.yaml";

/// That path, if we are installed in the place of NVIDIA's toolkit and so have to fill it.
pub fn in_toolkits_place(dirs: &[PathBuf]) -> Result<Option<PathBuf>> {
    let mut is_taken = false;
    for (path, spec) in cdi::installed(dirs) {
        let Ok(spec) = spec else { continue };
        // A spec that calls our hook is refreshed anyway, or has been adapted by the admin.
        let calls_our_hook =
            spec.container_edits.hooks.iter().any(|hook| hook.path.ends_with(HOOK_NAME));
        let is_nvidias_own = path == Path::new(NVIDIAS_SPEC) && !calls_our_hook;
        is_taken |= path.starts_with("/var/run/cdi")
            && spec.kind == Vendor::Nvidia.names().cdi_kind
            && !is_nvidias_own;
    }
    let this = std::env::current_exe()?;
    let replaces_toolkit = file::is_same(&this.with_file_name("nvidia-ctk"), &this);
    Ok((replaces_toolkit && !is_taken).then(|| NVIDIAS_SPEC.into()))
}

/// A spec for the nodes that have these directories and prefixes. Each IMEX channel is a device.
pub fn generate_for_nodes(
    kind: &str,
    groups: &[(&'static str, &'static str)],
    config: &Config,
) -> Result<Spec> {
    let needs = Vec::from_iter(groups.iter().map(|&(dir, prefix)| Need::Existing { dir, prefix }));
    let nodes = Vec::from_iter(
        nodes::preview(&needs, config)?.nodes.into_iter().map(cdi::DeviceNode::from),
    );
    ensure!(!nodes.is_empty(), "this host has no device nodes for that mode");
    let mut devices = Vec::new();
    for node in &nodes {
        let name = node.path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(channel) = name.strip_prefix("channel") {
            devices.push(cdi::Device::with_nodes(channel.into(), vec![node.clone()]));
        }
    }
    devices.push(cdi::Device::with_nodes("all".into(), nodes));
    Ok(Spec {
        cdi_version: VERSION.into(),
        kind: kind.into(),
        devices,
        container_edits: Edits::default(),
    })
}

/// With no hook there is no link and no cache, and the image is unknown. So each library is
/// mounted under each of its names, in both directories of which every loader searches one.
pub fn driver_mounts(inputs: &Inputs) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for libdir in ["/usr/lib", "/usr/lib64"] {
        let image = Image::unknown(libdir, libdir);
        for step in plan::steps(inputs, &Nodes::default(), Vec::new(), Vec::new(), image) {
            // Sockets are left out: one that is missing at a start would stop it.
            let (Action::Bind { source, access: Access::ReadOnly } | Action::Link { source, .. }) =
                step.action
            else {
                continue;
            };
            let options = ["ro", "nosuid", "nodev", "bind", "private"].map(String::from).into();
            let mount = Mount { host_path: source, container_path: step.path, options, kind: None };
            if !mounts.contains(&mount) {
                mounts.push(mount);
            }
        }
    }
    mounts
}
