//! The device nodes of AMD's GPUs. The kernel makes them, so we never do.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::file;

use crate::driver::nodes::{DeviceNode, Nodes};
use crate::gpu::{Device, Minor, Vendor};
use crate::text;

/// All GPUs compute through it. KFD shows a process only those whose render nodes it may open.
pub const KFD: &str = "/dev/kfd";

pub fn card_node(number: u32) -> PathBuf {
    format!("/dev/dri/card{number}").into()
}

pub fn for_container(devices: &[Device]) -> Result<Nodes> {
    let needed = |path: &str| {
        at(path.as_ref())
            .with_context(|| format!("the device node {path} is missing; see `rungpuctl doctor`"))
    };
    let mut nodes = vec![needed(KFD)?];
    for device in devices {
        nodes.extend(card_nodes(device));
        nodes.push(needed(&device.gpu.node())?);
    }
    // On the host they belong to the group `render`, whose id no image knows. The cgroup is what
    // keeps a container to its GPUs.
    for node in &mut nodes {
        node.mode = 0o666;
        node.is_for_all = true;
    }
    Ok(Nodes { nodes, ..Nodes::default() })
}

pub fn own(devices: &[Device], lost: &[Minor]) -> Vec<DeviceNode> {
    let mut nodes = Vec::new();
    for device in devices {
        nodes.extend(card_nodes(device));
        nodes.extend(at(device.gpu.node().as_ref()));
    }
    for &minor in lost.iter().filter(|minor| devices.iter().all(|it| it.gpu.minor != **minor)) {
        nodes.extend(card_node_beside(minor));
        nodes.extend(at(Vendor::Amd.node(minor).as_ref()));
    }
    nodes
}

fn card_nodes(device: &Device) -> impl Iterator<Item = DeviceNode> {
    device.gpu.nodes.iter().flat_map(|list| &list.others).filter_map(|path| at(path))
}

/// For a GPU that KFD no longer describes.
fn card_node_beside(Minor(render): Minor) -> Option<DeviceNode> {
    let names = file::names(format!("{}/class/drm/renderD{render}/device/drm", super::SYS));
    let number = names.iter().find_map(|name| text::number(name.strip_prefix("card")?))?;
    at(&card_node(number))
}

fn at(path: &Path) -> Option<DeviceNode> {
    DeviceNode::at(path, path.into())
}
