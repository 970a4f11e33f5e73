//! `nvidia-ctk`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::FalseyValueParser;
use clap::{Parser, Subcommand};
use log::LevelFilter;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes::nvidia::module;
use rungpu_runtime::makes::nvidia::nodes::{self, Need};
use rungpu_runtime::programs::nvidia::version;

use super::{cdi_hook, ctk_cdi, ctk_config, ctk_runtime};
use crate::admin::warm;
use crate::cli::output::print;

/// NVIDIA's container toolkit command, as rungpu provides it.
#[derive(Parser)]
#[command(name = "nvidia-ctk", arg_required_else_help = true)]
struct Cli {
    #[arg(short, long, env = "NVIDIA_CTK_DEBUG", value_parser = FalseyValueParser::new())]
    debug: bool,
    #[arg(long, env = "NVIDIA_CTK_QUIET", value_parser = FalseyValueParser::new())]
    quiet: bool,
    /// NVIDIA's config file, if it is not in the usual place
    #[arg(long, value_name = "FILE", env = "NVIDIA_CTK_CONFIG")]
    config: Option<PathBuf>,
    #[arg(short, long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Set up an engine
    #[command(subcommand)]
    Runtime(ctk_runtime::Command),
    /// Write and list CDI specs
    #[command(subcommand)]
    Cdi(ctk_cdi::Command),
    /// Show or change NVIDIA's config.toml
    Config(ctk_config::Args),
    /// Make device nodes and their links
    #[command(subcommand)]
    System(System),
    /// Run a hook that a CDI spec names
    Hook {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
}

#[derive(Subcommand)]
enum System {
    /// Link /dev/char to the driver's nodes
    CreateDevCharSymlinks {
        /// Missing nodes are always made
        #[arg(long, overrides_with = "create_all", alias = "create-device-nodes")]
        create_all: bool,
        #[arg(long, value_parser = ["/dev/char"], env = "DEV_CHAR_PATH")]
        dev_char_path: Option<String>,
        #[command(flatten)]
        common: SystemFlags,
    },
    /// Make the nodes that belong to no single GPU
    CreateDeviceNodes {
        #[arg(long, required = true)]
        control_devices: bool,
        #[command(flatten)]
        common: SystemFlags,
    },
}

#[derive(clap::Args)]
struct SystemFlags {
    #[arg(long, env = "LOAD_KERNEL_MODULES", value_parser = FalseyValueParser::new())]
    load_kernel_modules: bool,
    #[arg(long, alias = "root", value_name = "DIR", env = "NVIDIA_DRIVER_ROOT")]
    driver_root: Option<PathBuf>,
    /// Must be / or the driver root, between which rungpu chooses by itself
    #[arg(long, value_name = "DIR")]
    dev_root: Option<PathBuf>,
    /// List the nodes that are missing, and make nothing
    #[arg(long, env = "DRY_RUN", value_parser = FalseyValueParser::new())]
    dry_run: bool,
}

pub fn run() -> Result<()> {
    let cli: Cli = super::parse()?;
    if cli.version {
        return print(&format!("NVIDIA Container Toolkit CLI version {}\n", version()));
    }
    if cli.debug || cli.quiet {
        log::set_max_level(if cli.debug { LevelFilter::Debug } else { LevelFilter::Error });
    }
    match cli.command.context("no command was given; see --help")? {
        Command::Runtime(command) => ctk_runtime::run(command),
        Command::Cdi(command) => ctk_cdi::run(command, &Loaded::read_with(cli.config)),
        Command::Config(args) => ctk_config::run(&args),
        Command::System(command) => system(command, Loaded::read_with(cli.config)),
        Command::Hook { args } => cdi_hook::run(args),
    }
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn system(command: System, loaded: Loaded) -> Result<()> {
    let (System::CreateDevCharSymlinks { common, .. } | System::CreateDeviceNodes { common, .. }) =
        &command;
    let mut driver_root = common.driver_root.clone().or_else(|| path_in("DRIVER_ROOT"));
    let mut dev_root = common.dev_root.clone();
    if matches!(command, System::CreateDeviceNodes { .. }) {
        driver_root = driver_root.or_else(|| path_in("ROOT"));
        dev_root = dev_root.or_else(|| path_in("NVIDIA_DEV_ROOT")).or_else(|| path_in("DEV_ROOT"));
    }
    let mut config = loaded.with_driver_root(driver_root.as_deref()).strict()?.clone();
    let is_known = |dev: &PathBuf| dev == Path::new("/") || *dev == config.driver_root;
    ensure!(dev_root.as_ref().is_none_or(is_known), "--dev-root must be / or the driver root");
    let control = [Need::Control, Need::Uvm { required: true }, Need::Modeset];
    if common.dry_run {
        let missing = nodes::preview(&control, &config)?.missing;
        return print(&String::from_iter(
            missing.iter().map(|path| format!("{path} would be made\n")),
        ));
    }
    if matches!(command, System::CreateDevCharSymlinks { .. }) {
        config.load_modules |= common.load_kernel_modules;
        return warm::prepare_devices(Vendor::Nvidia, &config);
    }
    config.load_modules = common.load_kernel_modules;
    // This loads the module.
    module::version(&config)?;
    nodes::find(&control, &config).map(drop)
}
