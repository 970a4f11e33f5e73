//! The command lines of `rungpuctl`, and what they print. The work is done elsewhere.

mod ctl;
mod nvidia;
mod output;

use std::process::ExitCode;

use anyhow::Result;
use rungpu_runtime::logging;
use rungpu_runtime::programs::{called_as, report};

/// Through a link with one of NVIDIA's names, it speaks that command line.
pub fn main() -> ExitCode {
    logging::init(logging::Options::default(), false);
    let succeed = |result: Result<()>| result.map(|()| ExitCode::SUCCESS);
    let result = match called_as().as_str() {
        "nvidia-container-cli" => succeed(nvidia::cli::run()),
        "nvidia-ctk" => succeed(nvidia::ctk::run()),
        "nvidia-cdi-hook" => succeed(nvidia::cdi_hook::run(std::env::args_os().skip(1).collect())),
        _ => ctl::main(),
    };
    result.unwrap_or_else(|error| report(&error).into())
}
