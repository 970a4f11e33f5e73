//! `rungpuctl run`: a lease for a program on the host.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::gpu::with_prefix;
use crate::lease::{Life, Refusal};
use crate::linux::sys::signals::{self, Relay};
use crate::linux::{file, processes};
use crate::request::requirement::Requirement;
use crate::request::{
    COUNT, HOLD, Hold, LEASE, LeaseKey, MATCH, MEMORY, OWNER, Request, TIME, Token,
    VISIBLE_DEVICES, Wait, parse_count, parse_memory, parse_time,
};
use crate::start::{Caller, Requested};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Args {
    /// How many GPUs to hold, exclusively
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count, group = "what")]
    count: Option<usize>,
    /// Which GPUs to hold, or with --count or --memory to choose from, such as 0,1
    #[arg(long, value_name = "LIST", group = "what")]
    gpus: Option<String>,
    /// Book only this much of each GPU, such as 20GiB, and leave the rest to other shares
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, group = "what")]
    memory: Option<u64>,
    /// Which GPUs will do, such as 'memory>=40GiB,arch>=8.0'
    #[arg(long = "match", value_name = "CONDITION")]
    matching: Option<String>,
    /// How long to wait for them: 0, 90s, 10m or forever
    #[arg(long, value_name = "TIME")]
    wait: Option<Wait>,
    /// Have the job ended after this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    time: Option<Duration>,
    /// What `status` and `evict` call the job
    #[arg(long)]
    name: Option<String>,
    /// The exit status if the GPUs are not to be had
    #[arg(long, short = 'E', value_name = "N", default_value_t = 1)]
    conflict_exit_code: u8,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    /// The request as the variables that say the same.
    fn variables(&self) -> Vec<String> {
        let values = [
            (COUNT, self.count.map(|count| count.to_string())),
            (VISIBLE_DEVICES, self.gpus.clone()),
            (HOLD, self.memory.is_none().then(|| Hold::Exclusive.to_string())),
            (MEMORY, self.memory.map(|bytes| format!("{}MiB", bytes >> 20))),
            (MATCH, self.matching.clone()),
            (TIME, self.time.map(|time| time.as_secs().to_string())),
            (OWNER, std::env::var(OWNER).ok()),
        ];
        values.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?))).collect()
    }
}

pub fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    let (program, arguments) = args.command.split_first().context("no command was given")?;
    let matching =
        args.matching.as_ref().map(|text| Requirement::for_count("--match", text)).transpose()?;
    let (mut variables, secret) = (args.variables(), Some(Token(file::random()?)));
    let mut request =
        Request::for_command(&variables, if args.gpus.is_some() { "--gpus" } else { "--count" })?;
    ensure!(!request.devices.is_none(), "--gpus names no GPU");
    (request.claim.matching, request.claim.wait, request.secret) = (matching, args.wait, secret);
    let mut requested = Requested::of(request, config, Caller::command());
    let name = Path::new(program).file_name().unwrap_or(program).display();
    requested.container.name =
        args.name.clone().or(Some(format!("{name}[{}]", std::process::id())));
    let mut lease = match requested.resolve()?.assign(Life::ours()?) {
        Err(refusal) if refusal.is::<Refusal>() => {
            log::error!("{refusal}");
            return Ok(args.conflict_exit_code.into());
        }
        assignment => assignment?.lease.context("the lease could not be recorded")?,
    };
    variables.push(format!("{OWNER}={}", lease.owner().name));
    let key = LeaseKey { token: lease.token(), secret, request: variables };

    let visible = Vec::from_iter(lease.devices().iter().map(|uuid| with_prefix(uuid)));
    let mut command = Command::new(program);
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", visible.join(","));
    let relay = match Relay::spawn(command.env(LEASE, key.to_string())) {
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
    let family = processes::family([me], &all);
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
