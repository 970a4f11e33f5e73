//! `rungpuctl`: the command for people.

mod list;
mod run;
mod status;
mod table;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::config::Loaded;
use crate::logging;

/// Shows and shares out the NVIDIA GPUs that rungpu gives to containers.
#[derive(Parser)]
#[command(name = "rungpuctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the GPUs and the driver, asking the driver afresh
    List(list::Args),
    /// Show who holds each GPU, and who is waiting
    Status(status::Args),
    /// Hold GPUs while a command runs on the host
    ///
    /// The command gets their UUIDs in CUDA_VISIBLE_DEVICES. A container that it starts gets the
    /// same GPUs if it is passed RUNGPU_LEASE.
    Run(run::Args),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::init(logging::Options::default(), false);
    let config = Loaded::read();
    let done = config.strict().and_then(|config| match cli.command {
        Command::List(args) => list::run(&args, config).map(|()| ExitCode::SUCCESS),
        Command::Status(args) => status::run(&args, config).map(|()| ExitCode::SUCCESS),
        Command::Run(args) => run::run(&args, config),
    });
    done.unwrap_or_else(|error| super::finish(Err(error)))
}

/// A reader such as `head` may stop early, which is no error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn print_json(value: &serde_json::Value) -> Result<()> {
    print(&format!("{value:#}\n"))
}
