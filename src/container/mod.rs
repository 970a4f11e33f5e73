//! The only code that touches a container: its root, its mounts and its cgroup.
//!
//! We are root, the image is hostile, and its files may change while we work. So a path in the
//! container is resolved inside its root, once, and all else is done through the descriptor.
//! Nothing is executed in or from the container.

mod apply;
mod cgroup;
mod image;
mod loader;
mod mount;
mod overlay;
mod prepare;
mod process;
mod rootfs;

use anyhow::Result;

pub use cgroup::Cgroup;
pub use image::{cache_file, is_served, read_image};
pub use process::Process;
pub use rootfs::Rootfs;

use crate::logging;
use crate::oci::bundle::Bundle;
use crate::plan::Step;
use crate::sys::child;

/// Carries out a plan. Joining a namespace cannot be undone, so a child does it.
pub fn inject(process: &Process, bundle: &Bundle, rootfs: &Rootfs, steps: Vec<Step>) -> Result<()> {
    logging::open_before_leaving_host();
    child::run(|| {
        // Once we are in the container's mount namespace, host paths may lead anywhere.
        let work = prepare::prepare(rootfs, steps)?;
        let mounter = mount::Mounter::new(bundle.mount_label())?;
        process.enter(bundle.user())?;
        apply::apply(rootfs, &mounter.start()?, work)
    })
}
