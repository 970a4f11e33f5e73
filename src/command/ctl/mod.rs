//! `rungpuctl`: the command for people.

mod list;
mod table;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::config::Loaded;
use crate::logging;

/// Shows the NVIDIA GPUs and the driver that rungpu gives to containers.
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
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::init(logging::Options::default(), false);
    let config = Loaded::read();
    super::finish(config.strict().and_then(|config| match cli.command {
        Command::List(args) => list::run(&args, config),
    }))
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
