//! `rungpuctl attach` and `detach`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};

use crate::cli::print;
use crate::config::Config;
use crate::driver::{Host, Refresh};
use crate::linux::sys::signals::{self, Relay};
use crate::request::requirement::Requirement;
use crate::request::{
    COUNT, DeviceList, MATCH, OWNER, VISIBLE_DEVICES, Wait, parse_count, parse_owner,
};
use crate::select;
use crate::start::attach::Running;
use crate::text::{self, OneLine, Quoted};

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
    /// Whom to charge, if not the container's owner
    #[arg(long, value_parser = parse_owner)]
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
    args.wait.as_deref().map(str::parse::<Wait>).transpose().context("--wait is not valid")?;
    args.matching.as_ref().map(|text| Requirement::for_count("--match", text)).transpose()?;
    let (running, list) = args.which.find()?;
    let values = [
        (VISIBLE_DEVICES, Some(list.unwrap_or("all").to_owned())),
        (COUNT, args.count.or(list.is_none().then_some(1)).map(|count| count.to_string())),
        (MATCH, args.matching.clone()),
        ("RUNGPU_WAIT", args.wait.clone()),
        (OWNER, args.owner.clone()),
    ];
    let variables =
        values.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
    let new = running.attach(&Vec::from_iter(variables), config)?;
    let Some((program, arguments)) = args.command.split_first() else {
        return report(&running, "now also has", &new, config).map(|()| ExitCode::SUCCESS);
    };
    let ended = Relay::spawn(Command::new(program).args(arguments)).and_then(|relay| relay.wait());
    if running.is_alive() {
        running.detach(|_| Ok(new), false, config).context("the GPUs stay attached")?;
    }
    Ok(signals::end_like(ended.with_context(|| format!("cannot run {}", program.display()))?))
}

pub fn detach(args: &Detach, config: &Config) -> Result<()> {
    let (running, list) = args.which.find()?;
    let list = DeviceList::parse("the list", &text::items(list.unwrap_or("all")))?;
    ensure!(!list.is_none(), "the list names no GPU");
    let held = running.devices()?;
    let choose = |host: &Host| {
        let DeviceList::These(selectors) = &list else { return Ok(held) };
        let uuids = select::uuids_even_if_lost(selectors, host)?;
        if let Some(other) = uuids.iter().find(|uuid| !held.contains(uuid)) {
            bail!("{} does not have {other} (see `rungpuctl status`)", Quoted(running.name()));
        }
        Ok(uuids)
    };
    let gone = running.detach(choose, args.force, config)?;
    report(&running, "no longer has", &gone, config)
}

fn report(running: &Running, verb: &str, uuids: &[String], config: &Config) -> Result<()> {
    let (host, name) = (Host::load(config, Refresh::JustChecked)?, OneLine(running.name()));
    let shown =
        |uuid: &String| host.device(uuid).map_or(uuid.clone(), |it| format!("GPU {it} ({uuid})"));
    match Vec::from_iter(uuids.iter().map(shown)).join(", ").as_str() {
        "" => print(&format!("The GPUs of {name} are as they were.\n")),
        list => print(&format!("{name} {verb} {list}.\n")),
    }
}
