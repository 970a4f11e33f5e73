//! What a lease is bound to, and whether that is still alive.
//!
//! Where we cannot tell, it is: a GPU is never handed out while its holder may still touch it.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::cgroup::CgroupId;
use crate::linux::boot_id;
use crate::linux::processes::{self, Stat, stat};
use crate::text;

/// The kernel gives the first pid namespace this fixed number. It sees every process.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// The one whose pids we read. LXC calls us in a new namespace, with the host's procfs.
static PID_NAMESPACE: LazyLock<u64> = LazyLock::new(|| {
    let is_ours = fs::read_link("/proc/self")
        .is_ok_and(|us| us == Path::new(&std::process::id().to_string()));
    fs::metadata(if is_ours { "/proc/self/ns/pid" } else { "/proc/1/ns/pid" })
        .map_or(0, |ns| ns.ino())
});

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Life {
    boot: String,
    /// The namespace in which the pids were seen.
    pid_namespace: u64,
    /// The first is the main one: without it, the rest are only ending.
    processes: Vec<ProcessId>,
    cgroup: Option<CgroupId>,
}

/// A pid is used again, but not within the same clock tick.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
struct ProcessId {
    pid: u32,
    start: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    /// Stopped by a signal, such as Ctrl-Z.
    Stopped,
    /// Its main process is gone or has been killed, but not all of it has ended.
    Ending,
    /// It has been ending for this long, which is too long to wait for.
    Stuck(Duration),
    /// Its record cannot be read.
    Damaged,
}

impl State {
    /// The same, apart from how long it has been so.
    pub fn is_like(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

impl Life {
    /// `pids` are in our pid namespace. `cgroup` is one that has no others in it.
    pub fn new(pids: &[u32], cgroup: Option<&Path>) -> Result<Self> {
        let process = |&pid: &u32| Some(ProcessId { pid, start: stat(pid)?.starttime });
        let processes: Vec<ProcessId> = pids.iter().filter_map(process).collect();
        processes.first().context("the process that was to hold the GPUs has ended")?;
        let cgroup = cgroup.and_then(CgroupId::at);
        Ok(Self { boot: boot_id().into(), pid_namespace: *PID_NAMESPACE, processes, cgroup })
    }

    pub fn ours() -> Result<Self> {
        Self::new(&[std::process::id()], None)
    }

    /// `None` once it has ended.
    pub fn state(&self) -> Option<State> {
        if self.boot != boot_id() {
            return None;
        }
        let mut states = self.processes.iter().take(1024).map(|&process| self.state_of(process));
        let main = states.next().flatten();
        main.or_else(|| {
            let others = states.any(|state| state.is_some());
            (others || self.cgroup.as_ref().is_some_and(CgroupId::is_populated))
                .then_some(State::Ending)
        })
    }

    pub fn pid(&self) -> Option<u32> {
        self.processes.first().map(|process| process.pid)
    }

    /// It becomes readable when the main process ends. `None` if that has ended, or is not ours to see.
    pub fn main_pidfd(&self) -> Option<OwnedFd> {
        let main = self.processes.first().filter(|_| self.pid_namespace == *PID_NAMESPACE)?;
        processes::pidfd(main.pid).filter(|_| processes::lives((main.pid, main.start)))
    }

    /// The listed processes that still run, by the pids that we know them by and their start times.
    pub fn living(&self) -> Vec<(u32, u64)> {
        let find = |process: &ProcessId| match self.pid_namespace == *PID_NAMESPACE {
            true => stat(process.pid).filter(|now| now.starttime == process.start),
            false => find_from_outside(*process),
        };
        let found =
            self.processes.iter().take(1024).filter(|_| self.boot == boot_id()).filter_map(find);
        found.map(|stat| (stat.pid.unsigned_abs(), stat.starttime)).collect()
    }

    pub fn cgroup(&self) -> Option<&CgroupId> {
        self.cgroup.as_ref()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.boot, self.pid_namespace, &self.processes)
            == (&other.boot, other.pid_namespace, &other.processes)
    }

    /// Whether a process is one of these, descends from one, or is in their cgroup.
    pub fn includes(&self, pid: u32) -> bool {
        processes::lineage(pid).any(|pid| self.processes.iter().any(|process| process.pid == pid))
            || self.cgroup.as_ref().is_some_and(|cgroup| cgroup.has_member(pid))
    }

    fn state_of(&self, process: ProcessId) -> Option<State> {
        if self.pid_namespace != *PID_NAMESPACE {
            let unknown =
                (*PID_NAMESPACE != FIRST_PID_NAMESPACE || !sees_all()).then_some(State::Running);
            return find_from_outside(process).map_or(unknown, |stat| state_from(&stat));
        }
        match stat(process.pid) {
            Some(stat) if stat.starttime == process.start => state_from(&stat),
            Some(_) => None,
            // procfs can hide other users' processes. Signal 0 still tells that one is there.
            None => {
                let pid = Pid::from_raw(i32::try_from(process.pid).ok()?)?;
                (rustix::process::test_kill_process(pid) != Err(Errno::SRCH))
                    .then_some(State::Running)
            }
        }
    }
}

fn state_from(stat: &Stat) -> Option<State> {
    match stat {
        _ if processes::is_dead(stat) => None,
        _ if processes::is_dying(stat) => Some(State::Ending),
        _ if stat.state == 'T' => Some(State::Stopped),
        _ => Some(State::Running),
    }
}

/// A process that was recorded in a namespace beneath ours has that pid among its several.
fn find_from_outside(process: ProcessId) -> Option<Stat> {
    let has_pid = |ours: u32| {
        let status = fs::read_to_string(format!("/proc/{ours}/status")).unwrap_or_default();
        let mut pids = text::field(&status, "NSpid").unwrap_or_default().split_whitespace();
        pids.any(|pid| text::number(pid) == Some(process.pid))
    };
    processes::all()
        .find(|(pid, stat)| stat.starttime == process.start && has_pid(*pid))
        .map(|found| found.1)
}

fn sees_all() -> bool {
    stat(1).is_some()
}
