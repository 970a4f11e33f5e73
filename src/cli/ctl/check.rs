//! `rungpuctl doctor`, `selftest` and `report`.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::text::OneLine;
use serde_json::json;

use super::list;
use crate::check::selftest::{self, Outcome, Step, Verdict, probe};
use crate::check::{doctor, report};
use crate::cli::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    output: Args,
    /// Look only for values in the config that are ambiguous, as the packages do after an upgrade
    #[arg(long)]
    spelling: bool,
}

pub fn doctor(args: &Doctor, loaded: &Loaded) -> Result<ExitCode> {
    let findings =
        if args.spelling { doctor::examine_spelling(loaded) } else { doctor::examine(loaded).0 };
    if args.output.json {
        print_json(&json!({"findings": findings}))?;
    } else {
        print(&findings.to_string())?;
    }
    Ok(if findings.has_error() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

pub fn selftest(args: &Args, loaded: &Loaded) -> Result<ExitCode> {
    let is_success = if args.json {
        let outcome = selftest::run(loaded, &|_| {});
        let Outcome { steps, unproved } = &outcome;
        print_json(&json!({"ok": outcome.is_success(), "steps": steps, "unproved": unproved}))?;
        outcome.is_success()
    } else {
        show_selftest(loaded)?
    };
    Ok(if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Says whether it has succeeded.
pub fn show_selftest(loaded: &Loaded) -> Result<bool> {
    // A step can take a minute, so a person sees each as soon as it is done.
    let show = |Step { name, state, message }: &Step| {
        let _ = print(&format!("{:9}{name:18}{}\n", state.name(), OneLine(message)));
    };
    let outcome = selftest::run(loaded, &show);
    let [ok, failed, skipped] =
        [Verdict::Ok, Verdict::Failed, Verdict::Skipped].map(|verdict| outcome.count(verdict));
    print(&format!("\n{ok} ok, {failed} failed, {skipped} skipped\n"))?;
    if let Some(reason) = outcome.unproved.as_ref().filter(|_| failed == 0) {
        let reason = OneLine(reason);
        print(&format!("Nothing was proved about containers, since none got a GPU: {reason}\n"))?;
    }
    Ok(outcome.is_success())
}

/// Prints one line of JSON, and then lives until its stdin is closed. So the container keeps its
/// lease while the self-test looks at it.
pub fn selftest_probe(args: &probe::Args) -> Result<()> {
    print(&(serde_json::to_string(&probe::run(args))? + "\n"))?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

pub fn report(loaded: &Loaded) -> Result<()> {
    print(&report::compose(loaded, |host| list::render(host, true))?)
}
