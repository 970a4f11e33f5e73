//! `rungpuctl status`: who holds which GPU, and who is waiting.

mod container;
mod json;
mod prometheus;
mod text;

use anyhow::Result;

use crate::config::Loaded;
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, MissingGpu};
use crate::lease::{self, Entry, Ledger, Phase, State};
use crate::linux::{processes, user};
use crate::request::Hold;
use crate::start::failures::{self, Failure};

#[derive(clap::Args)]
pub struct Args {
    /// Show only what this container was given, by its name or the start of its id
    #[arg(conflicts_with = "prometheus")]
    container: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print metrics in Prometheus's text format, for node_exporter's textfile collector
    #[arg(long)]
    prometheus: bool,
}

struct Status<'a> {
    host: &'a Host,
    rows: Vec<Row<'a>>,
    holders: &'a [Entry],
    queue: &'a [Entry],
    failures: Vec<Failure>,
    /// What is broken, `config` or `driver`, and how.
    faults: Vec<(&'static str, String)>,
}

/// A GPU or a MIG device.
struct Row<'a> {
    device: Device<'a>,
    holders: Vec<&'a Entry>,
    /// The pids and names of the processes that compute on it without a lease.
    outsiders: Vec<(u32, String)>,
    /// The first waiter that could use it, and that later requests must leave it to.
    kept_for: Option<&'a Entry>,
}

/// Containers run on whatever is broken, so a fault is shown beside them and is no error.
pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    // The group may have been created since the ledger was.
    if let Some(Err(error)) = user::is_admin().then(Ledger::set_up) {
        log::warn!("cannot set up {}: {error}", lease::DIR);
    }
    let mut faults =
        Vec::from_iter(loaded.strict().err().map(|error| ("config", error.to_string())));
    let refresh = if args.prometheus { Refresh::UnlessItStartsGpus } else { Refresh::Always };
    let host = Host::load(loaded.lenient(), refresh).unwrap_or_else(|error| {
        faults.push(("driver", format!("{error:#}")));
        Host::last_known()
    });
    faults.iter().for_each(|(_, fault)| log::warn!("{fault}"));
    let entries = lease::everyone(&Ledger::open()?)?;
    let (holders, queue) =
        entries.split_at(entries.partition_point(|e| !matches!(e.phase(), Phase::Waiting { .. })));
    let row = |device| {
        let holders: Vec<&Entry> = holders.iter().filter(|entry| entry.overlaps(&device)).collect();
        let leased = |pid| {
            holders.iter().flat_map(|entry| &entry.record).any(|record| record.life.includes(pid))
        };
        let pids = Device::pids(&device).iter().filter(|&&pid| !leased(pid));
        Row {
            outsiders: pids.map(|&pid| (pid, processes::name(pid))).collect(),
            kept_for: queue
                .iter()
                .find(|waiter| waiter.state != State::Stopped && waiter.overlaps(&device)),
            device,
            holders,
        }
    };
    let rows = host.devices().map(row).collect();
    let status = Status { host: &host, rows, holders, queue, failures: failures::recent(), faults };
    if let Some(name) = &args.container {
        return container::show(&status, name, args.json);
    }
    match (args.json, args.prometheus) {
        (true, _) => super::print_json(&json::render(&status)),
        (_, true) => super::print(&prometheus::render(&status)),
        _ => super::print(&text::render(&status)),
    }
}

impl<'a> Status<'a> {
    /// Those whose GPUs the driver does not describe, each with the UUID that its record has.
    fn holders_of_unknown_gpus(&self) -> impl Iterator<Item = (&'a str, &'a Entry)> {
        let is_shown = |entry: &&Entry| {
            self.rows.iter().any(|row| entry.overlaps(&row.device))
                || self
                    .host
                    .missing
                    .iter()
                    .flat_map(|gpu| gpu.minor)
                    .any(|gpu| entry.has_part_of(gpu))
        };
        self.holders.iter().filter(move |entry| !is_shown(entry)).flat_map(|entry| {
            entry
                .record
                .iter()
                .flat_map(|record| &record.devices)
                .map(move |uuid| (uuid.as_str(), entry))
        })
    }

    fn holders_of(&self, gpu: &MissingGpu) -> Vec<&'a Entry> {
        let holds = |entry: &&Entry| gpu.minor.is_some_and(|minor| entry.has_part_of(minor));
        self.holders.iter().filter(holds).collect()
    }
}

impl Row<'_> {
    /// What keeps a count from it, the most lasting reason first.
    fn state(&self) -> &'static str {
        let blockers = self.holders.iter().filter(|entry| entry.hold() != Hold::Monitor);
        let states: Vec<&str> = blockers.map(|entry| holder_state(entry)).collect();
        let has = |state: &&str| states.contains(state);
        match ["damaged", "stuck", "running", "starting", "ending"].into_iter().find(has) {
            Some("running" | "starting") => "held",
            Some(state) => state,
            None if !self.outsiders.is_empty() => "busy",
            None if self.kept_for.is_some() => "kept",
            None => "free",
        }
    }
}

fn holder_state(entry: &Entry) -> &'static str {
    match (entry.state, entry.phase()) {
        (State::Damaged, _) => "damaged",
        (State::Stuck(_), _) => "stuck",
        (State::Ending, _) => "ending",
        (State::Stopped, Phase::Waiting { .. }) => "stopped",
        (_, Phase::Waiting { .. }) => "waiting",
        (_, Phase::Reserved { .. }) => "starting",
        (_, Phase::Held { .. }) => "running",
    }
}

fn user(entry: &Entry) -> String {
    let user = nix::unistd::User::from_uid(entry.owner.into()).ok().flatten();
    user.map_or_else(|| entry.owner.to_string(), |user| user.name)
}
