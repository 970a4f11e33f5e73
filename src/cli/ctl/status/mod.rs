//! `rungpuctl status`: who holds which GPU, and who is waiting.

mod container;
mod json;
mod prometheus;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use crate::config::{Config, Limits, Loaded};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, MissingGpu};
use crate::lease::job::{self, Job};
use crate::lease::queue::{self, Turn};
use crate::lease::{self, Activity, Closure, Closures, Entry, Ledger, Phase, Record, State};
use crate::linux::{processes, user};
use crate::request::Hold;
use crate::select;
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
    closures: &'a Closures,
    rows: Vec<Row<'a>>,
    holders: &'a [Shown<'a>],
    /// In the order in which they will be served.
    queue: &'a [Shown<'a>],
    /// Each owner that holds something, how much, and their quota.
    owners: BTreeMap<&'a str, (u64, Limits)>,
    failures: Vec<Failure>,
    /// What is broken, `config`, `driver` or `drains`, and how.
    faults: Vec<(&'static str, String)>,
}

/// A job that holds GPUs or waits for them, with what is shown of it.
struct Shown<'a> {
    job: Job<'a>,
    entry: &'a Entry,
    limits: Limits,
    idle: Option<Duration>,
    /// The most bytes that it uses on one of its GPUs, if the driver says.
    used: Option<u64>,
    /// `None` for a holder.
    turn: Option<Turn>,
}

/// A GPU or a MIG device.
struct Row<'a> {
    device: Device<'a>,
    holders: Vec<&'a Shown<'a>>,
    /// The pids and names of the processes that compute on it without a lease.
    outsiders: Vec<(u32, String)>,
    /// The first waiter that could use it, and that later requests must leave it to.
    kept_for: Option<&'a Entry>,
    closure: Option<&'a Closure>,
    is_in_pool: bool,
}

/// Containers run on whatever is broken, so a fault is shown beside them and is no error.
pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    // The group may have been created since the ledger was.
    if let Some(Err(error)) = user::is_admin().then(Ledger::set_up) {
        log::warn!("cannot set up {}: {error}", lease::DIR);
    }
    let (config, mut faults) = (loaded.lenient(), Vec::new());
    let mut note = |part, error: anyhow::Error| faults.push((part, format!("{error:#}")));
    loaded.strict().err().into_iter().for_each(|error| note("config", error));
    let refresh = if args.prometheus { Refresh::UnlessItStartsGpus } else { Refresh::Always };
    let host = &Host::load(config, refresh)
        .map_err(|error| note("driver", error))
        .unwrap_or_else(|()| Host::last_known());
    let closures = &Closures::read().map_err(|error| note("drains", error)).unwrap_or_default();
    faults.iter().for_each(|(_, fault)| log::warn!("{fault}"));

    let ledger = Ledger::open()?;
    let entries = lease::everyone(&ledger)?;
    let jobs = job::jobs(entries.iter().filter(|entry| !entry.is_waiting()));
    let mut activity = Activity::read();
    if !args.prometheus {
        activity = activity.with_sample(&jobs, host);
        user::is_admin().then(|| activity.save());
    }
    let show = |job| Shown::new(job, host, config, &activity);
    let (holders, order) = (&Vec::from_iter(jobs.into_iter().map(show)), config.allocator.order);
    let parties = Vec::from_iter(entries.iter().map(|entry| entry.party_in(&ledger, order)));
    let mut parties = Vec::from_iter(&parties);
    let waiter = |place: queue::Place| {
        let is_its = |entry: &&Entry| entry.is_waiting() && entry.token() == place.party.job;
        let job = job::jobs(entries.iter().find(is_its)).pop()?;
        Some(Shown { turn: Some(place.turn), used: None, ..show(job) })
    };
    let queue = &Vec::from_iter(queue::line_up(&parties, order).into_iter().filter_map(waiter));
    parties.retain(|party| party.wants().is_none());
    let usage = queue::Usage::of(&parties);
    // A user and a namespace can have one name. The map keeps the last, so that is the first holder.
    let owners = holders.iter().rev().map(|shown| &shown.entry.owner);
    let owners =
        owners.map(|owner| (&*owner.name, (usage.total(&owner.key()), owner.limits(config))));
    let rows = host.devices().map(|device| Row::new(device, holders, queue, closures, config));

    let (rows, owners, failures) = (rows.collect(), owners.collect(), failures::recent());
    let status = Status { host, closures, rows, holders, queue, owners, failures, faults };
    match (&args.container, args.json, args.prometheus) {
        (Some(name), ..) => container::show(&status, &entries, name, args.json),
        (_, true, _) => super::print_json(&json::render(&status)),
        (.., true) => super::print(&prometheus::render(&status)),
        _ => super::print(&text::render(&status)),
    }
}

