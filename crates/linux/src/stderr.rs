//! Writing to another process's stderr, without being led to write anywhere else.
//!
//! Opening `/proc/PID/fd/2` would check our rights, and so could open for writing what the process
//! may only read. We duplicate its descriptor instead, and write with no rights at all.

use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::FileType;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::sys::child;
use crate::{processes, user};

const NOBODY: u32 = 65534;
/// The descriptor's flags are the process's too, so it cannot be made non-blocking. If a write
/// blocks although there was room, the child that makes it is given up after this long.
const PATIENCE: Duration = Duration::from_secs(1);

/// `process` is a pid and its start time.
pub fn write(process: (u32, u64), line: &str) -> Result<()> {
    let written = child::run_isolated(PATIENCE, || {
        let stderr = duplicate(process)?;
        // A socket tells its reader who wrote. A rootless engine has no rights to give up.
        if !user::is_rootless() {
            setgroups(&[])?;
            setresgid(Gid::from_raw(NOBODY), Gid::from_raw(NOBODY), Gid::from_raw(NOBODY))?;
            setresuid(Uid::from_raw(NOBODY), Uid::from_raw(NOBODY), Uid::from_raw(NOBODY))?;
        }
        ensure!(has_room(&stderr), "it is full");
        rustix::io::write(&stderr, line.as_bytes())?;
        Ok(())
    });
    written?.context("it is full")
}

/// Whether a line can be written without waiting for a reader.
pub fn has_room(output: impl AsFd) -> bool {
    let mut ready = [PollFd::new(&output, PollFlags::OUT)];
    rustix::event::poll(&mut ready, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

pub fn is_terminal(process: (u32, u64)) -> bool {
    duplicate(process).is_ok_and(|stderr| stderr.is_terminal())
}

fn duplicate(process: (u32, u64)) -> Result<OwnedFd> {
    let pidfd = processes::pidfd(process.0).filter(|_| processes::lives(process));
    let stderr = pidfd_getfd(pidfd.context("it has ended")?, 2, PidfdGetfdFlags::empty())?;
    let kind = FileType::from_raw_mode(rustix::fs::fstat(&stderr)?.st_mode);
    let is_terminal = kind.is_char_device() && stderr.is_terminal();
    ensure!(kind.is_fifo() || kind.is_socket() || is_terminal, "it is no pipe, socket or terminal");
    Ok(stderr)
}
