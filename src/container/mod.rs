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
mod namespaces;
mod overlay;
mod prepare;
mod process;
mod rootfs;
mod scan;
mod systemd;

use anyhow::{Result, ensure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

pub use cgroup::Cgroup;
pub use image::{LINK_DIR, cache_file, is_served, proc_dir, read_image};
pub use process::Process;
pub use rootfs::Rootfs;

use crate::linux::user;
use crate::oci::bundle::Bundle;
use crate::plan::Step;
use mount::Mounter;

/// Carries out a plan.
pub fn inject(process: &Process, bundle: &Bundle, rootfs: &Rootfs, steps: Vec<Step>) -> Result<()> {
    let pivoted = process.has_pivoted(&rootfs.tree)?;
    // Without it, resolving a path takes a procfs that knows us, and the container's does not.
    let has_openat2 =
        || openat2(CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::empty()).is_ok();
    ensure!(
        !pivoted || has_openat2(),
        "before Linux 5.6 a container cannot be served after `runc create`; run rungpu-hook as a \
         hook"
    );
    let namespaces = process.namespaces()?;
    // After pivot_root the sources must be cloned on the host. An ordinary user may do that only
    // in a copy of the host's mounts that belongs to the container's user namespace.
    let on_copy = pivoted && user::is_rootless();
    let left_out = namespaces.visit(|| {
        if on_copy {
            namespaces.copy_hosts_mounts()?;
        }
        // Once we are in the container's mount namespace, host paths may lead anywhere.
        let work = prepare::prepare(rootfs, steps)?;
        let mounter = Mounter::new(bundle.mount_label())?;
        namespaces.join(bundle.user())?;
        apply::apply(rootfs, &mounter.start()?, work)
    })?;
    left_out.iter().for_each(|warning| log::warn!("{warning}"));
    Ok(())
}

/// The same for a process that the runtime has started in the container's namespaces.
pub fn apply_from_inside(bundle: &Bundle, rootfs: &Rootfs, steps: Vec<Step>) -> Result<()> {
    // On the host, nothing would be mounted on the root's /proc.
    ensure!(
        rootfs.in_procfs("/proc".as_ref())?.is_some(),
        "this must run as a createContainer hook"
    );
    let work = prepare::prepare(rootfs, steps)?;
    let left_out = apply::apply(rootfs, &Mounter::new(bundle.mount_label())?.start()?, work)?;
    left_out.iter().for_each(|warning| log::warn!("{warning}"));
    Ok(())
}
