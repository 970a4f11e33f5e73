//! The cgroup in which a `rungpuctl run` is confined.
//!
//! It is beneath the one that its caller was in, so the job stays a part of that unit.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use rungpu_linux::cgroup::DeviceCgroup;
use rungpu_linux::device_filter::{self, Gate};
use rungpu_linux::{cgroup_programs, file, processes};
use rungpu_runtime::fence;
use rungpu_runtime::request::Token;
use rungpu_runtime::share::lease::ledger::Entry;

const PROGRAM: &str = "rungpu_job";

/// The process that has connected, as the kernel knows it.
pub struct Caller {
    pid: u32,
    /// When it started, in clock ticks. `None` if it has already ended.
    start: Option<u64>,
    uid: u32,
}

impl Caller {
    pub fn of(connection: &UnixStream) -> Result<Self> {
        let peer = getsockopt(connection, sockopt::PeerCredentials)
            .context("only rungpu-fence.socket runs this, with a connection as its input")?;
        let pid = peer.pid().unsigned_abs();
        Ok(Self { pid, start: processes::stat(pid).map(|stat| stat.starttime), uid: peer.uid() })
    }

    /// A process can end once it has connected, and another user's get its pid.
    fn is_still_there(&self) -> bool {
        let is_its_users = processes::status(self.pid).is_some_and(|it| it.euid == self.uid);
        is_its_users && self.start.is_some_and(|start| processes::lives((self.pid, start)))
    }

    pub fn is_run_of(&self, entry: &Entry) -> bool {
        let is_us = |(pid, start): &(u32, u64)| *pid == self.pid && Some(*start) == self.start;
        entry.uid == self.uid
            && entry.is_run()
            && entry.record().is_some_and(|record| record.life.living().iter().any(is_us))
    }

    /// Where its job with this lease is to be.
    pub fn job_cgroup(&self, lease: Token) -> Result<PathBuf> {
        ensure!(self.is_still_there(), "the caller has ended");
        let own = processes::cgroups(self.pid).and_then(|all| DeviceCgroup::of(self.pid, &all));
        let mut parent =
            own.filter(|own| own.unified).context("it is in no cgroup of version 2")?.path;
        // A job that is started from another is one of its own, and the other's filter would deny it
        // its GPUs.
        if fence::is_job_cgroup(&parent) && is_roots(&parent) {
            parent.pop();
        }
        Ok(parent.join(fence::job_cgroup_name(lease, self.uid)))
    }

    pub fn move_to(&self, cgroup: &Path) -> Result<()> {
        ensure!(self.is_still_there(), "the caller has ended");
        fs::write(cgroup.join("cgroup.procs"), self.pid.to_string())
            .with_context(|| format!("cannot move it to {}", cgroup.display()))
    }
}

/// Beneath `user@.service`, users can make cgroups of any name.
fn is_roots(cgroup: &Path) -> bool {
    fs::metadata(cgroup).is_ok_and(|dir| dir.uid() == 0)
}

/// The cgroup has its filter before any process is in it.
pub fn create(cgroup: &Path, gates: &[Gate]) -> Result<()> {
    let shown = cgroup.display();
    file::create_dir(cgroup, 0o755).with_context(|| format!("cannot create {shown}"))?;
    ensure!(is_roots(cgroup), "{shown} exists already, and is not root's");
    set_filter(cgroup, gates).with_context(|| format!("cannot attach a filter to {shown}"))
}

/// For a job that has ended. Whatever it has left running keeps only what it has open.
pub fn close(cgroup: &Path, gates: &[Gate]) -> Result<()> {
    if remove_if_empty(cgroup) {
        return Ok(());
    }
    match set_filter(cgroup, gates) {
        // Its unit has ended just now.
        Err(_) if !cgroup.exists() => Ok(()),
        set => set.with_context(|| format!("cannot close the GPUs of {}", cgroup.display())),
    }
}

/// Says whether it is gone.
pub fn remove_if_empty(cgroup: &Path) -> bool {
    !is_roots(cgroup)
        || fs::remove_dir(cgroup).map_or_else(|it| it.kind() == ErrorKind::NotFound, |()| true)
}

fn set_filter(cgroup: &Path, gates: &[Gate]) -> std::io::Result<()> {
    cgroup_programs::set(File::open(cgroup)?.as_fd(), PROGRAM, &device_filter::gated(gates))
}
