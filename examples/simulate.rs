//! Runs a command, or a shell, as root on a simulated host with rungpu installed:
//!
//!     cargo build && cargo run --example simulate -- [COMMAND...]

#[path = "../tests/sim/mod.rs"]
mod sim;

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    // As on many real hosts, the GPUs' indexes are not their device minors.
    sim::Host::with_minors(&[2, 3, 0, 1]).main(|_| {
        let mut args = std::env::args_os().skip(1);
        let program = args.next().unwrap_or_else(|| "sh".into());
        Command::new(program).args(args).status().is_ok_and(|status| status.success())
    })
}
