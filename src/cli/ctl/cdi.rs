//! `rungpuctl cdi`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use rungpu_runtime::cdi::Spec;
use rungpu_runtime::config::Config;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes;

use crate::cli::output::save_or_print;
use crate::specs::{self, Shape};

#[derive(clap::Args)]
pub struct Args {
    /// Write it to this file, such as /etc/cdi/rungpu.json, instead of printing it
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// List the driver's files, for an engine that runs no hooks. Such a spec takes no leases
    /// by itself, and must be written again whenever the driver changes
    #[arg(long = "static")]
    self_contained: bool,
    /// Whose GPUs it is for, on a host that serves several makes: nvidia or amd
    #[arg(long, value_name = "NAME", value_parser = Vendor::from_str)]
    vendor: Option<Vendor>,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let vendor = args.vendor.unwrap_or_else(|| makes::first(config));
    makes::ensure_served(vendor, config)?;
    let shape = Shape { is_self_contained: args.self_contained, ..Shape::usual(vendor) };
    write(&specs::generate(config, &shape)?, args.output.as_deref(), config)
}

pub fn write(spec: &Spec, output: Option<&Path>, config: &Config) -> Result<()> {
    if let Some(path) = output {
        specs::ensure_no_clash(spec, path, &config.policy.cdi_spec_dirs)?;
    }
    save_or_print(output, &spec.to_text()?)
}
