//! `nvidia-ctk runtime`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Subcommand, ValueEnum};
use rungpu_linux::file::STANDARD_PATH;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::installation::sibling;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::programs::nvidia::RUNTIME;
use serde_json::json;

use crate::cli::ctl::register;
use crate::cli::output::save_or_print;
use crate::engine::Engine;
use crate::engine::register::Options;

const HOOK: &str = "nvidia-container-runtime-hook";

#[derive(Subcommand)]
pub enum Command {
    /// Add the runtime to an engine's config
    Configure(Configure),
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Configure {
    /// The engine
    #[arg(long, default_value = "docker")]
    runtime: Engine,
    /// The engine's config file, if it is not in the usual place
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// Put the runtime into this file, and have containerd or CRI-O read it
    #[arg(long, value_name = "FILE")]
    drop_in_config: Option<String>,
    /// The runtime's name in the engine
    #[arg(long = "nvidia-runtime-name", default_value = "nvidia")]
    name: String,
    /// The program that the engine is to call
    #[arg(long, visible_alias = "nvidia-runtime-path", value_name = "PROGRAM")]
    runtime_path: Option<String>,
    /// Also make it the engine's default
    #[arg(long, visible_alias = "nvidia-set-as-default", value_parser = go_bool)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    set_as_default: Option<bool>,
    /// Also turn on the engine's own support for CDI
    #[arg(long = "cdi.enabled", visible_aliases = ["cdi.enable", "enable-cdi"])]
    #[arg(value_parser = go_bool)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_cdi: Option<bool>,
    /// Where to read the default runtime's settings, which the new runtime gets too
    #[arg(long, default_value = "file")]
    config_source: Source,
    /// The engine's program, for --config-source=command
    #[arg(long, value_name = "PROGRAM")]
    executable_path: Option<String>,
    /// What to write
    #[arg(long, default_value = "config-file")]
    config_mode: Mode,
    /// The file that --config-mode=oci-hook writes, instead of standard output
    #[arg(long, value_name = "FILE")]
    oci_hook_path: Option<PathBuf>,
    /// The program that the file of --config-mode=oci-hook names
    #[arg(long, value_name = "PROGRAM")]
    nvidia_runtime_hook_path: Option<PathBuf>,
    /// Show the change, and make none
    #[arg(long, value_parser = go_bool)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    dry_run: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Source {
    /// The config file and those that go with it
    File,
    /// `containerd config dump` or `crio status config`
    Command,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// A runtime in the engine's config
    #[value(alias = "config")]
    ConfigFile,
    /// A file for the hooks.d of Podman and CRI-O
    #[value(alias = "hook")]
    OciHook,
}

/// A flag's value as Go reads it.
pub fn go_bool(text: &str) -> Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => bail!("it must be `true` or `false`"),
    }
}

pub fn run(Command::Configure(args): Command) -> Result<()> {
    args.ensure_each_flag_applies()?;
    match args.config_mode {
        Mode::ConfigFile => configure_engine(&args),
        Mode::OciHook => write_hook_file(&args),
    }
}

impl Configure {
    fn ensure_each_flag_applies(&self) -> Result<()> {
        let for_config = self.config_mode == Mode::ConfigFile;
        let for_cri = for_config && matches!(self.runtime, Engine::Containerd | Engine::Crio);
        let by_command = self.config_source == Source::Command;
        let (config, cri) = ("--config-mode=config-file", "the config of containerd or crio");
        let hook = "--config-mode=oci-hook";
        for (flag, is_given, applies, purpose) in [
            ("--config", given(&self.config).is_some(), for_config, config),
            ("--runtime-path", given(&self.runtime_path).is_some(), for_config, config),
            ("--set-as-default", self.set_as_default == Some(true), for_config, config),
            ("--cdi.enabled", self.enable_cdi == Some(true), for_config, config),
            ("--drop-in-config", given(&self.drop_in_config).is_some(), for_cri, cri),
            ("--config-source=command", by_command, for_cri, cri),
            (
                "--executable-path",
                given(&self.executable_path).is_some(),
                by_command,
                "--config-source=command",
            ),
            ("--oci-hook-path", self.oci_hook_path.is_some(), !for_config, hook),
            (
                "--nvidia-runtime-hook-path",
                self.nvidia_runtime_hook_path.is_some(),
                !for_config,
                hook,
            ),
        ] {
            ensure!(!is_given || applies, "{flag} is only for {purpose}");
        }
        Ok(())
    }
}

/// Scripts pass an empty value to mean none.
fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

fn configure_engine(args: &Configure) -> Result<()> {
    let drop_in = given(&args.drop_in_config).map(PathBuf::from);
    ensure!(
        drop_in.as_deref().is_none_or(Path::is_absolute),
        "--drop-in-config must be an absolute path"
    );
    // This is the default of NVIDIA's tool, which leaves the choice to us.
    let runtime_path = given(&args.runtime_path).filter(|path| *path != RUNTIME);
    if let Some(path) = runtime_path {
        ensure!(
            args.runtime == Engine::Docker || path.starts_with('/'),
            "--runtime-path must be an absolute path for {}",
            args.runtime.name()
        );
        if runtime::find(&[path]).is_err() {
            log::warn!("--runtime-path names {path}, which is not installed");
        }
    }
    let config = given(&args.config).map(PathBuf::from);
    let ask_engine = || args.runtime.live_config(given(&args.executable_path), config.as_deref());
    let options = Options {
        as_default: args.set_as_default == Some(true),
        enable_cdi: args.enable_cdi == Some(true),
        drop_in,
        live: (args.config_source == Source::Command).then(ask_engine).transpose()?,
        runtime_path: runtime_path.map(str::to_owned),
    };
    let common = register::Args {
        engine: args.runtime,
        config,
        dry_run: args.dry_run == Some(true),
        name: args.name.clone(),
        json: false,
    };
    register::register_with(&common, RUNTIME, &options, Loaded::read().strict()?)
}

fn write_hook_file(args: &Configure) -> Result<()> {
    let program = args.nvidia_runtime_hook_path.clone().map_or_else(|| sibling(HOOK), Ok)?;
    ensure!(program.is_absolute(), "--nvidia-runtime-hook-path must be an absolute path");
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let definition = json!({
        "version": "1.0.0",
        "hook": {
            "path": program.to_string_lossy(),
            "args": [name, "prestart"],
            "env": [format!("PATH={STANDARD_PATH}")],
        },
        "when": {"always": true},
        "stages": ["prestart"],
    });
    let output = args.oci_hook_path.as_deref().filter(|_| args.dry_run != Some(true));
    save_or_print(output, &format!("{definition:#}\n"))
}
