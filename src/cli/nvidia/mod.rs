//! NVIDIA's command lines, translated into ours. Each name is a link to one of our programs.

pub mod cdi_hook;
pub mod cli;
pub mod ctk;
mod ctk_cdi;
mod ctk_config;
mod ctk_runtime;
mod places;

use std::env;

use anyhow::Result;
use rungpu_runtime::programs::called_as;

/// A flag that we lack is refused by name, in one line.
fn parse<T: clap::Parser>() -> Result<T> {
    parse_from(env::args_os())
}

fn parse_from<T: clap::Parser>(args: impl Iterator<Item = std::ffi::OsString>) -> Result<T> {
    T::try_parse_from(args).map_err(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        let text = error.to_string();
        let first = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        let first = first.split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow::anyhow!(
            "{first}; this {} is rungpu's, and --help shows what it supports",
            called_as()
        )
    })
}
