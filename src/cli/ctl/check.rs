//! `rungpuctl doctor`, `selftest` and `report`.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::text::OneLine;
use serde_json::json;

use super::list;
use crate::check::selftest::{self, Step, Verdict, probe};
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
    // A step can take a minute, so a person sees each as soon as it is done.
    let show = |Step { name, state, message }: &Step| {
        if !args.json {
            let _ = print(&format!("{:9}{name:18}{}\n", state.name(), OneLine(message)));
        }
    };
    let steps = selftest::run(loaded, &show);
    let count = |verdict| steps.iter().filter(|step| step.state == verdict).count();
    let [ok, failed, skipped] = [Verdict::Ok, Verdict::Failed, Verdict::Skipped].map(count);
    if args.json {
        print_json(&json!({"ok": failed == 0, "steps": steps}))?;
    } else {
        print(&format!("\n{ok} ok, {failed} failed, {skipped} skipped\n"))?;
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
