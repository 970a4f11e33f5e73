//! `rungpuctl status`.

mod job;
mod json;
pub mod own;
mod prometheus;
mod text;

use anyhow::Result;
use rungpu_runtime::config::Loaded;

use crate::admin::status::{Facts, Reader};
use crate::cli::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Show only what this job was given, by its name, its id or the start of its container's id
    #[arg(conflicts_with = "prometheus")]
    container: Option<String>,
    /// Show only your own jobs and your quota
    #[arg(long, conflicts_with_all = ["container", "prometheus"])]
    me: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print metrics in Prometheus's text format, for node_exporter's textfile collector
    #[arg(long)]
    prometheus: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    let reader = if args.prometheus { Reader::Collector } else { Reader::Person };
    let facts = Facts::gather(loaded, reader)?;
    let status = facts.status();
    if let Some(name) = &args.container {
        job::show(&status, name, args.json)
    } else if args.me && args.json {
        print_json(&own::as_json(&status, &own::caller()))
    } else if args.me {
        print(&own::render(&status, &own::caller()))
    } else if args.json {
        print_json(&json::render(&status))
    } else if args.prometheus {
        print(&prometheus::render(&status))
    } else {
        print(&text::render(&status))
    }
}
