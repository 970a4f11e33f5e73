//! Getting our notices to a container's user where our own stderr does not reach them: an engine
//! shows neither a hook's, nor the runtime's if the container has a terminal.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use rungpu_linux::sys::child;
use rungpu_linux::{processes, stderr};

use crate::logging;
use crate::request::Container;

/// The runtime gives the container its terminal only after its hooks have run.
const TERMINAL_PATIENCE: Duration = Duration::from_secs(10);

/// The lines that the shim leaves to its hook.
pub fn for_hook(container: &Container) -> Vec<String> {
    if container.has_terminal { unseen() } else { Vec::new() }
}

/// Writes the shim's lines and our own to the stderr of the container, whose first process is `pid`.
pub fn pass_on(mut lines: Vec<String>, container: &Container, pid: u32) {
    lines.extend(unseen());
    let text = lines.concat();
    if text.is_empty() {
        return;
    }
    let Some(process) = processes::stat(pid).map(|stat| (pid, stat.starttime)) else { return };
    let told = if container.has_terminal {
        child::detach(|| write_to_terminal(process, &text))
    } else {
        stderr::write(process, &text)
    };
    if let Err(error) = told {
        log::debug!("cannot write to the container's stderr: {error:#}");
    }
}

fn unseen() -> Vec<String> {
    if io::stderr().is_terminal() { Vec::new() } else { logging::lines_for_user() }
}

fn write_to_terminal(process: (u32, u64), text: &str) {
    let began = Instant::now();
    while processes::lives(process) && began.elapsed() < TERMINAL_PATIENCE {
        if stderr::is_terminal(process) {
            let _ = stderr::write(process, text);
            return;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
