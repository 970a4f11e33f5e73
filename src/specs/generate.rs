//! The specs that we write.

use anyhow::Result;
use rungpu_linux::file::STANDARD_PATH;
use rungpu_runtime::cdi::{self, Edits, Hook, Spec, VERSION};
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::gpu::{Device, Vendor};
use rungpu_runtime::installation::{CDI_FLAG, HOOK_NAME, sibling};
use rungpu_runtime::plan::Inputs;
use rungpu_runtime::request::{Capabilities, DeviceList, Feature, Request};
use rungpu_runtime::{makes, select};

use super::nvidia;

/// Marks the hook of a spec that `warm` must not write again in our usual shape.
const CUSTOM: &str = "RUNGPU_SPEC=custom";

/// How a spec differs from our usual one. NVIDIA's `cdi generate` has a flag for most of this.
#[derive(Clone, PartialEq)]
pub struct Shape {
    pub vendor: Vendor,
    pub kind: String,
    pub namings: Vec<Naming>,
    pub devices: DeviceList,
    pub has_all: bool,
    /// Further nodes that every device comes with.
    pub features: Vec<Feature>,
    /// The further arguments of our hook. See [`rungpu_runtime::config::overrides`].
    pub overrides: Vec<String>,
    /// Whether it lists the driver's files in the place of our hook.
    pub is_self_contained: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Naming {
    Index,
    Uuid,
    TypeIndex,
}

impl Shape {
    pub fn usual(vendor: Vendor) -> Self {
        Self {
            vendor,
            kind: vendor.names().cdi_kind.into(),
            namings: vec![Naming::Index, Naming::Uuid],
            devices: DeviceList::All,
            has_all: true,
            features: Vec::new(),
            overrides: Vec::new(),
            is_self_contained: false,
        }
    }
}

impl Naming {
    /// The kind says whose GPUs they are, so an index needs no vendor.
    fn name(self, device: &Device) -> String {
        let index = device.gpu.index;
        match (self, device.mig) {
            (Self::Uuid, _) => device.uuid().into(),
            (Self::Index, None) => index.to_string(),
            (Self::Index, Some(mig)) => format!("{index}:{}", mig.slot),
            (Self::TypeIndex, None) => format!("gpu{index}"),
            (Self::TypeIndex, Some(mig)) => format!("mig{index}:{}", mig.slot),
        }
    }
}

/// A spec for this host's GPUs, as the driver shows them now.
pub fn generate(config: &Config, shape: &Shape) -> Result<Spec> {
    let vendor = shape.vendor;
    let host = makes::discover(vendor, config, Refresh::Always)?;
    host.warn_of_missing();
    // The 32-bit libraries would need a directory of their own, and the image is unknown.
    let capabilities = config.policy.allow_capabilities.difference(Capabilities::COMPAT32);
    let mut request = Request::for_host(vendor, capabilities);
    request.nvidia.features = shape.features.clone();
    let inputs = Inputs::new(&request, &host, config, &[]);
    let nodes_for =
        |devices: &[Device]| makes::of(vendor).nodes(&Inputs { devices, ..inputs }, config, false);

    let all = select::named(&shape.devices, request.selection.origin, &host)?;
    // Without a GPU some nodes are optional. This fails if one of those cannot be made.
    nodes_for(&all)?;
    let common = nodes_for(&[])?.nodes;
    let entry = |name: String, members: &[Device]| -> Result<cdi::Device> {
        let own = nodes_for(members)?.nodes.into_iter().filter(|node| !common.contains(node));
        Ok(cdi::Device::with_nodes(name, own.map(Into::into).collect()))
    };
    let mut devices = Vec::new();
    for device in &all {
        for naming in &shape.namings {
            devices.push(entry(naming.name(device), &[*device])?);
        }
    }
    if shape.has_all {
        devices.push(entry("all".into(), &all)?);
    }

    let mut container_edits = Edits {
        // So that no hook or shim adds the GPUs that the image names.
        env: vec![format!("{}=void", vendor.names().variable)],
        device_nodes: common.into_iter().map(Into::into).collect(),
        ..Edits::default()
    };
    if shape.is_self_contained {
        if vendor == Vendor::Nvidia {
            container_edits.mounts = nvidia::driver_mounts(&inputs);
        }
    } else {
        container_edits.hooks.push(our_hook(shape)?);
    }
    Ok(Spec { cdi_version: VERSION.into(), kind: shape.kind.clone(), devices, container_edits })
}

/// The vendor of the spec's kind, if we know that.
pub fn vendor_of(spec: &Spec) -> Option<Vendor> {
    Vendor::ALL.into_iter().find(|vendor| vendor.names().cdi_kind == spec.kind)
}

/// Whether it is as `rungpuctl cdi` writes it, so that nothing is lost by writing it again.
pub fn is_usual(spec: &Spec) -> bool {
    let common = &spec.container_edits;
    let [hook] = common.hooks.as_slice() else { return false };
    let has_usual_hook =
        hook.path.ends_with(HOOK_NAME) && !hook.env.iter().any(|entry| entry == CUSTOM);
    let has_nothing_else =
        common.env.len() == 1 && common.mounts.is_empty() && common.additional_gids.is_empty();
    has_usual_hook
        && has_nothing_else
        && spec.devices.iter().all(|device| device.container_edits.has_only_nodes())
}

fn our_hook(shape: &Shape) -> Result<Hook> {
    let mut args = Vec::from([HOOK_NAME, "prestart", CDI_FLAG].map(String::from));
    args.extend(shape.overrides.iter().cloned());
    // The spec serves every user, so it must not name its writer's config or run directory.
    let mut env = vec![format!("PATH={STANDARD_PATH}")];
    if *shape != Shape::usual(shape.vendor) {
        env.push(CUSTOM.into());
    }
    let path = sibling(HOOK_NAME)?;
    Ok(Hook { hook_name: "createRuntime".into(), path, args, env, timeout: None })
}
