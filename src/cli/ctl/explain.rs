//! `rungpuctl explain`.

use std::path::PathBuf;

use anyhow::Result;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::makes;
use serde_json::json;

use crate::check::explain::explain;
use crate::cli::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The bundle's directory. Without it, the image is taken to be an empty one
    #[arg(required_unless_present = "env")]
    bundle: Option<PathBuf>,
    /// A variable of the container, beside those in the bundle
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    match explain(args.bundle.as_deref(), &args.env, loaded)? {
        Some(report) if args.json => print_json(&json!(report)),
        Some(report) => print(&report.to_string()),
        None if args.json => print_json(&json!({"requested": false})),
        None => {
            let variable = makes::first(loaded.lenient()).names().variable;
            print(&format!(
                "It asks for no GPU, and gets nothing: set {variable} or RUNGPU_COUNT.\n"
            ))
        }
    }
}
