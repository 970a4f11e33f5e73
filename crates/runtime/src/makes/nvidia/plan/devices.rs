//! What shows a container its GPUs and hides the others: nodes, procfs and the EGL profile.

use std::path::Path;

use super::{Access, Action, Image, Inputs, Step, in_proc, wants};
use crate::driver::Host;
use crate::driver::nodes::Nodes;
use crate::gpu::{Device, Gpu};
use crate::makes::nvidia::nodes::{CAPS_DIR, Need};
use crate::request::{Capabilities, Feature, NvidiaOptions};

const PROFILE_DIR: &str = "/etc/nvidia/nvidia-application-profiles-rc.d";

/// The device nodes that a container with these devices needs.
pub fn needs(options: &NvidiaOptions, host: &Host, devices: &[Device]) -> Vec<Need> {
    let existing = |dir, prefix| Need::Existing { dir, prefix };
    let mut needs = if host.shares_nodes { Vec::new() } else { of_module(options, devices) };
    for list in gpus(devices).flat_map(|gpu| &gpu.nodes) {
        let extra = list.extra.iter().filter(|_| options.features.contains(&Feature::ExtraFiles));
        needs.push(Need::Present(list.main.clone()));
        needs.extend(list.others.iter().chain(extra).cloned().map(Need::Matching));
    }
    needs.extend(mig_access_files(devices).into_iter().map(Need::Capability));
    needs.extend(options.imex_channels.iter().copied().map(Need::ImexChannel));
    for feature in &options.features {
        match feature {
            Feature::Gds => needs.push(existing("/dev", "nvidia-fs")),
            Feature::Mofed => {
                needs.extend(["uverbs", "rdma_cm"].map(|n| existing("/dev/infiniband", n)))
            }
            Feature::Nvswitch => needs.push(existing("/dev", "nvidia-nvswitch")),
            Feature::Gdrcopy => needs.push(existing("/dev", "gdrdrv")),
            Feature::MigConfig => needs.push(Need::Capability("mig/config".into())),
            Feature::MigMonitor => needs.push(Need::Capability("mig/monitor".into())),
            Feature::ExtraFiles => {}
        }
    }
    if manages_mig(options) {
        needs.extend(gpus(devices).map(|gpu| Need::EveryMig(gpu.minor)));
    }
    needs
}

/// The nodes that these devices do not have in common with other GPUs, whatever the capabilities.
pub fn needs_of_gpus(devices: &[Device]) -> Vec<Need> {
    let own = gpus(devices)
        .flat_map(|gpu| [Need::Gpu(gpu.minor)].into_iter().chain(gpu.bus_id.map(Need::Drm)));
    own.chain(mig_access_files(devices).into_iter().map(Need::Capability)).collect()
}

fn of_module(options: &NvidiaOptions, devices: &[Device]) -> Vec<Need> {
    let wants = |any_of| options.capabilities.intersects(any_of);
    let mut needs = vec![Need::Control];
    // OpenGL does without it.
    if wants(Capabilities::CUDA_OR_DRAWING) {
        needs.push(Need::Uvm { required: wants(Capabilities::CUDA) && !devices.is_empty() });
    }
    if wants(Capabilities::DRAWING) {
        needs.push(Need::Modeset);
    }
    needs.extend(gpus(devices).map(|gpu| Need::Gpu(gpu.minor)));
    if wants(Capabilities::DRAWING) {
        let whole = devices.iter().filter(|device| device.mig.is_none());
        needs.extend(whole.filter_map(|device| device.gpu.bus_id.map(Need::Drm)));
    }
    needs
}

pub fn steps(inputs: &Inputs, nodes: &Nodes, image: &Image) -> Vec<Step> {
    let mut steps = Vec::new();
    steps.extend(nodes.caps_dir.iter().map(|dir| Step::bind(dir, CAPS_DIR, Access::DeviceDir)));
    if inputs.host.shares_nodes {
        return steps;
    }
    if let Some(dir) = image.proc_dir.as_ref().filter(|_| inputs.options.may_cover_proc) {
        steps.extend(proc_view(dir, &image.module_files, &shown_in_proc(inputs)));
    }
    if wants(inputs, Capabilities::DRAWING) {
        steps.extend(profile(gpus(inputs.devices).map(|gpu| gpu.minor.0)));
    }
    steps
}

/// Covers `dir`, and puts back copies of the module's files and what is to be `shown`.
pub fn proc_view(
    dir: &Path,
    module_files: &[(&str, String)],
    shown: &[impl AsRef<str>],
) -> Vec<Step> {
    let copy = |(name, text): &(&str, String)| {
        // Otherwise the driver's libraries make nodes for every GPU that they hear of.
        let text = text.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0");
        Step::new(in_proc(name), Action::Write(text.into()))
    };
    let bind = |name: &str| Step::bind(in_proc(name), in_proc(name), Access::ReadOnly);
    let cover = Step::new(dir, Action::Tmpfs);
    [cover]
        .into_iter()
        .chain(module_files.iter().map(copy))
        .chain(shown.iter().map(|name| bind(name.as_ref())))
        .map(Step::optional)
        .collect()
}

fn shown_in_proc(inputs: &Inputs) -> Vec<String> {
    let mut shown: Vec<String> =
        gpus(inputs.devices).filter_map(|gpu| Some(format!("gpus/{}", gpu.bus_id?))).collect();
    match manages_mig(inputs.options) {
        true => shown.push("capabilities".into()),
        false => shown
            .extend(mig_access_files(inputs.devices).iter().map(|f| format!("capabilities/{f}"))),
    }
    shown
}

/// Limits the GPUs that EGL and Vulkan list. The mask is in hex, so this is not quite JSON.
pub fn profile(minors: impl Iterator<Item = u32>) -> Vec<Step> {
    let mask = minors.fold(0u64, |mask, minor| mask | 1u64.checked_shl(minor).unwrap_or(0));
    let text = format!(
        "{{\"profiles\": [{{\"name\": \"_container_\", \"settings\": [\"EGLVisibleDGPUDevices\", \
         {mask:#x}]}}],\n \"rules\": [{{\"pattern\": [], \"profile\": \"_container_\"}}]}}\n"
    );
    let file = Step::new(format!("{PROFILE_DIR}/10-container.conf"), Action::Write(text.into()));
    vec![Step::new(PROFILE_DIR, Action::Tmpfs).optional(), file.optional()]
}

/// Each GPU once, though several of the devices may be parts of it.
fn gpus<'a>(devices: &[Device<'a>]) -> impl Iterator<Item = &'a Gpu> + use<'a> {
    let mut gpus: Vec<&Gpu> = devices.iter().map(|device| device.gpu).collect();
    gpus.sort_by_key(|gpu| gpu.index);
    gpus.dedup_by_key(|gpu| gpu.index);
    gpus.into_iter()
}

/// The capabilities of each MIG device: one for its GPU instance, one for its compute instance.
pub fn mig_access_files(devices: &[Device]) -> std::collections::BTreeSet<String> {
    let migs = devices.iter().filter_map(|device| Some((device.gpu.minor.0, device.mig?.ids)));
    let files = migs.flat_map(|(minor, [gi, ci])| {
        let instance = format!("gpu{minor}/mig/gi{gi}");
        [format!("{instance}/access"), format!("{instance}/ci{ci}/access")]
    });
    files.collect()
}

fn manages_mig(options: &NvidiaOptions) -> bool {
    options.features.iter().any(|f| matches!(f, Feature::MigConfig | Feature::MigMonitor))
}
