//! Confining `rungpuctl run`, and the fence around logins, under the real systemd and the real kernel.

mod forged;
mod jobs;
mod logins;
mod step;
mod variables;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use crate::sim::fence::{self, login};
use crate::sim::{Cgroups, Host, Outcome, Sim, command, run, sh, spawn};

const FENCE: &str = "[allocator]\nfence = true\ngrace = 0\n";

/// No GPU's minor is its index.
fn nvidia_host() -> Host {
    Host::with_minors(&[2, 0, 3, 1])
}

fn with_units(host: Host, part: impl FnOnce(&mut Sim)) {
    host.cgroups(Cgroups::Systemd).run(|sim| {
        fence::install(sim);
        part(sim);
    });
}

fn behind_the_fence(host: Host, part: impl FnOnce(&mut Sim)) {
    with_units(host, |sim| {
        sim.config(FENCE);
        sh("rungpuctl warm");
        part(sim);
    });
}

/// Runs a script in a new session of that user's.
fn attempt(user: &str, script: &str) -> Outcome {
    run(command(&format!("{} sh -ec", login(user))).arg(script))
}

#[track_caller]
fn by(user: &str, script: &str) -> String {
    attempt(user, script).success()
}

/// A shell that runs one line at a time. It ends when this is dropped.
struct Shell(Child);

impl Shell {
    /// `words` are those that start it.
    fn under(words: &str) -> Self {
        let mut shell = Self(spawn(command(&format!("{words} sh")).stdin(Stdio::piped())));
        assert_eq!(shell.ask("echo started"), "started");
        shell
    }

    fn in_job(user: &str, flags: &str) -> Self {
        Self::under(&format!("{} rungpuctl run --wait 0 {flags}", login(user)))
    }

    /// The one line that the script prints.
    fn ask(&mut self, script: &str) -> String {
        writeln!(self.0.stdin.as_ref().unwrap(), "{script}").unwrap();
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().into()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.0.stdin.take();
        let _ = self.0.wait();
    }
}
