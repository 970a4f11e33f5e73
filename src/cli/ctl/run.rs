//! `rungpuctl run`: a lease for a program on the host.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::sys::signals;
use rungpu_runtime::config::Config;
use rungpu_runtime::request::requirement::Requirement;
use rungpu_runtime::request::{
    COUNT, Environment, Hold, MATCH, MEMORY, Selection, TIME, WAIT, Wait, declared_owner,
    parse_count, parse_share,
};
use rungpu_runtime::share::lease::wait::Refusal;
use rungpu_runtime::text;
use rungpu_runtime::typed::{Size, span};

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
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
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
    let (program, arguments) = args.command.split_first().context("no command was given")?;
    let name = args.name.clone().unwrap_or_else(|| {
        let file = Path::new(program).file_name().unwrap_or(program);
        format!("{}[{}]", file.display(), std::process::id())
    });
    let held = match run::hold(name, args.selection()?, config) {
        Err(refusal) if refusal.is::<Refusal>() => {
            log::error!("{refusal}");
            return Ok(args.conflict_exit_code.into());
        }
        held => held?,
    };
    let mut command = Command::new(program);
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

fn own_environment() -> Environment {
    let entry =
        |(name, value): (OsString, OsString)| format!("{}={}", name.display(), value.display());
    Environment::new(std::env::vars_os().map(entry))
}
