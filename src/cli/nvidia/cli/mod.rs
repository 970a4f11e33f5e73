//! `nvidia-container-cli`.

mod configure;
mod devices;
mod info;
mod list;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use rungpu_runtime::config::Loaded;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::programs::nvidia::{INTERFACE, MPS_VARIABLE, warn_of_variables};
use rungpu_runtime::{logging, makes};

use crate::cli::output::print;

/// NVIDIA's low-level container command, as rungpu provides it.
#[derive(Parser)]
#[command(name = "nvidia-container-cli", infer_long_args = true, arg_required_else_help = true)]
struct Cli {
    #[arg(short = 'k', long)]
    load_kmods: bool,
    #[arg(short, long, value_name = "PATH")]
    root: Option<PathBuf>,
    #[arg(short, long, value_name = "FILE", env = "NVC_DEBUG_FILE")]
    debug: Option<PathBuf>,
    /// The loader's cache in the driver root, if it is not /etc/ld.so.cache
    #[arg(short, long, value_name = "FILE")]
    ldcache: Option<PathBuf>,
    /// Has no effect: ldconfig is never run
    #[arg(short, long)]
    no_pivot: bool,
    /// Has no effect: NVML is asked in a child process of the caller's user
    #[arg(short, long, value_name = "UID[:GID]", num_args = 0..=1, require_equals = true)]
    user: Option<Option<String>>,
    /// Has no effect: a channel that is asked for is made if it is missing
    #[arg(long)]
    no_create_imex_channels: bool,
    #[arg(short = 'V', long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Give a created container its GPUs
    Configure(configure::Args),
    /// Describe the driver and the GPUs
    Info {
        #[arg(long)]
        csv: bool,
    },
    /// List the driver's device nodes and files
    List(list::Args),
}

pub fn run() -> Result<()> {
    let cli: Cli = super::parse()?;
    if cli.version {
        let theirs = format!("cli-version: {INTERFACE}\nlib-version: {INTERFACE}");
        return print(&format!("{theirs}\nbuild revision: rungpu {}\n", env!("CARGO_PKG_VERSION")));
    }
    let mut config = Loaded::read().with_driver_root(cli.root.as_deref()).strict()?.clone();
    config.load_modules &= cli.load_kmods;
    if let Some(cache) = cli.ldcache {
        config.search.ld_cache = std::path::absolute(cache)?;
    }
    if let Some(Some(user)) = &cli.user {
        log::warn!("--user={user} is not honoured: the driver is asked as the caller's user");
    }
    if cli.no_create_imex_channels {
        log::warn!(
            "--no-create-imex-channels is not honoured: a channel that is asked for is made"
        );
    }
    warn_of_variables(&[MPS_VARIABLE]);

    logging::add_debug_log(cli.debug.as_deref());
    let host = || makes::discover(Vendor::Nvidia, &config, Refresh::Always);
    match cli.command.context("no command was given; see --help")? {
        Command::Info { csv } => print(&info::render(&host()?, csv)),
        Command::List(args) => print(&list::render(&args, &host()?, &config)?),
        Command::Configure(args) => configure::run(&args, config),
    }
}
