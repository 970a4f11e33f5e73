//! `rungpuctl cdi`.

use std::path::PathBuf;

use anyhow::Result;

use crate::cli::{hook_entry, save_or_print};
use crate::config::{Config, Loaded};
use crate::driver::nodes::{self, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::Device;
use crate::oci::cdi::{self, DeviceNode, Edits, Hook, Mount, Spec};
use crate::oci::edit::{CDI_FLAG, HOOK_NAME};
use crate::plan::{self, Access, Action, Image, Inputs};
use crate::request::{Capabilities, DeviceList, Request};
use crate::select;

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
    let config = loaded.strict()?;
    let host = Host::load(config, Refresh::Always)?;
    let request = Request::for_everything(&config.policy)?;
    let all = select::named(&DeviceList::All, "the spec", &host)?;
    let find = |devices: &[Device]| Nodes::find(&plan::needs(&request, devices), config);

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
        mounts: if self_contained { mounts(&request, &host, config) } else { Vec::new() },
        hooks: if self_contained { Vec::new() } else { vec![hook(loaded)?] },
    };
    Ok(Spec { cdi_version: cdi::VERSION.into(), kind: cdi::KIND.into(), devices, container_edits })
}

fn hook(loaded: &Loaded) -> Result<Hook> {
    let entry = hook_entry(loaded)?;
    let args = [HOOK_NAME, "prestart", CDI_FLAG].map(String::from).into();
    Ok(Hook { hook_name: "createRuntime".into(), path: entry.path, args, env: entry.env })
}

fn node(node: nodes::DeviceNode) -> DeviceNode {
    DeviceNode {
        host_path: Some(node.source).filter(|source| *source != node.path),
        path: node.path,
    }
}

/// With no hook there is no link and no cache, and the image is unknown. So each library is
/// mounted under each of its names, in both directories of which every loader searches one.
fn mounts(request: &Request, host: &Host, config: &Config) -> Vec<Mount> {
    let request = Request {
        capabilities: request.capabilities.difference(Capabilities::COMPAT32),
        ..request.clone()
    };
    let nodes = &Nodes::default();
    let inputs = Inputs { request: &request, host, config, devices: &[], nodes, module_files: &[] };
    let mut mounts = Vec::new();
    for libdir in ["/usr/lib", "/usr/lib64"] {
        for step in plan::steps(&inputs, Image::unknown(libdir, libdir)) {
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
    mounts
}
