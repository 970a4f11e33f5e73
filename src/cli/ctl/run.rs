//! `rungpuctl run`: a lease for a program on the host.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::config::Config;
use crate::lease::Life;
use crate::linux::processes;
use crate::linux::sys::signals::{self, Relay};
use crate::request::requirement::Requirement;
use crate::request::{Claim, LEASE, Request, Wait, parse_count};
use crate::start::{Caller, Requested};

#[derive(clap::Args)]
pub struct Args {
    /// How many GPUs to hold, exclusively
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: usize,
    /// Which GPUs will do, such as 'memory>=40GiB,arch>=8.0'
    #[arg(long = "match", value_name = "CONDITION")]
    matching: Option<String>,
    /// How long to wait for them: 0, 90s, 10m or forever
    #[arg(long, value_name = "TIME")]
    wait: Option<Wait>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    let (program, arguments) = args.command.split_first().context("no command was given")?;
    let matching = args.matching.as_ref().map(|text| Requirement::for_count("--match", text));
    let claim = Claim {
        count: Some(args.count),
        wait: args.wait,
        matching: matching.transpose()?,
        ..Claim::default()
    };
    let mut requested = Requested::of(Request::for_command(claim)?, config, Caller::command());
    let name = Path::new(program).file_name().unwrap_or(program).display();
    requested.container.name = Some(format!("{name}[{}]", std::process::id()));
    let assignment = requested.resolve()?.assign(Life::ours()?)?;
    let mut lease = assignment.lease.context("the lease could not be recorded")?;

    let mut command = Command::new(program);
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", lease.devices().join(","));
    let relay = match Relay::spawn(command.env(LEASE, lease.token().to_string())) {
        Ok(relay) => relay,
        Err(error) => {
            log::error!("cannot run {}: {error}", program.display());
            // As a shell would.
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    // SIGKILL for us does not reach the command, which then keeps the GPUs by itself.
    let passed =
        Life::new(&[relay.pid, std::process::id()], None).and_then(|life| lease.pass_to(life));
    warn_of(passed);
    let status = relay.wait().context("cannot wait for the command")?;
    match Life::new(&left_behind(), None) {
        Ok(life) => warn_of(lease.pass_to(life)),
        Err(_) => lease.release(),
    }
    Ok(signals::end_like(status))
}

fn warn_of(passed: Result<()>) {
    if let Err(error) = passed {
        log::warn!(
            "the GPUs will be free when rungpuctl ends, even if the command's processes go on: \
             {error:#}"
        );
    }
}

/// The command's processes that outlive it. A daemon that it happened to start, such as
/// Podman's, has a session of its own, and counts only if it has a GPU open.
fn left_behind() -> Vec<u32> {
    let (me, all) = (std::process::id(), Vec::from_iter(processes::all()));
    let session = all.iter().find(|(pid, _)| *pid == me).map(|(_, stat)| stat.session);
    let mut family = vec![me];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        family.extend(
            all.iter().filter(|(_, stat)| stat.ppid.unsigned_abs() == parent).map(|(pid, _)| pid),
        );
        next += 1;
    }
    let ours = all
        .iter()
        .filter(|(pid, stat)| *pid != me && family.contains(pid) && !processes::is_dead(stat));
    ours.filter(|(pid, stat)| {
        Some(stat.session) == session || !processes::open_gpus(*pid).is_empty()
    })
    .map(|(pid, _)| *pid)
    .take(1024)
    .collect()
}
