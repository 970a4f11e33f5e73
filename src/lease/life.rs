//! What a lease is bound to, and whether that is still alive.
//!
//! Where we cannot tell, it is: a GPU is never handed out while its holder may still touch it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::file;
use crate::format::process_stat::Stat;
use crate::format::text;
use crate::tree::{Node, Tree};

const CGROUPS: &str = "/sys/fs/cgroup";
/// The kernel gives the first pid namespace this fixed number. It sees every process.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

static BOOT: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
});
static PID_NAMESPACE: LazyLock<u64> =
    LazyLock::new(|| fs::metadata("/proc/self/ns/pid").map_or(0, |ns| ns.ino()));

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

/// A restart uses the path again, but not the inode.
#[derive(Clone, Debug, Deserialize, Serialize)]
struct CgroupId {
    /// Beneath `/sys/fs/cgroup`.
    path: PathBuf,
    inode: u64,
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

impl Life {
    /// `pids` are in our pid namespace. `cgroup` is one that has no others in it.
    pub fn new(pids: &[u32], cgroup: Option<&Path>) -> Result<Self> {
        let process = |&pid: &u32| Some(ProcessId { pid, start: stat(pid).ok()?.start });
        let processes: Vec<ProcessId> = pids.iter().filter_map(process).collect();
        processes.first().context("the process that was to hold the GPUs has ended")?;
        let cgroup = cgroup.and_then(|path| {
            let (path, inode) =
                (path.strip_prefix(CGROUPS).ok()?.into(), fs::metadata(path).ok()?.ino());
            Some(CgroupId { path, inode })
        });
        Ok(Self { boot: BOOT.clone(), pid_namespace: *PID_NAMESPACE, processes, cgroup })
    }

    pub fn ours() -> Result<Self> {
        Self::new(&[std::process::id()], None)
    }

    /// `None` once it has ended.
    pub fn state(&self) -> Option<State> {
        if self.boot != *BOOT {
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

    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.boot, self.pid_namespace, &self.processes)
            == (&other.boot, other.pid_namespace, &other.processes)
    }

    /// Whether a process is one of these, descends from one, or is in their cgroup.
    pub fn includes(&self, pid: u32) -> bool {
        let mut line =
            std::iter::successors(Some(pid), |&pid| Some(stat(pid).ok()?.parent)).take(256);
        let members = self
            .cgroup
            .as_ref()
            .and_then(|cgroup| cgroup.open().ok()??.read_member("cgroup.procs").ok());
        line.any(|pid| self.processes.iter().any(|process| process.pid == pid))
            || members.is_some_and(|members| {
                members.lines().any(|member| text::number(member) == Some(pid))
            })
    }

    fn state_of(&self, process: ProcessId) -> Option<State> {
        if self.pid_namespace != *PID_NAMESPACE {
            let unknown =
                (*PID_NAMESPACE != FIRST_PID_NAMESPACE || !sees_all()).then_some(State::Running);
            return find_from_outside(process).map_or(unknown, |stat| state_from(&stat));
        }
        match stat(process.pid) {
            Ok(stat) if stat.start == process.start => state_from(&stat),
            Ok(_) => None,
            // procfs can hide other users' processes. Signal 0 still tells that one is there.
            Err(_) => {
                let pid = Pid::from_raw(i32::try_from(process.pid).ok()?)?;
                (rustix::process::test_kill_process(pid) != Err(Errno::SRCH))
                    .then_some(State::Running)
            }
        }
    }
}

fn state_from(stat: &Stat) -> Option<State> {
    match stat {
        _ if stat.is_dead => None,
        _ if stat.is_dying => Some(State::Ending),
        _ if stat.is_stopped => Some(State::Stopped),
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
    all_processes()
        .find(|(pid, stat)| stat.start == process.start && has_pid(*pid))
        .map(|found| found.1)
}

fn sees_all() -> bool {
    stat(1).is_ok()
}

pub fn all_processes() -> impl Iterator<Item = (u32, Stat)> {
    let pids = file::names("/proc").into_iter().filter_map(|name| text::number(&name));
    pids.filter_map(|pid| Some((pid, stat(pid).ok()?)))
}

pub fn process_name(pid: u32) -> String {
    stat(pid).map_or("?".into(), |stat| stat.name)
}

fn stat(pid: u32) -> io::Result<Stat> {
    let bytes = file::read(format!("/proc/{pid}/stat"), 4096)?;
    Stat::parse(&bytes).ok_or_else(|| ErrorKind::InvalidData.into())
}

struct CgroupDir(Node);

impl CgroupId {
    /// The path is a user's word, so it is confined to cgroupfs. `None` if the cgroup is gone.
    fn open(&self) -> io::Result<Option<CgroupDir>> {
        let dir = Tree::new(Node::at(CWD, CGROUPS)?).dir(&self.path)?;
        let is_cgroup = |dir: &Node| {
            let magic = rustix::fs::fstatfs(dir).map(|fs| fs.f_type);
            matches!(magic, Ok(libc::CGROUP_SUPER_MAGIC | libc::CGROUP2_SUPER_MAGIC))
        };
        Ok(dir.filter(|dir| dir.stat.st_ino == self.inode && is_cgroup(dir)).map(CgroupDir))
    }

    fn is_populated(&self) -> bool {
        match self.open().and_then(|dir| dir.map_or(Ok(false), |dir| dir.is_populated(&mut 1024))) {
            // It was removed while we looked, which only an empty one can be.
            Err(error) => {
                !matches!(Errno::from_io_error(&error), Some(Errno::NODEV | Errno::NOENT))
            }
            Ok(populated) => populated,
        }
    }
}

impl CgroupDir {
    /// v1 has no file that speaks for the cgroups beneath. We look at up to `allowance` of them.
    fn is_populated(&self, allowance: &mut u32) -> io::Result<bool> {
        if rustix::fs::fstatfs(&self.0)?.f_type == libc::CGROUP2_SUPER_MAGIC {
            return Ok(self.read_member("cgroup.events")?.contains("populated 1"));
        }
        *allowance = allowance.saturating_sub(1);
        if *allowance == 0 || !self.read_member("tasks")?.is_empty() {
            return Ok(true);
        }
        for name in self.0.names()? {
            if let Some(child) = self.0.child(name)?.filter(Node::is_dir)
                && Self(child).is_populated(allowance)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read_member(&self, name: &str) -> io::Result<String> {
        use rustix::fs::{Mode, OFlags};
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        io::read_to_string(fs::File::from(rustix::fs::openat(&self.0, name, flags, Mode::empty())?))
    }
}
