//! Our programs as they are installed: where they are, and how the hook is called. Bundles and CDI
//! specs store these names and flags, so they must stay.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

pub const HOOK_NAME: &str = "rungpu-hook";
/// Is followed by what the shim has decided.
pub const GRANT_FLAG: &str = "--grant";
/// Tells the hook that the nodes in the bundle are the request.
pub const CDI_FLAG: &str = "--cdi";
/// Follows that in a spec that was written for another driver root than the config's.
pub const ROOT_FLAG: &str = "--driver-root=";
/// Follows `poststop` for a container whose root is to lose the driver's mount points.
pub const TIDY_FLAG: &str = "--tidy";
/// The hooks that the CDI specs of NVIDIA's tools name.
pub const CDI_HOOKS: [&str; 2] = ["nvidia-ctk", "nvidia-cdi-hook"];

/// Another of our programs, which are installed together.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let path = env::current_exe().context("cannot find this program")?.with_file_name(name);
    ensure!(
        path.is_file(),
        "{} is missing; install rungpu's three programs together",
        path.display()
    );
    Ok(path)
}
