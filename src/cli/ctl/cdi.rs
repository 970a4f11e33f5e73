//! `rungpuctl cdi`.

use std::path::PathBuf;

use anyhow::Result;

use super::whole_host;
use crate::cli::{save_or_print, sibling};
use crate::config::Loaded;
use crate::driver::nodes;
use crate::gpu::Device;
use crate::linux::file::STANDARD_PATH;
use crate::oci::cdi::{self, DeviceNode, Edits, Hook, Mount, Spec};
use crate::oci::edit::{CDI_FLAG, HOOK_NAME};
use crate::plan::{Access, Action, Image};
use crate::request::Capabilities;
use crate::start::{Caller, Resolved};

#[derive(clap::Args)]
pub struct Args {
    /// Write it to this file, such as /etc/cdi/rungpu.json, instead of printing it
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// List the driver's files, for an engine that runs no hooks. Such a spec takes no leases,
    /// and must be written again whenever the driver changes
    #[arg(long = "static")]
    pub self_contained: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    let json = serde_json::to_string_pretty(&spec(loaded, args.self_contained)?)? + "\n";
    save_or_print(args.output.as_deref(), &json)
}

fn spec(loaded: &Loaded, self_contained: bool) -> Result<Spec> {
    let mut resolved = whole_host(loaded.strict()?, Caller::command())?;
    // The 32-bit libraries would need a directory of their own, and the image is unknown.
    resolved.requested.request.capabilities.remove(Capabilities::COMPAT32);
    let all = resolved.named()?;
    let find = |devices: &[Device]| resolved.plan(devices, None).map(|plan| plan.nodes);
    // Without a GPU some nodes are optional. This fails if one of those cannot be made.
    find(&all)?;
    let common = find(&[])?.nodes;
    let device = |name: String, members: &[Device]| {
        let own = find(members)?.nodes.into_iter().filter(|node| !common.contains(node));
        let container_edits = Edits { device_nodes: own.map(node).collect(), ..Edits::default() };
        anyhow::Ok(cdi::Device { name, container_edits })
    };
    let mut devices = Vec::new();
    for one in &all {
        devices.extend([device(one.to_string(), &[*one])?, device(one.uuid().into(), &[*one])?]);
    }
    devices.push(device("all".into(), &all)?);

    let container_edits = Edits {
        // So that no hook or shim adds the GPUs that the image names.
        env: vec!["NVIDIA_VISIBLE_DEVICES=void".into()],
        device_nodes: common.into_iter().map(node).collect(),
        mounts: if self_contained { mounts(&resolved)? } else { Vec::new() },
        hooks: if self_contained { Vec::new() } else { vec![hook()?] },
    };
    Ok(Spec { cdi_version: cdi::VERSION.into(), kind: cdi::KIND.into(), devices, container_edits })
}

fn hook() -> Result<Hook> {
    let args = [HOOK_NAME, "prestart", CDI_FLAG].map(String::from).into();
    // The spec serves every user, so it must not name its writer's config or run directory.
    let env = vec![format!("PATH={STANDARD_PATH}")];
    Ok(Hook { hook_name: "createRuntime".into(), path: sibling(HOOK_NAME)?, args, env })
}

fn node(node: nodes::DeviceNode) -> DeviceNode {
    DeviceNode {
        host_path: Some(node.source).filter(|source| *source != node.path),
        path: node.path,
    }
}

/// With no hook there is no link and no cache, and the image is unknown. So each library is
/// mounted under each of its names, in both directories of which every loader searches one.
fn mounts(resolved: &Resolved) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    for libdir in ["/usr/lib", "/usr/lib64"] {
        for step in resolved.plan(&[], Some(Image::unknown(libdir, libdir)))?.steps {
            // A socket that is missing at a start would stop it.
            if let Action::Bind { source, access: Access::ReadOnly } | Action::Link { source, .. } =
                step.action
            {
                let options = ["ro", "nosuid", "nodev", "bind", "private"].map(String::from).into();
                let mount = Mount { host_path: source, container_path: step.path, options };
                mounts.extend(Some(mount).filter(|mount| !mounts.contains(mount)));
            }
        }
    }
    Ok(mounts)
}
