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
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use super::ledger::{DIR, Ledger, bell};
use super::survey::{self, Entry};
use crate::linux::processes;
use crate::linux::tree::Node;
use crate::request::Token;

/// How often a waiter checks on those that will wake it, and on those that cannot.
const SLOW_CHECK: Duration = Duration::from_secs(2);
const QUICK_CHECK: Duration = Duration::from_millis(80);
/// The most pidfds that a waiter opens. Any beyond are left to the timer.
const MAX_WATCHED: usize = 256;

pub struct Bell(File);

impl Bell {
    /// Without one, those behind us fall back on their timers.
    pub fn hang(token: Token) -> Option<Self> {
        let path = format!("{DIR}/{}", bell(token));
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).ok()?;
        let fifo = open(token, OFlags::RDWR)?;
        rustix::fs::fchmod(&fifo, Mode::from(0o660)).ok()?;
        Some(Self(fifo))
    }

    /// Has that waiter look at the ledger again.
    pub fn ring(token: Token) {
        // Opening it for reading too means that the write can raise no SIGPIPE.
        let _ = open(token, OFlags::RDWR).map(|mut fifo| fifo.write(b"!"));
    }

    /// Whether it was rung.
    fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 512]).is_ok()
    }
}

/// A member of the group can put anything under that name, so it is opened only if it is a FIFO.
fn open(token: Token, access: OFlags) -> Option<File> {
    let node = Node::child_of(CWD, format!("{DIR}/{}", bell(token))).ok()??;
    node.kind().is_fifo().then(|| node.reopen(access).ok())?
}

/// Returns once one of `watched` has changed, our bell has rung, or `limit` is over, and says
/// whether it was the bell. `pids` are further processes whose end should make us call `go_on`.
pub fn sleep(
    ledger: &Ledger,
    watched: &[&Entry],
    bell: Option<&Bell>,
    pids: &[u32],
    limit: Duration,
    go_on: impl Fn() -> Result<()>,
) -> Result<bool> {
    let began = Instant::now();
    let signal = |entry: &&Entry| match entry.is_waiting() {
        true => open(entry.token(), OFlags::RDONLY)
            .map(|fifo| (OwnedFd::from(fifo), PollFlags::empty())),
        false => Some((entry.record()?.life.main_pidfd()?, PollFlags::IN)),
    };
    let mut signals = Vec::from_iter(watched.iter().take(MAX_WATCHED).filter_map(signal));
    let mut is_deaf = signals.len() < watched.len().min(MAX_WATCHED);
    signals.extend(pids.iter().filter_map(|&pid| Some((processes::pidfd(pid)?, PollFlags::IN))));
    let is_unchanged = |then: &&Entry| {
        survey::examine(ledger, then.name.clone()).is_some_and(|now| now.state.is_like(then.state))
    };
    // What changed before we began to watch has sent its signal to nobody.
    while watched.iter().all(is_unchanged) && began.elapsed() < limit {
        go_on()?;
        // A holder that is ending is usually gone in a moment.
        let soon = (began.elapsed() / 4).clamp(Duration::from_millis(2), QUICK_CHECK);
        let check = if is_deaf { soon } else { SLOW_CHECK };
        let timeout = Timespec::try_from(check.min(limit.saturating_sub(began.elapsed())))?;
        let mut fds = Vec::from_iter(signals.iter().map(|(fd, events)| PollFd::new(fd, *events)));
        fds.extend(bell.map(|bell| PollFd::new(&bell.0, PollFlags::IN)));
        let _ = rustix::event::poll(&mut fds, Some(&timeout));
        let mut fired = Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty()));
        if bell.is_some_and(|bell| fired.pop() == Some(true) && bell.take()) {
            return Ok(true);
        }
        // Each of these fires for good, though what it stands for may take a while longer.
        is_deaf |= fired.contains(&true);
        let mut fired = fired.into_iter();
        signals.retain(|_| fired.next() != Some(true));
    }
    go_on().map(|()| false)
}
