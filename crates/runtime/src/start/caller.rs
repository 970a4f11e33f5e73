//! How we were called. Each way in has a constructor here, and the flow reads only the values.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use crate::oci::runtime::Action;
use crate::request::Reading;
use crate::share::lease::ledger::Phase;
use crate::share::lease::wait::Waiting;

pub struct Caller {
    /// How it reads a container that no CDI spec has been applied to.
    pub(super) reading: Reading,
    /// The phase that its lease begins in. `None` if it is to take and change nothing.
    pub(super) phase: Option<Phase>,
    pub(super) waiting: Waiting,
}

impl Caller {
    /// A hook that does all of the work. The engine is waiting for it.
    pub fn hook(reading: Reading) -> Self {
        let waiting = Waiting { is_capped: true, ends_with_parent: true, tell: on_terminal };
        Self { reading, phase: Some(Phase::FIRST), waiting }
    }

    pub(super) fn shim(reading: Reading, action: Action, spec: &Path) -> Self {
        let waiting = Waiting {
            // Engines call `create`. Whoever calls `run` waits for as long as they like.
            is_capped: action != Action::Run,
            ends_with_parent: true,
            tell: on_stderr_if_terminal,
        };
        Self { reading, phase: Some(Phase::starting_from(spec)), waiting }
    }

    /// A command that a person runs on the host.
    pub fn command() -> Self {
        let waiting = Waiting { is_capped: false, ends_with_parent: false, tell: on_stderr };
        Self { waiting, ..Self::hook(Reading::Plain) }
    }

    /// A command that only finds out what would be granted.
    pub fn preview() -> Self {
        Self { phase: None, ..Self::hook(Reading::Plain) }
    }

    pub(super) fn is_preview(&self) -> bool {
        self.phase.is_none()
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
