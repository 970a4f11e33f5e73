//! Entering a container's namespaces, and coming back.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use rungpu_linux::sys::child;
use rungpu_linux::tree::Node;
use rungpu_linux::user;
use rustix::fs::{CWD, Gid, Uid};
use rustix::process::{chroot, fchdir};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Namespaces {
    /// `None` if the container is in our user namespace.
    users: Option<File>,
    mounts: File,
    has_joined_users: Cell<bool>,
    has_joined_mounts: Cell<bool>,
}

impl Namespaces {
    pub fn new(users: Option<File>, mounts: File) -> Self {
        Self {
            users,
            mounts,
            has_joined_users: Cell::new(false),
            has_joined_mounts: Cell::new(false),
        }
    }

    /// Runs `work`, which may join the container. Afterwards paths are the host's again.
    ///
    /// There is no way back from a user namespace, and only the host's root is sure of one from a
    /// mount namespace. For all others a child does the work, which costs a millisecond more.
    pub fn visit<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.users.is_some() || user::is_rootless() {
            return child::run(work);
        }
        let home = File::open("/proc/self/ns/mnt").context("cannot open our mount namespace")?;
        let root = Node::at(CWD, "/").context("cannot open /")?;
        let result = work();
        if self.has_joined_mounts.get()
            && let Err(error) = go_back(&home, &root)
        {
            // Not even the log may be opened now: its path could lead into the image.
            let _ = writeln!(std::io::stderr(), "rungpu: cannot leave the container: {error}");
            std::process::exit(1);
        }
        result
    }

    pub fn has_own_users(&self) -> bool {
        self.users.is_some()
    }

    /// Moves us to a copy of our mounts that belongs to the container's user namespace, if it
    /// has one.
    pub fn copy_hosts_mounts(&self) -> Result<()> {
        if self.users.is_some() {
            self.join_users()?;
            unshare(CloneFlags::CLONE_NEWNS).context("cannot copy the host's mounts")?;
        }
        Ok(())
    }

    /// In a user namespace we become the container's root, so that what we create is its own. One
    /// whose root is not mapped has only its user, with these ids.
    pub fn join(&self, [uid, gid]: [u32; 2]) -> Result<()> {
        self.join_users()?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)
            .context("cannot join the container's mount namespace")?;
        self.has_joined_mounts.set(true);
        if self.users.is_some() {
            let set_gid = |id| rustix::thread::set_thread_gid(Gid::from_raw_unchecked(id));
            let set_uid = |id| rustix::thread::set_thread_uid(Uid::from_raw_unchecked(id));
            set_gid(0).or_else(|_| set_gid(gid)).context("cannot take the container's group")?;
            set_uid(0).or_else(|_| set_uid(uid)).context("cannot become the container's user")?;
        }
        Ok(())
    }

    fn join_users(&self) -> Result<()> {
        match &self.users {
            Some(users) if !self.has_joined_users.replace(true) => {
                setns(users, CloneFlags::CLONE_NEWUSER)
                    .context("cannot join the container's user namespace")
            }
            _ => Ok(()),
        }
    }
}

/// Joining a mount namespace sets our root to its own, and we may have had another.
fn go_back(home: &File, root: &Node) -> std::io::Result<()> {
    setns(home, CloneFlags::CLONE_NEWNS)?;
    fchdir(root)?;
    Ok(chroot(".")?)
}
