//! Standing between a command and whoever started us, without being noticed by either.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, Rlimit, WaitOptions};

/// A running command, to which we pass the signals that are sent to us.
pub struct Relay {
    pub pid: u32,
    signals: SignalFd,
}

impl Relay {
    /// Processes that the command leaves behind become our children.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut relayed = SigSet::all();
        // The shell expects to see us stop and go on together with the command.
        for job_control in [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU] {
            relayed.remove(job_control);
        }
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // If our parent left it ignored, we would never learn how the command ended.
        restore_default(Signal::SIGCHLD);
        let original = relayed.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let signals = SignalFd::with_flags(&relayed, SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: between fork and exec this makes one async-signal-safe call.
        unsafe { command.pre_exec(move || Ok(original.thread_set_mask()?)) };
        Ok(Self { pid: command.spawn()?.id(), signals })
    }

    pub fn wait(&self) -> io::Result<ExitStatus> {
        self.wait_and(Duration::from_secs(3600), || {})
    }

    /// Calls `meanwhile` whenever no signal has come for `period`.
    pub fn wait_and(
        &self,
        period: Duration,
        mut meanwhile: impl FnMut(),
    ) -> io::Result<ExitStatus> {
        let period = Timespec::try_from(period).map_err(io::Error::other)?;
        let pid = i32::try_from(self.pid).map_err(io::Error::other)?;
        loop {
            while let Some((ended, status)) = rustix::process::wait(WaitOptions::NOHANG)? {
                if ended.as_raw_pid() == pid {
                    return Ok(ExitStatus::from_raw(status.as_raw()));
                }
            }
            let mut ready = [PollFd::new(&self.signals, PollFlags::IN)];
            if retry_on_intr(|| poll(&mut ready, Some(&period)))? == 0 {
                meanwhile();
                continue;
            }
            // What comes from the kernel is our own affair, or from the terminal, which has sent
            // it to the command too.
            if let Some(info) = self.signals.read_signal()?.filter(|info| info.ssi_code <= 0)
                && let Ok(Ok(signal)) = i32::try_from(info.ssi_signo).map(Signal::try_from)
            {
                let _ = signal::kill(Pid::from_raw(pid), signal);
            }
        }
    }
}

/// Ends as the command did: by the same signal, or else with the returned code.
pub fn end_like(status: ExitStatus) -> u8 {
    if let Some(Ok(signal)) = status.signal().map(Signal::try_from) {
        // Our core dump would overwrite the command's.
        let _ = rustix::process::setrlimit(
            Resource::Core,
            Rlimit { current: Some(0), maximum: Some(0) },
        );
        restore_default(signal);
        let _ = signal::raise(signal).and_then(|()| SigSet::from(signal).thread_unblock());
    }
    shell_code(status)
}

/// The status as a shell gives it, where a signal is 128 and its number.
pub fn shell_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
}

fn restore_default(signal: Signal) {
    // SAFETY: the default action runs no code of ours. It fails only for SIGKILL, which has it.
    let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
}
