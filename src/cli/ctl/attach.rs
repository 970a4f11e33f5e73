//! `rungpuctl attach` and `detach`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use rungpu_linux::sys::signals;
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::makes;
use rungpu_runtime::request::requirement::Requirement;
use rungpu_runtime::request::{DeviceList, Selection, parse_count};
use rungpu_runtime::text::OneLine;
use rungpu_runtime::typed::{owners, span};

use crate::cli::output::print;
use crate::ways::attach::Running;

#[derive(clap::Args)]
pub struct Which {
    /// The container's name, its id, or the start of that
    #[arg(value_name = "CONTAINER", required_unless_present = "pid")]
    first: Option<String>,
    /// The host's indexes or UUIDs of the GPUs, with commas between them
    #[arg(value_name = "GPUS", conflicts_with = "pid")]
    second: Option<String>,
    /// In the place of CONTAINER, a process of a container that rungpu did not start
    #[arg(long)]
    pid: Option<u32>,
}

#[derive(clap::Args)]
pub struct Attach {
    #[command(flatten)]
    which: Which,
    /// How many free GPUs to add. Without this and GPUS, it is one
    #[arg(long, short = 'n', value_name = "N", value_parser = parse_count)]
    count: Option<usize>,
    /// Which GPUs will do, such as 'memory>=40GiB,arch>=8.0'
    #[arg(long = "match", value_name = "CONDITION")]
    matching: Option<String>,
    /// How long to wait for them: 0, 90s, 10m or forever
    #[arg(long, value_name = "TIME")]
    wait: Option<String>,
    /// Lend them for this long, such as 2h. The container then loses them, and goes on running
    #[arg(long, value_name = "TIME", value_parser = span::limit)]
    time: Option<Duration>,
    /// Whom to charge, if not the container's owner
    #[arg(long, value_parser = owners::name)]
    owner: Option<String>,
    /// A command to run on the host, such as `docker exec`. The GPUs are detached when it ends
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Detach {
    #[command(flatten)]
    which: Which,
    /// Kill the processes that have the GPUs open
    #[arg(long)]
    force: bool,
}

impl Which {
    /// The container, and the list of GPUs if there is one.
    fn find(&self) -> Result<(Running, Option<&str>)> {
        match (self.pid, &self.first) {
            (Some(pid), list) => Ok((Running::with_pid(pid)?, list.as_deref())),
            (None, name) => {
                Ok((Running::named(name.as_deref().unwrap_or_default())?, self.second.as_deref()))
            }
        }
    }
}

pub fn attach(args: &Attach, config: &Config) -> Result<ExitCode> {
    let wait = args.wait.as_deref().map(str::parse).transpose().context("--wait is not valid")?;
    let matching = args.matching.as_deref().map(Requirement::of_flag).transpose()?;
    let (running, list) = args.which.find()?;
    let count = if list.is_none() { args.count.or(Some(1)) } else { args.count };
    let selection = Selection {
        count,
        wait,
        matching,
        time: args.time,
        owner: args.owner.clone(),
        ..Selection::typed("the list", list)?
    };

    if let Some((program, arguments)) = args.command.split_first() {
        let status = running.lend(&selection, Command::new(program).args(arguments), config)?;
        return Ok(signals::end_like(status).into());
    }
    report(&running, "now also has", &running.attach(&selection, config)?, config)?;
    Ok(ExitCode::SUCCESS)
}

pub fn detach(args: &Detach, config: &Config) -> Result<()> {
    let (running, list) = args.which.find()?;
    let list = DeviceList::typed_with_gpus("the list", list.unwrap_or("all"))?;
    report(&running, "no longer has", &running.detach(&list, args.force, config)?, config)
}

fn report(running: &Running, verb: &str, uuids: &[String], config: &Config) -> Result<()> {
    let name = OneLine(running.name());
    if uuids.is_empty() {
        return print(&format!("The GPUs of {name} are as they were.\n"));
    }
    let host = makes::discover_all(config, Refresh::Never)?;
    let show = |uuid: &String| match host.device(uuid) {
        Some(device) => format!("GPU {device} ({uuid})"),
        None => uuid.clone(),
    };
    print(&format!("{name} {verb} {}.\n", Vec::from_iter(uuids.iter().map(show)).join(", ")))
}
