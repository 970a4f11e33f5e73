//! The GPUs as the kernel lists them, without NVML.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rungpu_linux::file;
use rungpu_linux::sys::child;
use rustix::fs::Access;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::module::PROC;
use crate::gpu::{BusId, Minor};
use crate::text;

/// A GPU as the module lists it.
#[derive(Default, Deserialize, Serialize)]
pub struct Listed {
    pub bus_id: BusId,
    pub model: String,
    /// The module does not know it before the GPU has first been opened.
    pub uuid: Option<String>,
    pub minor: Option<Minor>,
    /// Whether this process may not open it.
    pub is_forbidden: bool,
}

/// The GPUs that the module drives. Listing them touches none.
pub fn bus_ids() -> Vec<BusId> {
    file::names(format!("{PROC}/gpus")).iter().filter_map(|name| BusId::parse(name)).collect()
}

/// What the module says of these GPUs, apart from those that the admin has excluded.
///
/// It takes a GPU's lock to answer, so a hung GPU hangs the reader. After `limit` we make do with
/// the bus ids.
pub fn describe(bus_ids: &[BusId], limit: Duration) -> Vec<Listed> {
    if bus_ids.is_empty() {
        return Vec::new();
    }
    let read_all = || Ok(bus_ids.iter().copied().filter_map(read_information).collect());
    child::run_isolated(limit, read_all).ok().flatten().unwrap_or_else(|| {
        log::warn!(
            "{PROC}/gpus/*/information did not answer in time; look for a hung GPU in `dmesg`"
        );
        bus_ids.iter().map(|&bus_id| Listed { bus_id, ..Listed::default() }).collect()
    })
}

fn read_information(bus_id: BusId) -> Option<Listed> {
    let text = fs::read_to_string(format!("{PROC}/gpus/{bus_id}/information")).unwrap_or_default();
    let field = |key| text::field(&text, key);
    let minor = field("Device Minor").and_then(text::number).map(Minor);
    (field("GPU Excluded") != Some("Yes")).then(|| Listed {
        bus_id,
        model: field("Model").unwrap_or_default().into(),
        uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')).map(str::to_owned),
        is_forbidden: minor.is_some_and(is_forbidden),
        minor,
    })
}

/// `access` asks the cgroup as `open` would, but does not start the GPU.
fn is_forbidden(Minor(minor): Minor) -> bool {
    match rustix::fs::access(format!("/dev/nvidia{minor}"), Access::READ_OK | Access::WRITE_OK) {
        // In a container that was given only some of the nodes.
        Err(Errno::NOENT) => Path::new("/dev/nvidiactl").exists(),
        answer => answer.is_err(),
    }
}
