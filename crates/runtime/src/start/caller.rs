//! How we were called. Each way in has a constructor here, and the flow reads only the values.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use super::checkpoint::Note;
use crate::oci::grant::Grant;
use crate::oci::runtime::Action;
use crate::request::{Reading, Token};
use crate::share::lease::Owner;
use crate::share::lease::ledger::Role;
use crate::share::lease::wait::Waiting;

pub struct Caller {
    /// How it reads a container that no CDI spec has been applied to.
    pub reading: Reading,
    pub leasing: Leasing,
    pub waiting: Waiting,
    /// Whether the container's cgroup is ours to change.
    pub sets_cgroup: bool,
    /// The checkpoint that the container is to be restored from.
    pub checkpoint: Option<Note>,
}

pub enum Leasing {
    /// Find out what would be granted, and take nothing.
    Preview,
    /// Take a lease, which also reserves this `config.json` until the hook has run.
    Reserve(PathBuf),
    Hold,
    /// Take a further lease for a running container.
    Add(Addition),
    /// The shim has chosen the devices, and has taken the lease.
    Adopt(Box<Grant>),
}

/// What a lease for a running container is added to.
pub struct Addition {
    /// The container's, unless we have never served it.
    pub owner: Option<Owner>,
    pub job: Token,
    pub role: Role,
}

impl Caller {
    /// A hook that does all of the work. The engine is waiting for it.
    pub fn hook(reading: Reading) -> Self {
        let waiting = Waiting { is_capped: true, ends_with_parent: true, tell: on_terminal };
        Self { reading, leasing: Leasing::Hold, waiting, sets_cgroup: true, checkpoint: None }
    }

    pub fn shim(reading: Reading, action: Action, spec: PathBuf) -> Self {
        let hook = Self::hook(reading);
        let waiting = Waiting {
            // Engines call `create`. Whoever calls `run` waits for as long as they like.
            is_capped: action != Action::Run,
            tell: on_stderr_if_terminal,
            ..hook.waiting
        };
        Self { leasing: Leasing::Reserve(spec), waiting, ..hook }
    }

    /// What follows the shim. The runtime has set up the cgroup from `config.json`.
    pub fn after_shim(grant: Grant) -> Self {
        let hook = Self::hook(grant.reading);
        Self { leasing: Leasing::Adopt(grant.into()), sets_cgroup: false, ..hook }
    }

    /// A command that a person runs on the host.
    pub fn command() -> Self {
        let waiting = Waiting { is_capped: false, ends_with_parent: false, tell: on_stderr };
        Self { waiting, ..Self::hook(Reading::Plain) }
    }

    pub fn attach(addition: Addition) -> Self {
        Self { leasing: Leasing::Add(addition), ..Self::command() }
    }

    /// A command that changes nothing.
    pub fn preview() -> Self {
        Self { leasing: Leasing::Preview, ..Self::hook(Reading::Plain) }
    }

    pub fn is_preview(&self) -> bool {
        matches!(self.leasing, Leasing::Preview)
    }

    /// What the shim has decided, if we come after it.
    pub fn grant(&self) -> Option<&Grant> {
        match &self.leasing {
            Leasing::Adopt(grant) => Some(grant),
            _ => None,
        }
    }

    pub fn follows_shim(&self) -> bool {
        self.grant().is_some()
    }

    pub fn addition(&self) -> Option<&Addition> {
        match &self.leasing {
            Leasing::Add(addition) => Some(addition),
            _ => None,
        }
    }
}

fn on_stderr(line: &str) {
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Otherwise it is the container's stderr, which is no place for our news.
fn on_stderr_if_terminal(line: &str) {
    if io::stderr().is_terminal() {
        on_stderr(line);
    }
}

/// A hook's stderr is a pipe to the runtime.
fn on_terminal(line: &str) {
    let _ = File::options()
        .write(true)
        .open("/dev/tty")
        .and_then(|mut tty| tty.write_all(line.as_bytes()));
}
