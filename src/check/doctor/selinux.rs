//! Whether SELinux lets rootless containers open GPUs. They can only be given the host's own device
//! nodes, which have the host's label. Root's containers get nodes with their own.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rungpu_linux::file;
use rungpu_runtime::gpu::Vendor;

use super::findings::Check;
use crate::check::selinux::{self, ContainerLabels};

const ANY_DEVICE: &str = "container_use_devices";
const GPUS_ONLY: &str = "container_use_xserver_devices";
/// The type that [`GPUS_ONLY`] lets containers open.
const GPU_TYPE: &str = "xserver_misc_device_t";
const RELABEL: &str = "restorecon /dev/nvidia*";
const DENIED: &str = "SELinux keeps rootless containers from opening GPUs, though not root's";

/// It has nothing to say of a host where SELinux does not confine containers.
pub fn check(mut check: Check, vendors: &[Vendor]) {
    if ContainerLabels::enforced().is_none() {
        return;
    }
    let mislabelled = mislabelled_node();
    let covers_all = vendors.iter().all(|vendor| vendor.names().has_xserver_label);
    let gpus_only = selinux::boolean(GPUS_ONLY).filter(|_| covers_all);
    match (selinux::boolean(ANY_DEVICE), gpus_only, mislabelled) {
        (Some(true), _, _) => check.ok(format!("enforcing, and {ANY_DEVICE} is on")),
        (_, Some(true), None) => check.ok(format!("enforcing, and {GPUS_ONLY} is on")),
        (_, Some(true), Some(node)) => {
            let message = format!("{DENIED}, because {} is not an {GPU_TYPE}", node.display());
            check.warning(message, RELABEL);
        }
        (_, Some(false), _) => check.warning(
            format!(
                "{DENIED}; the boolean {GPUS_ONLY} lets them open the GPUs that they are given, \
                 and {ANY_DEVICE} any device that they are given"
            ),
            format!("setsebool -P {GPUS_ONLY} on && {RELABEL}"),
        ),
        (Some(false), None, _) => check.warning(
            format!(
                "{DENIED}; the boolean {ANY_DEVICE} lets them open any device that they are given"
            ),
            format!("setsebool -P {ANY_DEVICE} on"),
        ),
        (None, None, _) => check.warning(
            format!(
                "{DENIED}, and this policy has neither {ANY_DEVICE} nor {GPUS_ONLY} to allow it; \
                 start them without a label"
            ),
            "podman run --security-opt label=disable ...",
        ),
    }
}

fn mislabelled_node() -> Option<PathBuf> {
    let names = file::names("/dev").into_iter().filter(|name| name.starts_with("nvidia"));
    let is_node = |path: &PathBuf| path.metadata().is_ok_and(|it| it.file_type().is_char_device());
    let mut nodes = names.map(|name| Path::new("/dev").join(name)).filter(is_node);
    nodes.find(|node| selinux::type_of(node).is_some_and(|its| its != GPU_TYPE))
}
