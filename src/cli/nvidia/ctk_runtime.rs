//! `nvidia-ctk runtime`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::cli::ctl::register;
use crate::config::Loaded;
use crate::engine::Engine;

#[derive(Subcommand)]
pub enum Command {
    /// Add the runtime to an engine's config
    Configure(Configure),
}

#[derive(clap::Args)]
pub struct Configure {
    #[arg(long, default_value = "docker")]
    runtime: Engine,
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long = "nvidia-runtime-name", default_value = "nvidia")]
    name: String,
    #[arg(long, alias = "nvidia-set-as-default")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    set_as_default: Option<bool>,
    #[arg(long)]
    dry_run: bool,
}

pub fn run(Command::Configure(args): Command) -> Result<()> {
    let Configure { runtime: engine, config, name, set_as_default, dry_run } = args;
    let args = register::Args { engine, config, dry_run, name };
    let as_default = set_as_default == Some(true);
    register::register(&args, super::RUNTIME, as_default, Loaded::read().strict()?)
}
