//! The devices beside GPUs that a container can ask for.

pub const MEMORY_LIMIT: &str = "NVIDIA_GPU_MEMORY_LIMIT";

/// Further devices, each of which has a variable that turns it on.
#[derive(Clone, Copy, Debug, PartialEq)]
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
