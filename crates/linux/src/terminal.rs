//! Writing to the terminal that a process was started from.

use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};

use crate::processes;

/// The major number of `/dev/pts/N`.
const PSEUDO_TERMINALS: i32 = 136;

/// `process` is a pid and its start time. It never waits for a terminal that has been stopped.
pub fn write((pid, start): (u32, u64), line: &str) -> Result<()> {
    let stat =
        processes::stat(pid).filter(|stat| stat.starttime == start).context("it has ended")?;
    let user = processes::status(pid).context("it has ended")?.ruid;
    let (major, minor) = stat.tty_nr();
    ensure!(major == PSEUDO_TERMINALS, "it has no terminal");
    let flags =
        OFlags::WRONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut terminal =
        std::fs::File::from(rustix::fs::open(format!("/dev/pts/{minor}"), flags, Mode::empty())?);
    // A container numbers its terminals by itself, so ours with that number may be anybody's.
    let file = terminal.metadata()?;
    let its_terminals = std::fs::metadata(format!("/proc/{pid}/root/dev/pts"))?;
    ensure!(file.dev() == its_terminals.dev(), "its terminal is not one of the host's");
    ensure!(
        file.file_type().is_char_device() && file.uid() == user,
        "its terminal is another user's"
    );
    Ok(terminal.write_all(format!("\r\n{line}\r\n").as_bytes())?)
}
