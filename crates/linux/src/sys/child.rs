//! Running a closure in a forked child, for work that must not change or hang this process.
//!
//! rungpu starts no threads, and a driver's library, which may, is only loaded in such a
//! child. That is what makes it sound to run any Rust after `fork`.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs `work` in a child that has our descriptors, and waits for its result.
pub fn run<T: Serialize + DeserializeOwned>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (child, mut pipe) = spawn(|_| work())?;
    let mut answer = Vec::new();
    pipe.read_to_end(&mut answer)?;
    // This fails if our parent left SIGCHLD ignored. The answer says all that we need.
    let status = retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
    decode(&answer, status.ok().flatten().and_then(|s| s.1.terminating_signal()))
}

/// Runs `work` in a child that has none of our descriptors. `None` if it is not done in time.
///
/// A child that is stuck in a driver cannot be killed. It is left behind, and must then hold
/// no lock of ours, and no pipe on which an engine waits.
pub fn run_isolated<T: Serialize + DeserializeOwned>(
    limit: Duration,
    work: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    reap_left_behind();
    let start = Instant::now();
    let left = || limit.saturating_sub(start.elapsed());
    let (child, mut pipe) = spawn(|keep| {
        close_all_but(keep).context("cannot close inherited descriptors")?;
        work()
    })?;
    let (mut answer, mut buffer) = (Vec::new(), [0; 4096]);
    // The answer is one line. Waiting for the end of the pipe would also wait for the driver
    // to let go of the child.
    while answer.last() != Some(&b'\n') {
        let mut ready = [PollFd::new(&pipe, PollFlags::IN)];
        match rustix::event::poll(&mut ready, Some(&Timespec::try_from(left())?)) {
            Ok(0) => {
                process::kill_process(child, Signal::KILL)?;
                return Ok(None);
            }
            Err(Errno::INTR) => continue,
            result => result?,
        };
        match pipe.read(&mut buffer)? {
            0 => break,
            read => answer.extend(buffer.iter().take(read)),
        }
    }
    // The driver may take seconds to let go of the child. Only one that gave no answer is waited
    // for, to learn what ended it.
    let signal = loop {
        match process::waitpid(Some(child), WaitOptions::NOHANG) {
            Ok(None) if answer.is_empty() && !left().is_zero() => {
                std::thread::sleep(Duration::from_micros(200))
            }
            Ok(None) => {
                LEFT_BEHIND.with_borrow_mut(|children| children.push(child));
                break None;
            }
            status => break status.ok().flatten().and_then(|s| s.1.terminating_signal()),
        }
    };
    decode(&answer, signal).map(Some)
}

/// Runs `work` in a process that has none of our descriptors, and that goes on when we have ended.
pub fn detach(work: impl FnOnce()) -> Result<()> {
    // The child ends at once, so the one that it forks is nobody's to wait for.
    run(|| {
        // SAFETY: as in `spawn`.
        let pid = unsafe { libc::fork() };
        super::checked(pid.into()).context("cannot fork")?;
        if pid == 0 {
            let _ = catch_unwind(AssertUnwindSafe(|| close_all_but(-1).map(|()| work())));
            // SAFETY: as in `spawn`.
            unsafe { libc::_exit(0) }
        }
        Ok(())
    })
}

thread_local! {
    /// Children that had not ended when they answered. A long wait would collect their zombies.
    static LEFT_BEHIND: RefCell<Vec<Pid>> = const { RefCell::new(Vec::new()) };
}

fn reap_left_behind() {
    let lives = |&pid: &Pid| matches!(process::waitpid(Some(pid), WaitOptions::NOHANG), Ok(None));
    LEFT_BEHIND.with_borrow_mut(|children| children.retain(lives));
}

/// Forks. The child calls `work` with the descriptor of its result pipe, and never returns.
fn spawn<T: Serialize>(work: impl FnOnce(RawFd) -> Result<T>) -> Result<(Pid, PipeReader)> {
    let (reader, mut writer) = io::pipe()?;
    // SAFETY: this process has one thread, so no lock is held in the child.
    let pid = unsafe { libc::fork() };
    super::checked(pid.into()).context("cannot fork")?;
    if let Some(child) = Pid::from_raw(pid) {
        return Ok((child, reader));
    }
    // A panic must not unwind into the parent's frames.
    let _ = catch_unwind(AssertUnwindSafe(|| -> Result<()> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let result = work(writer.as_raw_fd()).map_err(|error| format!("{error:#}"));
        let line = serde_json::to_string(&result)? + "\n";
        Ok(writer.write_all(line.as_bytes())?)
    }));
    // SAFETY: `_exit` runs no destructor or exit handler, which belong to the parent.
    unsafe { libc::_exit(0) }
}

fn decode<T: DeserializeOwned>(answer: &[u8], signal: Option<i32>) -> Result<T> {
    match (serde_json::from_slice::<Result<T, String>>(answer), signal) {
        (Ok(result), _) => result.map_err(|message| anyhow!(message)),
        (Err(_), Some(signal)) => bail!("the helper process was killed by signal {signal}"),
        (Err(_), None) => bail!("the helper process ended without an answer"),
    }
}

fn close_all_but(keep: RawFd) -> io::Result<()> {
    log::set_max_level(log::LevelFilter::Off);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    drop(null);
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2 && fd != keep) {
        // SAFETY: the owners of these descriptors are in frames that the child never returns
        // to, and in the logger, which is now off.
        unsafe { libc::close(fd) };
    }
    Ok(())
}
