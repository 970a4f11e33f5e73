//! Sleeping until something that matters to a waiter has changed.
//!
//! A waiter watches only what is directly in its way: the processes of holders, through pidfds, or
//! the waiter just ahead of it, through that one's bell. A bell is a FIFO that its waiter holds
//! open, so it hangs up when that waiter is served, gives up or is killed. A release thus wakes the
//! head of the queue and nobody else, and each waiter that leaves wakes the next.
//!
//! All of this only saves time. A waiter also checks on a timer, and decides from the ledger alone.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use rungpu_linux::processes;
use rungpu_linux::tree::Node;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use crate::request::Token;
use crate::share::lease::ledger::{Entry, Ledger};

/// How often a waiter checks on those that will wake it, and on those that cannot.
const SLOW_CHECK: Duration = Duration::from_secs(2);
const QUICK_CHECK: Duration = Duration::from_millis(80);
/// The most pidfds that a waiter opens. Any beyond are left to the timer.
const MAX_WATCHED: usize = 256;

pub struct Bell(File);

impl Bell {
    /// Without one, those behind us fall back on their timers.
    pub fn hang(token: Token) -> Option<Self> {
        let path = Ledger::bell_path(token);
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).ok()?;
        let fifo = open_bell(token, OFlags::RDWR)?;
        rustix::fs::fchmod(&fifo, Mode::from(0o660)).ok()?;
        Some(Self(fifo))
    }

    /// Takes the rings since the last call, and says whether there were any.
    fn take_rings(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 512]).is_ok()
    }
}

/// Has that waiter look at the ledger again, by ringing its bell.
pub fn wake(token: Token) {
    // Opening it for reading too means that the write can raise no SIGPIPE.
    if let Some(mut fifo) = open_bell(token, OFlags::RDWR) {
        let _ = fifo.write(b"!");
    }
}

/// A member of the group can put anything under that name, so it is opened only if it is a FIFO.
fn open_bell(token: Token, access: OFlags) -> Option<File> {
    let node = Node::child_of(CWD, Ledger::bell_path(token)).ok()??;
    if node.kind().is_fifo() { node.reopen(access).ok() } else { None }
}

/// A descriptor that tells of someone's end, and the events to ask it for.
struct Alarm(OwnedFd, PollFlags);

impl Alarm {
    fn for_entry(entry: &Entry) -> Option<Self> {
        if entry.is_waiting() {
            // A hang-up is reported without being asked for. A ring is not for us.
            Some(Self(open_bell(entry.token(), OFlags::RDONLY)?.into(), PollFlags::empty()))
        } else {
            Some(Self(entry.record()?.life.main_pidfd()?, PollFlags::IN))
        }
    }

    fn for_process(pid: u32) -> Option<Self> {
        Some(Self(processes::pidfd(pid)?, PollFlags::IN))
    }
}

/// Returns once one of `watched` has changed, our bell has rung, `go_on` says no, or `limit` is
/// over, and says whether it was the bell. `pids` are further processes whose end should make us
/// ask `go_on`.
pub fn sleep(
    ledger: &Ledger,
    watched: &[&Entry],
    bell: Option<&Bell>,
    pids: &[u32],
    limit: Duration,
    go_on: impl Fn() -> Result<bool>,
) -> Result<bool> {
    let began = Instant::now();
    let entries = watched.iter().take(MAX_WATCHED);
    let mut alarms = Vec::from_iter(entries.clone().filter_map(|entry| Alarm::for_entry(entry)));
    let mut may_miss_an_end = alarms.len() < entries.len();
    alarms.extend(pids.iter().filter_map(|&pid| Alarm::for_process(pid)));
    let is_unchanged = |then: &&Entry| {
        ledger.examine(then.name.clone()).is_some_and(|now| now.state.is_like(then.state))
    };
    // What changed before we began to watch has set off no alarm.
    while go_on()? && watched.iter().all(is_unchanged) && began.elapsed() < limit {
        // A holder that is ending is usually gone in a moment.
        let soon = (began.elapsed() / 4).clamp(Duration::from_millis(2), QUICK_CHECK);
        let check = if may_miss_an_end { soon } else { SLOW_CHECK };
        let gone_off = poll(&mut alarms, bell, check.min(limit.saturating_sub(began.elapsed())))?;
        if bell.is_some_and(Bell::take_rings) {
            return Ok(true);
        }
        may_miss_an_end |= gone_off;
    }
    Ok(false)
}

/// Waits for an alarm or the bell, and says whether an alarm went off. Such a one is removed: it
/// would go off for good, though what it stands for may take a while longer to end.
fn poll(alarms: &mut Vec<Alarm>, bell: Option<&Bell>, timeout: Duration) -> Result<bool> {
    let mut fds = Vec::from_iter(alarms.iter().map(|Alarm(fd, events)| PollFd::new(fd, *events)));
    fds.extend(bell.map(|bell| PollFd::new(&bell.0, PollFlags::IN)));
    let _ = rustix::event::poll(&mut fds, Some(&Timespec::try_from(timeout)?));
    let mut is_quiet = Vec::from_iter(fds.iter().map(|fd| fd.revents().is_empty())).into_iter();
    let before = alarms.len();
    alarms.retain(|_| is_quiet.next() == Some(true));
    Ok(alarms.len() < before)
}
