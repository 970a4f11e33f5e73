//! `rungpuctl run`: a lease for a program on the host.

use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rungpu_linux::clock::unix_time;
use rungpu_linux::sys::signals;
use rungpu_runtime::config::Config;
use rungpu_runtime::request::requirement::Requirement;
use rungpu_runtime::request::{
    COUNT, Environment, Hold, LEASE, MATCH, MEMORY, Selection, TIME, WAIT, Wait, declared_owner,
    parse_count, parse_share,
};
use rungpu_runtime::share::lease::ledger::Lease;
use rungpu_runtime::share::lease::wait::Refusal;
use rungpu_runtime::text::{self, Span};
use rungpu_runtime::typed::{Size, span};

use super::moment;
use crate::ways::run;

#[derive(clap::Args)]
pub struct Args {
    /// How many GPUs to hold, exclusively
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<usize>,
    /// Which GPUs to hold, or with --count or --memory to choose from, such as 0,1 or 0-3 or
    /// device=2
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,
    /// Book only this much of each GPU, such as 20GiB, and leave the rest to other shares
    #[arg(long, value_name = "SIZE", value_parser = parse_share)]
    memory: Option<Size>,
    /// Which GPUs will do, such as 'memory>=40GiB,arch>=8.0'
    #[arg(long = "match", value_name = "CONDITION")]
    matching: Option<String>,
    /// How long to wait for them: 0, 90s, 10m or forever
    #[arg(long, value_name = "TIME")]
    wait: Option<Wait>,
    /// Have the job ended after this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = span::limit)]
    time: Option<Duration>,
    /// What `status` and `evict` call the job
    #[arg(long)]
    name: Option<String>,
    /// The exit status if the GPUs are not to be had
    #[arg(long, short = 'E', value_name = "N", default_value_t = 1)]
    conflict_exit_code: u8,
    /// Put 0,1,... into CUDA_VISIBLE_DEVICES in a confined job too, for programs that take no UUIDs.
    /// A process that leaves the job's cgroup, as a pane of tmux may, then counts other GPUs
    #[arg(long)]
    numbers: bool,
    /// The program and its arguments. Without one, it opens your shell
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    fn says_which_gpus(&self) -> bool {
        self.count.is_some() || self.gpus.is_some() || self.memory.is_some()
    }

    fn selection(&self) -> Result<Selection> {
        self.ensure_list_is_no_count()?;
        let origin = if self.gpus.is_some() { "--gpus" } else { "--count" };
        let matching = self.matching.as_deref().map(Requirement::of_flag);
        // The tasks of one Slurm job may each lease all of the job's GPUs.
        let is_exclusive = self.says_which_gpus() && self.memory.is_none();
        let selection = Selection {
            count: self.count,
            hold: is_exclusive.then_some(Hold::Exclusive),
            wait: self.wait,
            matching: matching.transpose()?,
            memory: self.memory,
            time: self.time,
            owner: declared_owner(&own_environment())?,
            ..Selection::typed(origin, self.gpus.as_deref())?
        };
        ensure!(!selection.devices.is_none(), "--gpus names no GPU");
        Ok(selection)
    }

    /// To users of Docker and Slurm, `--gpus 2` is a count.
    fn ensure_list_is_no_count(&self) -> Result<()> {
        let lone_number = self.gpus.as_deref().and_then(|list| text::number::<u32>(list.trim()));
        if let Some(number @ 1..) = lone_number
            && self.count.is_none()
        {
            bail!(
                "`--gpus {number}` could be a count or an index; write `--count {number}` for that \
                 many GPUs, or `--gpus device={number}` for GPU {number}"
            );
        }
        Ok(())
    }

    /// The variables are for containers. One that the command passes on to a container is in order.
    fn warn_of_unused_variables(&self) {
        let environment = own_environment();
        for (variable, flag, has_flag) in [
            (COUNT, "--count", self.count.is_some()),
            (MATCH, "--match", self.matching.is_some()),
            (MEMORY, "--memory", self.memory.is_some()),
            (TIME, "--time", self.time.is_some()),
            (WAIT, "--wait", self.wait.is_some()),
        ] {
            let is_passed_on = self.command.iter().any(|word| word == variable);
            if environment.filled(variable).is_some() && !has_flag && !is_passed_on {
                log::warn!("{variable} has no effect on `rungpuctl run`; give it {flag} instead");
            }
        }
    }
}

pub fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    args.warn_of_unused_variables();
    if !args.says_which_gpus() && config.allocator.scheduler.is_none() {
        let message = "say which GPUs to hold, with --count, --gpus or --memory\n";
        clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, message).exit();
    }
    let (program, arguments) = match args.command.split_first() {
        Some((program, arguments)) => (program.clone(), arguments),
        None => (own_shell()?, &[][..]),
    };
    let name = args.name.clone().unwrap_or_else(|| {
        let file = Path::new(&program).file_name().unwrap_or(&program);
        format!("{}[{}]", file.display(), std::process::id())
    });
    let request = run::Request { name, selection: args.selection()?, wants_numbers: args.numbers };
    let held = match run::hold(request, config) {
        Err(refusal) if refusal.is::<Refusal>() => {
            log::error!("{refusal}");
            return Ok(args.conflict_exit_code.into());
        }
        held => held?,
    };
    introduce(&held, config);
    let mut command = Command::new(&program);
    command.args(arguments);
    match held.start(command) {
        Ok(started) => Ok(signals::end_like(started.wait()?).into()),
        Err(error) => {
            log::error!("cannot run {}: {error}", program.display());
            // As a shell would.
            Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
        }
    }
}

fn own_shell() -> Result<OsString> {
    // In a script, a command that is missing is a mistake, such as an empty variable.
    ensure!(
        io::stdin().is_terminal(),
        "no command was given, and without a terminal there is no shell to open"
    );
    Ok(std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into()))
}

/// Tells a person what the job has, and anybody that it is no part of the job that has started it.
fn introduce(held: &run::Held, config: &Config) {
    let gpus = &held.gpus;
    let outer = own_environment().filled(LEASE).and_then(|key| key.parse().ok());
    if let Some(Ok(Some(outer))) = outer.map(|key| Lease::of_run(&key)) {
        log::warn!(
            "this is a job of its own with GPUs of its own, and {} keeps those that it has",
            outer.label()
        );
    }
    if io::stderr().is_terminal()
        && let Ok(time_left) = held.time_left(config)
    {
        let until = match time_left {
            Some(left) => {
                let end = moment::in_local_time(unix_time().saturating_add(left.as_secs()));
                format!("until {end}, which is in {}", Span(left))
            }
            None => "until it ends".into(),
        };
        let plural = text::plural(held.uuids().len());
        let _ = writeln!(io::stderr(), "rungpu: this job has GPU{plural} {gpus} {until}");
    }
}

fn own_environment() -> Environment {
    let entry =
        |(name, value): (OsString, OsString)| format!("{}={}", name.display(), value.display());
    Environment::new(std::env::vars_os().map(entry))
}
