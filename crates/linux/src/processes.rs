//! The host's processes, as procfs shows them.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use procfs_core::process::StatFlags;
use procfs_core::{FromRead, ProcessCGroups};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use crate::device_filter::DeviceNumber;
use crate::{file, text};

pub use procfs_core::ProcessCGroup;
pub use procfs_core::process::{Stat, Status};

const SIGKILL_BIT: u64 = 1 << 8;
/// The most that is read of a command line or an environment.
const MAX_STRINGS: usize = 1 << 20;

/// `None` if the process is gone, or hidden from us.
pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_read(&*file::read(format!("/proc/{pid}/stat"), 4096).ok()?).ok()
}

/// `None` if the process is gone, or hidden from us.
pub fn status(pid: u32) -> Option<Status> {
    let bytes = file::read(format!("/proc/{pid}/status"), MAX_STRINGS).ok()?;
    // Its name is in there, which need not be UTF-8.
    Status::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// Its cgroup in each hierarchy. `pid` can be `self`.
pub fn cgroups(pid: impl Display) -> Option<Vec<ProcessCGroup>> {
    parse_cgroups(&file::read(format!("/proc/{pid}/cgroup"), MAX_STRINGS).ok()?)
}

pub fn parse_cgroups(bytes: &[u8]) -> Option<Vec<ProcessCGroup>> {
    Some(ProcessCGroups::from_read(String::from_utf8_lossy(bytes).as_bytes()).ok()?.0)
}

/// Our number in procfs, which may be that of another pid namespace than ours.
pub fn own_pid() -> Option<u32> {
    text::number(std::fs::read_link("/proc/self").ok()?.to_str()?)
}

/// The `starttime` of a process as a moment on the boot clock.
pub fn start_time(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}

pub fn pids() -> impl Iterator<Item = u32> {
    file::names("/proc").into_iter().filter_map(|name| text::number(&name))
}

pub fn all() -> impl Iterator<Item = (u32, Stat)> {
    pids().filter_map(|pid| Some((pid, stat(pid)?)))
}

pub fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(rustix::process::waitid(WaitId::All, options), Err(rustix::io::Errno::CHILD))
}

/// Whether it is a zombie, with no thread left that could use a device.
pub fn is_dead(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

/// Whether the process that started at that time has yet to end.
pub fn lives((pid, start): (u32, u64)) -> bool {
    stat(pid).is_some_and(|now| now.starttime == start && !is_dead(&now))
}

/// The same, but one that procfs hides from us may.
pub fn may_live((pid, start): (u32, u64)) -> bool {
    if stat(pid).is_some() { lives((pid, start)) } else { is_hidden(pid) }
}

/// procfs can hide other users' processes. Signal 0 still tells that one is there.
pub fn is_hidden(pid: u32) -> bool {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    pid.is_some_and(|pid| rustix::process::test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
}

/// Whether it has SIGKILL pending, or has begun to exit.
pub fn is_dying(stat: &Stat) -> bool {
    stat.signal & SIGKILL_BIT != 0 || stat.flags & StatFlags::PF_EXITING.bits() != 0
}

/// The process, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |&pid: &u32| Some(stat(pid)?.ppid.unsigned_abs()).filter(|parent| *parent != 0);
    std::iter::successors(Some(pid), parent).take(256)
}

/// What tells its mount namespace from others.
pub fn mounts(pid: impl Display) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok()
}

/// The oldest of our ancestors that is in our mount namespace, by its number in procfs. In a new
/// pid namespace that is not the number which `getppid` would give.
pub fn first_in_our_mounts() -> Option<u32> {
    let us = own_pid()?;
    lineage(us).take_while(|&pid| mounts(pid) == mounts(us)).last()
}

/// The oldest process that is in the same mount namespace as `pid`.
pub fn first_beside(pid: u32) -> Option<u32> {
    let its = mounts(pid)?;
    let members = all().filter(|(other, _)| mounts(other).as_ref() == Some(&its));
    members.min_by_key(|(pid, stat)| (stat.starttime, *pid)).map(|(pid, _)| pid)
}

