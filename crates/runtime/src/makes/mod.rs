//! What differs between the makes of GPU: their discovery, their variables and their plans.
//!
//! Each make has a folder here that implements [`Make`]. A request is for the GPUs of one vendor, so
//! a start looks at only that part of the host.

pub mod amd;
mod choice;
mod discovery;
pub mod given;
mod make;
pub mod nvidia;
mod served;

pub use choice::{for_container, for_list, read};
pub use discovery::{discover, discover_all, discover_each, joined, last_known, usage};
pub use make::{Make, steps_without_driver};
pub use served::{ensure_served, first, served};

use crate::config::Config;
use crate::gpu::Vendor;

pub fn of(vendor: Vendor) -> &'static dyn Make {
    match vendor {
        Vendor::Nvidia => &nvidia::Nvidia,
        Vendor::Amd => &amd::Amd,
    }
}

/// `false` if we can tell without starting a GPU that nobody computes on any.
pub fn may_be_in_use(config: &Config) -> bool {
    let host = last_known(config);
    host.gpus.is_empty() || host.gpus.iter().any(|gpu| of(gpu.vendor).may_be_in_use())
}
