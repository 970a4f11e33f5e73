//! `rungpuctl cdi`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::whole_host;
use crate::cli::{save_or_print, sibling};
use crate::config::{Config, Loaded};
use crate::driver::nodes;
use crate::gpu::Device;
use crate::linux::file::{self, STANDARD_PATH};
use crate::oci::cdi::{self, DeviceNode, Edits, Hook, Mount, Spec};
use crate::oci::edit::{CDI_FLAG, HOOK_NAME, ROOT_FLAG};
use crate::plan::{Access, Action, Image};
use crate::request::{Capabilities, DeviceList, Feature};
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

/// How a spec differs from our usual one. NVIDIA's `cdi generate` has a flag for each.
#[derive(Clone, PartialEq)]
pub struct Shape {
    pub kind: String,
    pub namings: Vec<Naming>,
    pub devices: DeviceList,
    pub has_all: bool,
    /// Further nodes that every device comes with.
    pub features: Vec<Feature>,
    /// One that is not the config's.
    pub driver_root: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Naming {
    Index,
    Uuid,
    TypeIndex,
}

impl Default for Shape {
    fn default() -> Self {
        let (kind, namings) = (cdi::KIND.into(), vec![Naming::Index, Naming::Uuid]);
        Self {
            kind,
            namings,
            devices: DeviceList::All,
            has_all: true,
            features: Vec::new(),
            driver_root: None,
        }
    }
}

/// Marks the hook of a spec that `warm` must not write again in our usual shape.
const CUSTOM: &str = "RUNGPU_SPEC=custom";

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    write(&spec(loaded.strict()?, &Shape::default(), args.self_contained)?, args.output.as_deref())
}

pub fn write(spec: &Spec, output: Option<&Path>) -> Result<()> {
    let path = output.map(std::path::absolute).transpose()?.filter(|path| cdi::is_spec_name(path));
    // Outside the directories that engines read, two specs may well stand side by side.
    let dirs = Loaded::read().lenient().policy.cdi_spec_dirs.clone();
    let dirs = dirs.into_iter().filter(|dir| {
        path.as_ref().and_then(|path| path.parent()).is_some_and(|its| file::is_same(its, dir))
    });
    for (other, theirs) in cdi::installed(&Vec::from_iter(dirs)) {
        let is_it = path.as_ref().is_some_and(|path| file::is_same(path, &other));
        if let Some(name) = theirs.ok().filter(|_| !is_it).and_then(|theirs| theirs.clash(spec)) {
            let other = other.display();
            bail!(
                "{other} already defines {name}, and engines ignore a name that stands twice in \
                 one directory; replace that file with `--output {other}`, or remove it first"
            );
        }
    }
    save_or_print(output, &(serde_json::to_string_pretty(spec)? + "\n"))
}

/// Whether it is as `rungpuctl cdi` writes it, so that nothing is lost by writing it again.
pub fn is_usual(spec: &Spec) -> bool {
    let common = &spec.container_edits;
    let has_only_nodes =
        |edits: &Edits| edits.mounts.is_empty() && edits.additional_gids.is_empty();
    let is_plain =
        |edits: &Edits| has_only_nodes(edits) && edits.env.is_empty() && edits.hooks.is_empty();
    let is_ours = |hook: &Hook| {
        hook.path.ends_with(HOOK_NAME) && !hook.env.iter().any(|entry| entry == CUSTOM)
    };
    matches!(common.hooks.as_slice(), [hook] if is_ours(hook))
        && (spec.kind == cdi::KIND && has_only_nodes(common) && common.env.len() == 1)
        && spec.devices.iter().all(|device| is_plain(&device.container_edits))
}

pub fn spec(config: &Config, shape: &Shape, self_contained: bool) -> Result<Spec> {
    let mut config = config.clone();
    config.driver_root = shape.driver_root.clone().unwrap_or(config.driver_root);
    let mut resolved = whole_host(&config, Caller::command())?;
    let request = &mut resolved.requested.request;
    // The 32-bit libraries would need a directory of their own, and the image is unknown.
    request.capabilities.remove(Capabilities::COMPAT32);
    (request.devices, request.features) = (shape.devices.clone(), shape.features.clone());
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
    for (one, naming) in
        all.iter().flat_map(|one| shape.namings.iter().map(move |naming| (one, naming)))
    {
        let name = match naming {
            Naming::Index => one.to_string(),
            Naming::Uuid => one.uuid().into(),
            Naming::TypeIndex => format!("{}{one}", if one.mig.is_some() { "mig" } else { "gpu" }),
        };
        devices.push(device(name, &[*one])?);
    }
    devices.extend(shape.has_all.then(|| device("all".into(), &all)).transpose()?);
    let container_edits = Edits {
        // So that no hook or shim adds the GPUs that the image names.
        env: vec!["NVIDIA_VISIBLE_DEVICES=void".into()],
        device_nodes: common.into_iter().map(node).collect(),
        mounts: if self_contained { mounts(&resolved)? } else { Vec::new() },
        hooks: if self_contained { Vec::new() } else { vec![hook(shape)?] },
        additional_gids: Vec::new(),
    };
    Ok(Spec {
        cdi_version: cdi::VERSION.into(),
        kind: shape.kind.clone(),
        devices,
        container_edits,
    })
}

fn hook(shape: &Shape) -> Result<Hook> {
    let mut args = Vec::from([HOOK_NAME, "prestart", CDI_FLAG].map(String::from));
    args.extend(shape.driver_root.iter().map(|root| format!("{ROOT_FLAG}{}", root.display())));
    // The spec serves every user, so it must not name its writer's config or run directory.
    let mut env = vec![format!("PATH={STANDARD_PATH}")];
    env.extend((*shape != Shape::default()).then(|| CUSTOM.into()));
    Ok(Hook {
        hook_name: "createRuntime".into(),
        path: sibling(HOOK_NAME)?,
        args,
        env,
        timeout: None,
    })
}

pub fn node(node: nodes::DeviceNode) -> DeviceNode {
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
                let mount =
                    Mount { host_path: source, container_path: step.path, options, kind: None };
                mounts.extend(Some(mount).filter(|mount| !mounts.contains(mount)));
            }
        }
    }
    Ok(mounts)
}
