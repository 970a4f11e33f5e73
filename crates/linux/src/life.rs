//! The processes and the cgroup of a container or a command, and whether they are still alive.
//!
//! Where we cannot tell, they are: nothing is handed out while its holder may still touch it.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::boot_id;
use crate::cgroup::CgroupId;
use crate::clock::since_boot;
use crate::processes::{self, Stat, stat};

/// The kernel gives the first pid namespace this fixed number. It sees every process.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// The most processes of one life that are looked at.
pub const MAX_PROCESSES: usize = 1024;

/// Our pid in procfs. LXC calls us in a new namespace, with the host's procfs.
static OWN_PID: LazyLock<u32> =
    LazyLock::new(|| processes::own_pid().unwrap_or_else(std::process::id));

/// The namespace whose pids we read.
static PID_NAMESPACE: LazyLock<u64> = LazyLock::new(|| {
    let procfs_is_ours = *OWN_PID == std::process::id();
    let namespace = if procfs_is_ours { "/proc/self/ns/pid" } else { "/proc/1/ns/pid" };
    fs::metadata(namespace).map_or(0, |namespace| namespace.ino())
});

/// Lease records store this, so its fields must stay.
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
pub enum Liveness {
    Running,
    /// Stopped by a signal, such as Ctrl-Z.
    Stopped,
    /// Its main process is gone or has been killed, but not all of it has ended.
    Ending,
    Ended,
}

impl Life {
    /// `pids` are in our pid namespace. `cgroup` is one that has no others in it.
    pub fn new(pids: &[u32], cgroup: Option<&Path>) -> Result<Self> {
        let identify = |&pid: &u32| Some(ProcessId { pid, start: stat(pid)?.starttime });
        let processes: Vec<ProcessId> = pids.iter().filter_map(identify).collect();
        ensure!(!processes.is_empty(), "the process that was to hold the lease has ended");
        Ok(Self {
            boot: boot_id().into(),
            pid_namespace: *PID_NAMESPACE,
            processes,
            cgroup: cgroup.and_then(CgroupId::at),
        })
    }

    pub fn ours() -> Result<Self> {
        Self::new(&[*OWN_PID], None)
    }

    pub fn liveness(&self) -> Liveness {
        if self.boot != boot_id() {
            return Liveness::Ended;
        }
        let mut processes = self.listed().map(|process| self.liveness_of(process));
        let main = processes.next().unwrap_or(Liveness::Ended);
        if main != Liveness::Ended {
            return main;
        }
        let has_survivors = processes.any(|process| process != Liveness::Ended)
            || self.cgroup.as_ref().is_some_and(CgroupId::is_populated);
        if has_survivors { Liveness::Ending } else { Liveness::Ended }
    }

    /// Whether its main process is there, and has not been killed.
    pub fn goes_on(&self) -> bool {
        matches!(self.liveness(), Liveness::Running | Liveness::Stopped)
    }

    /// The pid of its main process.
    pub fn pid(&self) -> Option<u32> {
        self.processes.first().map(|process| process.pid)
    }

    /// It becomes readable when the main process ends. `None` if that has ended, or is not ours to
    /// see.
    pub fn main_pidfd(&self) -> Option<OwnedFd> {
        if self.pid_namespace != *PID_NAMESPACE {
            return None;
        }
        let main = self.processes.first()?;
        let pidfd = processes::pidfd(main.pid)?;
        processes::lives((main.pid, main.start)).then_some(pidfd)
    }

    /// The listed processes that still run, by the pids that we know them by and their start times.
    pub fn living(&self) -> Vec<(u32, u64)> {
        if self.boot != boot_id() {
            return Vec::new();
        }
        let found = self.listed().filter_map(|process| self.find(process));
        found.map(|stat| (stat.pid.unsigned_abs(), stat.starttime)).collect()
    }

    pub fn cgroup(&self) -> Option<&CgroupId> {
        self.cgroup.as_ref()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.boot == other.boot
            && self.pid_namespace == other.pid_namespace
            && self.processes == other.processes
    }

    /// A number that only this life has.
    pub fn fingerprint(&self) -> u128 {
        let Some(main) = self.processes.first() else { return 0 };
        u128::from(self.pid_namespace) << 96 | u128::from(main.pid) << 64 | u128::from(main.start)
    }

    /// How long ago its main process began.
    pub fn age(&self) -> Duration {
        let start = self.processes.first().map_or(0, |main| main.start);
        since_boot().saturating_sub(processes::start_time(start))
    }

    /// Whether a process is one of these, descends from one, or is in their cgroup.
    pub fn includes(&self, pid: u32) -> bool {
        processes::lineage(pid).any(|pid| self.listed().any(|process| process.pid == pid))
            || self.cgroup.as_ref().is_some_and(|cgroup| cgroup.has_member(pid))
    }

    fn listed(&self) -> impl Iterator<Item = ProcessId> {
        self.processes.iter().copied().take(MAX_PROCESSES)
    }

    fn find(&self, process: ProcessId) -> Option<Stat> {
        if self.pid_namespace == *PID_NAMESPACE {
            stat(process.pid).filter(|now| now.starttime == process.start)
        } else {
            find_from_outside(process)
        }
    }

    fn liveness_of(&self, process: ProcessId) -> Liveness {
        if self.pid_namespace != *PID_NAMESPACE {
            return match find_from_outside(process) {
                Some(stat) => liveness_from(&stat),
                None if sees_every_process() => Liveness::Ended,
                None => Liveness::Running,
            };
        }
        match stat(process.pid) {
            Some(stat) if stat.starttime == process.start => liveness_from(&stat),
            None if processes::is_hidden(process.pid) => Liveness::Running,
            _ => Liveness::Ended,
        }
    }
}

fn liveness_from(stat: &Stat) -> Liveness {
    if processes::is_dead(stat) {
        Liveness::Ended
    } else if processes::is_dying(stat) {
        Liveness::Ending
    } else if stat.state == 'T' {
        Liveness::Stopped
    } else {
        Liveness::Running
    }
}

/// A process that was recorded in a namespace beneath ours has that pid among its several.
fn find_from_outside(process: ProcessId) -> Option<Stat> {
    let has_pid = |ours: u32| {
        let pids = processes::status(ours).and_then(|status| status.nspid).unwrap_or_default();
        pids.iter().any(|pid| pid.unsigned_abs() == process.pid)
    };
    let (_, stat) =
        processes::all().find(|(pid, stat)| stat.starttime == process.start && has_pid(*pid))?;
    Some(stat)
}

fn sees_every_process() -> bool {
    *PID_NAMESPACE == FIRST_PID_NAMESPACE && stat(1).is_some()
}
