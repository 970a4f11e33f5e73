//! A container or a command that the test can talk to.
//!
//! Each runs [`script`], with a socket as its stdin and stdout. So the test learns from the process
//! itself that it has started, what it can open, and that it is gone.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::operation::Name;

pub struct Process {
    child: Child,
    socket: UnixStream,
    stderr: PathBuf,
}

/// What has become of a request.
#[derive(Clone, Copy)]
pub enum News {
    Nothing,
    Started,
    Failed,
}

/// Runs `look` at its start and for each question, until it is told to stop.
pub fn script(look: &str) -> String {
    format!("{look}; while read -r line && [ \"$line\" = look ]; do {look}; done")
}

impl Process {
    /// Runs the words in a process group of their own, as a terminal would.
    pub fn spawn(name: Name, words: &[String]) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        // The limit only keeps a broken test from hanging.
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let stderr = PathBuf::from(format!("/run/sim/{name}.stderr"));
        // Whoever runs the tests in the background of a shell has SIGINT ignored.
        let child = Command::new("env")
            .arg("--default-signal=INT")
            .args(words)
            .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
            .stdout(OwnedFd::from(theirs))
            .stderr(File::create(&stderr).unwrap())
            .process_group(0)
            .spawn()
            .unwrap();
        Self { child, socket, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Does not block.
    pub fn news(&mut self) -> News {
        let has_failed = self.child.try_wait().unwrap().is_some_and(|status| !status.success());
        match self.peek() {
            Some(1) => News::Started,
            Some(_) if self.has_exited() => News::Failed,
            None if has_failed => News::Failed,
            _ => News::Nothing,
        }
    }

    /// 1 if there is something to read, 0 if all who could write are gone, and otherwise `None`.
    fn peek(&self) -> Option<usize> {
        use rustix::net::{RecvFlags, recv};
        match recv(&self.socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((length, _)) => Some(length),
            Err(rustix::io::Errno::AGAIN) => None,
            Err(_) => Some(0),
        }
    }

    /// `None` if it has ended.
    pub fn read_line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        loop {
            let mut byte = [0];
            match self.socket.read_exact(&mut byte) {
                Ok(()) if byte == *b"\n" => return Some(String::from_utf8(line).unwrap()),
                Ok(()) => line.extend(byte),
                Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("no answer"),
                Err(_) => return None,
            }
        }
    }

    /// `None` if it has ended.
    pub fn look(&mut self) -> Option<String> {
        self.socket.write_all(b"look\n").ok()?;
        self.read_line()
    }

    /// Has the script end, now or once it has started.
    pub fn stop(&mut self) {
        let _ = self.socket.write_all(b"stop\n");
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Whether the process that we started has exited. A container may outlive that.
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// `None` if it has not exited, or a signal has ended it.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().unwrap()?.code()
    }

    /// Whether the script has ended too.
    pub fn is_gone(&mut self) -> bool {
        self.has_exited() && self.peek() == Some(0)
    }

    pub fn signal_group(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    /// Kills only the process that we started.
    pub fn kill_first(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap().trim_end().into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Whether every other process of the simulated host is waiting for something.
pub fn all_sleep() -> bool {
    let pids = fs::read_dir("/proc").unwrap().flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    pids.filter(|pid| *pid != std::process::id()).all(|pid| {
        // One that has just ended may have woken another.
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['S', 'T', 'Z']))
    })
}