/// Whether it has one of these character devices open or mapped, under whatever name.
pub fn has_open(pid: u32, numbers: &[DeviceNumber]) -> bool {
    let is_one = |path: String| {
        // Without this flag a file on a dead network file system would hang us.
        let Ok(file) = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)
        else {
            return false;
        };
        let number = DeviceNumber { major: file.stx_rdev_major, minor: file.stx_rdev_minor };
        FileType::from_raw_mode(file.stx_mode.into()).is_char_device() && numbers.contains(&number)
    };
    // Threads can have descriptors of their own, and outlive the first.
    let threads = file::names(format!("/proc/{pid}/task")).into_iter();
    let threads = threads.map(|thread| format!("/proc/{pid}/task/{thread}/fd"));
    let mut dirs = threads.chain([format!("/proc/{pid}/map_files")]);
    dirs.any(|dir| file::names(&dir).iter().any(|name| is_one(format!("{dir}/{name}"))))
}

pub fn pidfd(pid: u32) -> Option<OwnedFd> {
    rustix::process::pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
}

/// `roots`, and all the processes among `all` that descend from them.
pub fn family(roots: impl IntoIterator<Item = u32>, all: &[(u32, Stat)]) -> Vec<u32> {
    let (mut family, mut next) = (Vec::from_iter(roots), 0);
    while let Some(&parent) = family.get(next) {
        let children = all.iter().filter(|(_, stat)| stat.ppid.unsigned_abs() == parent);
        let new = Vec::from_iter(children.map(|(pid, _)| *pid).filter(|pid| !family.contains(pid)));
        family.extend(new);
        next += 1;
    }
    family
}

/// Sends a signal to the process that started at that time, and to no later one with its pid.
pub fn signal((pid, start): (u32, u64), signal: Signal) -> bool {
    let pidfd = pidfd(pid).filter(|_| stat(pid).is_some_and(|now| now.starttime == start));
    pidfd.is_some_and(|pidfd| rustix::process::pidfd_send_signal(pidfd, signal).is_ok())
}

/// Kills what `find` gives, again and again, until it gives nothing and all of that has ended. The
/// error is a process that is still there after `patience`.
pub fn kill_all(patience: Duration, find: impl Fn() -> Vec<(u32, u64)>) -> Result<(), u32> {
    let began = Instant::now();
    let mut left = BTreeSet::new();
    loop {
        // A process that is exiting may no longer be found, and still have a device open.
        left.retain(|process| lives(*process));
        for process in find() {
            signal(process, Signal::KILL);
            left.insert(process);
        }
        let Some(&(pid, _)) = left.first() else { return Ok(()) };
        if began.elapsed() > patience {
            return Err(pid);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn name(pid: u32) -> String {
    stat(pid).map_or("?".into(), |stat| stat.comm)
}

/// Its arguments, or the title that it has given itself.
pub fn command_line(pid: u32) -> Option<Vec<String>> {
    strings(pid, "cmdline")
}

/// Each `NAME=value` that it was started with.
pub fn environment(pid: u32) -> Option<Vec<String>> {
    strings(pid, "environ")
}

fn strings(pid: u32, name: &str) -> Option<Vec<String>> {
    let bytes = file::read(format!("/proc/{pid}/{name}"), MAX_STRINGS).ok()?;
    Some(String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect())
}

/// The paths of the files that it has open, as it sees them.
pub fn open_files(pid: u32) -> Vec<PathBuf> {
    let dir = format!("/proc/{pid}/fd");
    let path = |fd| {
        let target = std::fs::read_link(format!("{dir}/{fd}")).ok()?;
        Some(target.to_str()?.trim_end_matches(" (deleted)").into())
    };
    file::names(&dir).iter().filter_map(path).collect()
}
