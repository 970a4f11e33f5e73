//! What a container can ask of NVIDIA's driver beside GPUs.

use serde::{Deserialize, Serialize};

use super::Capabilities;
use super::requirement::Requirement;

pub const MEMORY_LIMIT: &str = "NVIDIA_GPU_MEMORY_LIMIT";

/// For another make it is the default, which has no part of the driver.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NvidiaOptions {
    pub capabilities: Capabilities,
    /// They are checked before anything is handed to the hook.
    #[serde(skip)]
    pub requirements: Vec<Requirement>,
    #[serde(skip)]
    pub on_unmet: OnUnmet,
    pub imex_channels: Vec<u32>,
    pub features: Vec<Feature>,
    /// NVIDIA's soft and hard limit on the memory of each GPU, in bytes.
    pub memory_limits: Option<[u64; 2]>,
    /// Whether a variable tells the loader of Vulkan or EGL which manifests to read.
    pub names_manifests: bool,
    /// Whether `/proc/driver/nvidia` may be covered, so that it shows only the container's GPUs.
    pub may_cover_proc: bool,
    /// Its `LD_LIBRARY_PATH`.
    pub library_path: String,
}

/// What an unmet `NVIDIA_REQUIRE_*` leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OnUnmet {
    #[default]
    Refuse,
    Warn,
}

/// Further devices, each of which has a variable that turns it on.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Feature {
    Gds,
    Mofed,
    Nvswitch,
    Gdrcopy,
    MigConfig,
    MigMonitor,
    /// All that a Jetson lists, and not only its driver.
    ExtraFiles,
}

impl Default for NvidiaOptions {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::empty(),
            requirements: Vec::new(),
            on_unmet: OnUnmet::Refuse,
            imex_channels: Vec::new(),
            features: Vec::new(),
            memory_limits: None,
            names_manifests: false,
            may_cover_proc: true,
            library_path: String::new(),
        }
    }
}
