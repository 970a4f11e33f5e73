//! Starting without Rust's `main`.
//!
//! That parses `/proc/self/maps` to set up a message for a stack overflow, which is a fifth of
//! what the shim would add to each call of the runtime. The rest of what it does is done here.

use nix::sys::signal::{self, SigHandler, Signal};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, fcntl_getfd};
use rustix::stdio::{stderr, stdin, stdout};

pub fn init() {
    // Otherwise the next file that we open would take its place, and get our messages.
    for stream in [stdin(), stdout(), stderr()] {
        if fcntl_getfd(stream) == Err(Errno::BADF) {
            let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty());
            std::mem::forget(null.unwrap_or_else(|_| std::process::abort()));
        }
    }
    // SAFETY: ignoring a signal runs no code of ours. `Command` restores it for what it runs.
    let _ = unsafe { signal::signal(Signal::SIGPIPE, SigHandler::SigIgn) };
}
