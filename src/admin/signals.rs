//! Sending a signal to the processes of a lease.
//!
//! A member of the group can write any pid and any cgroup into a record. So the cgroup counts only
//! in a record of root's, and for any other the signals are sent as the user whose file it is.

use anyhow::Result;
use nix::unistd::{Uid, setresuid};
use rungpu_linux::processes;
use rungpu_linux::sys::child;
use rungpu_runtime::share::lease::ledger::{Entry, Record};
use rustix::process::Signal;

#[derive(Clone, Copy, PartialEq)]
pub enum Force {
    Terminate,
    Kill,
    /// Also a `rungpuctl run` that has not ended with its command.
    KillRunToo,
}

/// Says whether any process got the signal.
pub fn send(entry: &Entry, force: Force) -> Result<bool> {
    let Some(record) = entry.record() else { return Ok(false) };
    let signal = if force == Force::Terminate { Signal::TERM } else { Signal::KILL };
    let living = record.life.living();
    // A container's first process is told to stop, as its engine would do it.
    let is_for_first_only = signal != Signal::KILL && entry.is_container() && !living.is_empty();
    let targets =
        if is_for_first_only { living.clone() } else { every_process(record, entry.uid, force) };
    let send = || {
        let has_sent = send_to(&targets, signal);
        // A stopped process would not act on SIGTERM, nor a stopped `run` see its command end.
        send_to(&[&targets[..], &living].concat(), Signal::CONT);
        has_sent
    };
    if entry.uid == 0
        && let Some(cgroup) = record.life.cgroup()
    {
        cgroup.thaw();
    }
    // What an outside job has started through `sudo` is not its to lose.
    let sender = entry.outside_user().unwrap_or(entry.uid);
    let us = rustix::process::geteuid();
    if us.as_raw() == sender {
        return Ok(send());
    }
    if !us.is_root() {
        return Ok(false);
    }
    child::run(|| {
        let uid = Uid::from_raw(sender);
        setresuid(uid, uid, uid)?;
        Ok(send())
    })
}

/// Each with its start time. `uid` is the user whose file the record is.
fn every_process(record: &Record, uid: u32, force: Force) -> Vec<(u32, u64)> {
    let mut roots = Vec::from_iter(record.life.living().into_iter().map(|(pid, _)| pid));
    if uid == 0
        && let Some(cgroup) = record.life.cgroup()
    {
        roots.extend(cgroup.members());
    }
    let all = Vec::from_iter(processes::all());
    let stat_of = |pid: u32| all.iter().find(|(other, _)| *other == pid).map(|(_, stat)| stat);
    let mut family = processes::family(roots, &all);
    // `rungpuctl run` must outlive its command, to adopt what that leaves behind.
    if force != Force::KillRunToo
        && let Some(main) = record.life.pid().and_then(stat_of)
    {
        family.retain(|pid| *pid != main.ppid.unsigned_abs());
    }
    family.into_iter().filter_map(|pid| Some((pid, stat_of(pid)?.starttime))).collect()
}

fn send_to(targets: &[(u32, u64)], signal: Signal) -> bool {
    let mut has_sent = false;
    for &target in targets {
        has_sent |= processes::signal(target, signal);
    }
    has_sent
}
