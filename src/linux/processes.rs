//! The host's processes, as procfs shows them.

use std::os::fd::OwnedFd;

use procfs_core::FromRead;
use procfs_core::process::StatFlags;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::file;
use crate::text;
pub use procfs_core::process::Stat;

const SIGKILL_BIT: u64 = 1 << 8;

/// `None` if the process is gone, or hidden from us.
pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_read(&*file::read(format!("/proc/{pid}/stat"), 4096).ok()?).ok()
}

pub fn pids() -> impl Iterator<Item = u32> {
    file::names("/proc").into_iter().filter_map(|name| text::number(&name))
}

pub fn all() -> impl Iterator<Item = (u32, Stat)> {
    pids().filter_map(|pid| Some((pid, stat(pid)?)))
}

/// Whether it is a zombie, with no thread left that could use a device.
pub fn is_dead(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

/// Whether it has SIGKILL pending, or has begun to exit.
pub fn is_dying(stat: &Stat) -> bool {
    stat.signal & SIGKILL_BIT != 0 || stat.flags & StatFlags::PF_EXITING.bits() != 0
}

/// The oldest of our ancestors that is in our mount namespace, by its number in procfs. In a new
/// pid namespace that is not the number which `getppid` would give.
pub fn first_in_our_mounts() -> Option<u32> {
    let mounts = |pid| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let us = text::number(std::fs::read_link("/proc/self").ok()?.to_str()?)?;
    let line = std::iter::successors(Some(us), |&pid| stat(pid)?.ppid.try_into().ok());
    line.take_while(|&pid| mounts(pid) == mounts(us)).last()
}

pub fn pidfd(pid: u32) -> Option<OwnedFd> {
    rustix::process::pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
}

/// `roots`, and all the processes among `all` that descend from them.
pub fn family(roots: impl IntoIterator<Item = u32>, all: &[(u32, Stat)]) -> Vec<u32> {
    let (mut family, mut next) = (Vec::from_iter(roots), 0);
    while let Some(&parent) = family.get(next) {
        let children = all
            .iter()
            .filter(|(pid, stat)| stat.ppid.unsigned_abs() == parent && !family.contains(pid));
        family.extend(Vec::from_iter(children.map(|(pid, _)| *pid)));
        next += 1;
    }
    family
}

/// Sends a signal to the process that started at that time, and to no later one with its pid.
pub fn signal((pid, start): (u32, u64), signal: Signal) -> bool {
    let pidfd = pidfd(pid).filter(|_| stat(pid).is_some_and(|now| now.starttime == start));
    pidfd.is_some_and(|pidfd| rustix::process::pidfd_send_signal(pidfd, signal).is_ok())
}

pub fn name(pid: u32) -> String {
    stat(pid).map_or("?".into(), |stat| stat.comm)
}

/// The minors of the GPUs that it has open.
pub fn open_gpus(pid: u32) -> Vec<u32> {
    let dir = format!("/proc/{pid}/fd");
    let minor = |fd| {
        let target = std::fs::read_link(format!("{dir}/{fd}")).ok()?;
        text::number(target.to_str()?.trim_end_matches(" (deleted)").strip_prefix("/dev/nvidia")?)
    };
    file::names(&dir).iter().filter_map(minor).collect()
}
