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
mod systemd;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{CWD, Gid, Mode, OFlags, ResolveFlags, Uid, openat2};

pub use cgroup::Cgroup;
pub use image::{cache_file, is_served, proc_dir, read_image};
pub use process::Process;
pub use rootfs::Rootfs;

use crate::oci::bundle::Bundle;
use crate::plan::Step;
use crate::sys::child;
use crate::{logging, user};

/// Carries out a plan. Joining a namespace cannot be undone, so a child does it.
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
    let (users, mounts) = process.namespaces()?;
    let join_users = |users| {
        setns(users, CloneFlags::CLONE_NEWUSER)
            .context("cannot join the container's user namespace")
    };
    // After pivot_root the sources must be cloned on the host. An ordinary user may do that only
    // in a copy of the host's mounts that belongs to the container's user namespace.
    let join_early = pivoted && user::is_rootless();
    logging::open_before_leaving_host();
    child::run(|| {
        if let Some(users) = users.as_ref().filter(|_| join_early) {
            join_users(users)?;
            unshare(CloneFlags::CLONE_NEWNS).context("cannot copy the host's mounts")?;
        }
        // Once we are in the container's mount namespace, host paths may lead anywhere.
        let work = prepare::prepare(rootfs, steps)?;
        let mounter = mount::Mounter::new(bundle.mount_label())?;
        users.iter().filter(|_| !join_early).try_for_each(join_users)?;
        setns(&mounts, CloneFlags::CLONE_NEWNS)
            .context("cannot join the container's mount namespace")?;
        if users.is_some() {
            become_container_root(bundle.user())?;
        }
        rustix::process::umask(Mode::empty());
        apply::apply(rootfs, &mounter.start()?, work)
    })
}

/// The same for a process that the runtime has started in the container's namespaces.
pub fn apply_from_inside(bundle: &Bundle, rootfs: &Rootfs, steps: Vec<Step>) -> Result<()> {
    // On the host, nothing would be mounted on the root's /proc.
    ensure!(
        rootfs.in_procfs("/proc".as_ref())?.is_some(),
        "this must run as a createContainer hook"
    );
    let work = prepare::prepare(rootfs, steps)?;
    rustix::process::umask(Mode::empty());
    apply::apply(rootfs, &mount::Mounter::new(bundle.mount_label())?.start()?, work)
}

/// So that what we create is the container's own. One whose root is not mapped has only its user.
fn become_container_root([uid, gid]: [u32; 2]) -> Result<()> {
    let set_gid = |id| rustix::thread::set_thread_gid(Gid::from_raw_unchecked(id));
    let set_uid = |id| rustix::thread::set_thread_uid(Uid::from_raw_unchecked(id));
    set_gid(0).or_else(|_| set_gid(gid)).context("cannot take the container's group")?;
    set_uid(0).or_else(|_| set_uid(uid)).context("cannot become the container's user")
}
