//! The driver's device nodes. They are looked up at each start, since a reloaded module can get
//! another major, and are made if they are missing.

mod find;
mod recipe;

use std::path::PathBuf;

use anyhow::Result;

use crate::config::Config;
use crate::driver::nodes::Nodes;
use crate::gpu::{BusId, Minor};
use find::Finder;
use recipe::Recipe;

pub const CAPS_DIR: &str = "/dev/nvidia-caps";
pub const IMEX_DIR: &str = "/dev/nvidia-caps-imex-channels";

/// A group of nodes that a container needs.
#[derive(Debug, PartialEq)]
pub enum Need {
    Control,
    Gpu(Minor),
    /// Unified memory, without which CUDA does not start.
    Uvm {
        required: bool,
    },
    Modeset,
    Drm(BusId),
    /// The node that a file beneath `/proc/driver/nvidia/capabilities` stands for.
    Capability(String),
    /// Access to every MIG device that this GPU has, or may get.
    EveryMig(Minor),
    ImexChannel(u32),
    /// A node that is not ours to make, and without which a GPU is of no use.
    Present(String),
    /// Whatever the host has under a path with wildcards.
    Matching(PathBuf),
    /// Whatever the host has in a directory under names with this prefix.
    Existing {
        dir: &'static str,
        prefix: &'static str,
    },
}

/// Makes the nodes that are missing, and loads their modules.
pub fn find(needs: &[Need], config: &Config) -> Result<Nodes> {
    Finder::new(config, true)?.find_all(needs)
}

/// The same, but nothing is loaded or made.
pub fn preview(needs: &[Need], config: &Config) -> Result<Nodes> {
    Finder::new(&config.without_loading(), false)?.find_all(needs)
}

/// The node for a file beneath `/proc/driver/nvidia/capabilities`.
pub fn capability_path(name: &str) -> Result<PathBuf> {
    Ok(Recipe::capability(name)?.path.into())
}
