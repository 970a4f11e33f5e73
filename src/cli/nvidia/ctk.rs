//! `nvidia-ctk`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use log::LevelFilter;

use super::{cdi_hook, ctk_config, ctk_runtime};
use crate::cli::ctl::{cdi, warm};
use crate::cli::print;
use crate::config::Loaded;
use crate::driver::module;
use crate::driver::nodes::{Need, Nodes};
use crate::oci;

/// NVIDIA's container toolkit command, as rungpu provides it.
#[derive(Parser)]
#[command(name = "nvidia-ctk", arg_required_else_help = true)]
struct Cli {
    #[arg(short, long)]
    debug: bool,
    #[arg(long)]
    quiet: bool,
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
    Cdi(Cdi),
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
enum Cdi {
    /// Write a spec. It is JSON, which is also YAML
    Generate {
        #[arg(long, value_name = "FILE", env = "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH")]
        output: Option<PathBuf>,
        #[arg(long, value_parser = ["yaml", "json"], default_value = "yaml")]
        format: String,
        #[arg(long, alias = "discovery-mode", value_parser = ["auto", "nvml", "wsl", "csv"])]
        mode: Option<String>,
        /// Both are always used
        #[arg(long, value_parser = ["index", "uuid"])]
        device_name_strategy: Vec<String>,
    },
    /// List NVIDIA's devices in the host's specs
    List,
}

#[derive(Subcommand)]
enum System {
    /// Link /dev/char to the driver's nodes
    CreateDevCharSymlinks {
        /// Missing nodes are always made
        #[arg(long)]
        create_all: bool,
    },
    /// Make the nodes that belong to no single GPU
    CreateDeviceNodes {
        #[arg(long, required = true)]
        control_devices: bool,
        #[arg(long)]
        load_kernel_modules: bool,
    },
}

pub fn run() -> Result<()> {
    let cli: Cli = super::parse()?;
    if cli.version {
        return print(&format!("NVIDIA Container Toolkit CLI version {}\n", super::version()));
    }
    if cli.debug || cli.quiet {
        log::set_max_level(if cli.debug { LevelFilter::Debug } else { LevelFilter::Error });
    }
    match cli.command.context("no command was given; see --help")? {
        Command::Runtime(command) => ctk_runtime::run(command),
        Command::Cdi(Cdi::Generate { output, format, .. }) => generate_spec(output, &format),
        Command::Cdi(Cdi::List) => list_devices(),
        Command::Config(args) => ctk_config::run(&args),
        Command::System(System::CreateDevCharSymlinks { .. }) => {
            warm::prepare_devices(Loaded::read().strict()?)
        }
        Command::System(System::CreateDeviceNodes { load_kernel_modules, .. }) => {
            create_control_nodes(load_kernel_modules)
        }
        Command::Hook { args } => cdi_hook::run(args),
    }
}

fn generate_spec(output: Option<PathBuf>, format: &str) -> Result<()> {
    let output = output.map(|path| match oci::cdi::is_spec_name(&path) {
        true => path,
        false => format!("{}.{format}", path.display()).into(),
    });
    cdi::run(&cdi::Args { output, self_contained: false }, &Loaded::read())
}

fn list_devices() -> Result<()> {
    let mut lines = BTreeSet::new();
    for spec in oci::cdi::installed().into_iter().filter_map(|(_, spec)| spec.ok()) {
        lines.extend(spec.devices.iter().map(|device| format!("{}={}\n", spec.kind, device.name)));
    }
    print(&String::from_iter(lines))
}

fn create_control_nodes(load_modules: bool) -> Result<()> {
    let mut config = Loaded::read().strict()?.clone();
    config.load_modules = load_modules;
    // This loads the module.
    module::version(&config)?;
    Nodes::find(&[Need::Control, Need::Uvm { required: true }, Need::Modeset], &config).map(drop)
}