impl<'a> Status<'a> {
    /// Those whose GPUs the driver does not describe, each with the UUID that its record has.
    fn holders_of_unknown_gpus(&self) -> impl Iterator<Item = (&'a str, &'a Shown<'a>)> {
        let is_shown = |Shown { entry, .. }: &&Shown| {
            let mut missing = self.host.missing.iter().flat_map(|gpu| gpu.minor);
            self.rows.iter().any(|row| entry.overlaps(&row.device))
                || missing.any(|gpu| entry.has_part_of(gpu))
        };
        self.holders.iter().filter(move |shown| !is_shown(shown)).flat_map(|shown| {
            let uuids = shown.entry.record().into_iter().flat_map(|record| &record.devices);
            uuids.map(move |uuid| (uuid.as_str(), shown))
        })
    }

    fn holders_of(&self, gpu: &MissingGpu) -> Vec<&'a Shown<'a>> {
        let has_it = |shown: &&Shown| gpu.minor.is_some_and(|minor| shown.entry.has_part_of(minor));
        self.holders.iter().filter(has_it).collect()
    }
}

impl<'a> Shown<'a> {
    fn new(job: Job<'a>, host: &Host, config: &Config, activity: &Activity) -> Self {
        let (entry, limits, idle) = (job.main(), job.limits(config), activity.idle_for(&job));
        let mut shown = Self { job, entry, limits, idle, used: None, turn: None };
        let used_on = |device: Device| {
            let own = device.usage().processes.iter().filter(|(pid, _)| shown.includes(*pid));
            own.filter_map(|(_, bytes)| *bytes).reduce(u64::saturating_add)
        };
        shown.used = host.devices().filter(|device| entry.names(device)).filter_map(used_on).max();
        shown
    }

    fn age(&self) -> Option<Duration> {
        self.entry.record().map(Record::age)
    }

    fn includes(&self, pid: u32) -> bool {
        self.job.parts().flat_map(|part| &part.record).any(|record| record.life.includes(pid))
    }

    fn share(&self) -> Option<u64> {
        self.entry.record()?.terms().share
    }

    fn is_over_share(&self) -> bool {
        self.used.zip(self.share()).is_some_and(|(used, share)| used > share)
    }

    fn time_left(&self) -> Option<Duration> {
        Some(self.limits.time?.saturating_sub(self.age().filter(|_| self.turn.is_none())?))
    }

    /// The user who started it: of a container under `rungpuctl run`, the one who ran that.
    fn uid(&self) -> u32 {
        self.job.parts().find(|part| part.job() == part.token()).unwrap_or(self.entry).uid
    }

    fn state(&self) -> &'static str {
        match (self.entry.state, self.entry.phase()) {
            (State::Damaged, _) => "damaged",
            (State::Stuck(_), _) => "stuck",
            (State::Ending, _) => "ending",
            (State::Stopped, Phase::Waiting { .. }) => "stopped",
            (_, Phase::Waiting { .. }) => "waiting",
            (_, Phase::Reserved { .. }) => "starting",
            (_, Phase::Held { .. }) => "running",
        }
    }
}

impl<'a> Row<'a> {
    fn new(
        device: Device<'a>,
        holders: &'a [Shown],
        queue: &'a [Shown],
        closures: &'a Closures,
        config: &Config,
    ) -> Self {
        let holders = Vec::from_iter(holders.iter().filter(|shown| shown.entry.overlaps(&device)));
        let pids = device.usage().processes.iter().map(|(pid, _)| *pid);
        let outsiders = pids.filter(|pid| !holders.iter().any(|shown| shown.includes(*pid)));
        let keeps_it = |waiter: &&Shown| {
            waiter.state() == "waiting"
                && waiter.turn == Some(Turn::Due)
                && waiter.entry.overlaps(&device)
        };
        Self {
            outsiders: outsiders.map(|pid| (pid, processes::name(pid))).collect(),
            kept_for: queue.iter().find(keeps_it).map(|waiter| waiter.entry),
            closure: closures.of(&device),
            is_in_pool: select::is_in_pool(config, &device),
            device,
            holders,
        }
    }

    /// What keeps a count from it, the most lasting reason first.
    fn state(&self) -> &'static str {
        let blockers = self.holders.iter().filter(|shown| shown.entry.hold() != Hold::Monitor);
        let states: Vec<&str> = blockers.map(|shown| shown.state()).collect();
        let has = |state: &&str| states.contains(state);
        let worst = ["damaged", "stuck", "running", "starting", "ending"].into_iter().find(has);
        match (worst, self.closure) {
            (Some("running" | "starting"), _) => "held",
            (Some(state), _) => state,
            (None, Some(closure)) => closure.state(),
            _ if !self.outsiders.is_empty() => "busy",
            _ if self.kept_for.is_some() => "kept",
            _ => "free",
        }
    }

    /// The bytes that shares have booked on it.
    fn booked(&self) -> u64 {
        let holders = self.holders.iter().filter(|shown| shown.entry.names(&self.device));
        holders.filter_map(|shown| shown.share()).fold(0, u64::saturating_add)
    }
}
