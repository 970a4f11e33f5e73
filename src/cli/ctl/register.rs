//! `rungpuctl register` and `unregister`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_runtime::config::Config;
use rungpu_runtime::makes;
use serde_json::json;

use crate::cli::output::{print, print_json};
use crate::engine::register::{self, Options, Target};
use crate::engine::saved::Change;
use crate::engine::{Edited, Engine};

#[derive(clap::Args)]
pub struct Args {
    pub engine: Engine,
    /// The engine's config file, if it is not in the usual place
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Show the change as a diff, and make none
    #[arg(long)]
    pub dry_run: bool,
    /// The runtime's name in the engine
    #[arg(long, default_value = "rungpu")]
    pub name: String,
    /// Print the outcome as JSON, in which `changed` says whether any file changed
    #[arg(long)]
    pub json: bool,
}

impl Args {
    fn target(&self) -> Target<'_> {
        Target {
            engine: self.engine,
            config: self.config.as_deref(),
            name: &self.name,
            is_dry_run: self.dry_run,
        }
    }
}

/// `program` is the name under which the engine is to call the shim.
pub fn register(args: &Args, program: &str, as_default: bool, config: &Config) -> Result<()> {
    register_with(args, program, &Options { as_default, ..Options::default() }, config)
}

pub fn register_with(args: &Args, program: &str, options: &Options, config: &Config) -> Result<()> {
    let (edited, link) = register::register(&args.target(), program, options, config)?;
    let outcome = format!("The runtime {} is registered in {}.", args.name, edited.file.display());
    let trial = args.engine.trial_command(&args.name, makes::first(config).names().trial);
    report(args, &edited, link.as_deref(), outcome, Some(trial))
}

pub fn unregister(args: &Args) -> Result<()> {
    let edited = register::unregister(&args.target())?;
    let state = if edited.is_handed_back { "no longer calls rungpu" } else { "is not registered" };
    let outcome = format!("The runtime {} {state} in {}.", args.name, edited.file.display());
    report(args, &edited, None, outcome, None)
}

fn report(
    args: &Args,
    edited: &Edited,
    link: Option<&Path>,
    outcome: String,
    trial: Option<String>,
) -> Result<()> {
    let files = Vec::from_iter(edited.changes.iter().map(Change::path).chain(link));
    let diff = String::from_iter(edited.changes.iter().map(Change::diff));
    let reload = args.engine.reload_command(edited);
    if args.json {
        return print_json(&json!({
            "engine": args.engine.name(),
            "runtime": args.name,
            "config": edited.file.to_string_lossy(),
            "changed": !files.is_empty(),
            "dry_run": args.dry_run,
            "files": Vec::from_iter(files.iter().map(|path| path.to_string_lossy())),
            "diff": diff,
            "notes": ([&edited.undone[..], &edited.notes].concat()),
            "reload": reload,
        }));
    }
    if args.dry_run {
        return print(&diff);
    }
    let mut lines = edited.undone.clone();
    match files.is_empty() {
        true => lines.push(format!("{outcome} Nothing was changed.")),
        false => lines.push(outcome),
    }
    let others = edited.changes.iter().map(Change::path).filter(|path| *path != edited.file);
    let others = others.filter(|_| trial.is_some());
    lines.extend(others.map(|path| format!("{} was changed too.", path.display())));
    lines.extend(edited.notes.iter().cloned());
    let verb = if reload.is_some() { "Then try" } else { "Try" };
    lines.extend(reload.map(|command| format!("Have the engine read it:\n    {command}")));
    lines.extend(trial.map(|command| format!("{verb} it:\n    {command}")));
    print(&(lines.join("\n") + "\n"))
}
