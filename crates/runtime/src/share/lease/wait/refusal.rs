//! Saying who stands in the way of a request.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rungpu_linux::processes;

use crate::config::in_gpus;
use crate::gpu::Device;
use crate::request::Hold;
use crate::share::lease::job::{self, Job};
use crate::share::lease::ledger::{Entry, State};
use crate::share::lease::owner::Basis;
use crate::share::lease::rules::{Cause, Claimant, Constraints, Obstacle, Unit, Want};
use crate::text::{Span, plural};

/// The most holders that one line names.
const MAX_NAMED: usize = 16;

/// The error for GPUs that exist, but that others hold.
#[derive(Debug)]
pub struct Refusal {
    text: String,
    // What its caller needs to know in order to give advice.
    pub cause: Cause,
    pub hold: Hold,
    pub wants_all: bool,
    /// A container in the way that shares all GPUs, as one does that only watches them.
    pub sharer_of_all: Option<String>,
    /// A `rungpuctl run` in the way that could have started the request's container.
    pub unused_run: Option<String>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Refusal {}

impl Refusal {
    pub(super) fn new(
        want: &Want,
        me: &Claimant,
        obstacle: &Obstacle,
        others: &[Entry],
        waited: Duration,
        constraints: &Constraints,
    ) -> Self {
        let mut in_the_way = Vec::from_iter(others);
        in_the_way.retain(|entry| obstacle.in_the_way.contains(&entry.grant()));
        let mut text = format!("{} requested", wanted(want));
        if matches!(obstacle.cause, Cause::Taken | Cause::ShutOut) {
            text += &format!(", {} free", obstacle.free);
        }
        if waited.as_secs() > 0 {
            text += &format!(" after {}", Span(waited));
        }
        text += &format!(": {}", why(want, me, constraints, obstacle.cause, &in_the_way));
        if let Some(damaged) = in_the_way.iter().find(|entry| entry.state == State::Damaged) {
            text += &format!(
                "; `rungpuctl doctor` says whether it is safe to remove the damaged record {}",
                damaged.path()
            );
        }
        let shares_all = |entry: &Entry| {
            entry.hold() == Hold::Shared && entry.record().is_some_and(|record| record.wants_all)
        };
        let jobs = job::jobs(in_the_way.iter().copied());
        let may_be_ours = |job: &&Job| {
            let may_be_owners = want.owner.basis == Basis::Unknown || job.owner().key() == me.owner;
            job.main().is_run() && !job.is_waiting() && may_be_owners && runs_an_engine(job)
        };
        Self {
            text,
            cause: obstacle.cause,
            hold: want.hold,
            wants_all: want.is_all,
            sharer_of_all: in_the_way.iter().find(|it| shares_all(it)).map(|it| it.label().into()),
            unused_run: jobs.iter().find(may_be_ours).map(|job| job.label().into()),
        }
    }

    pub fn advise(&mut self, advice: impl fmt::Display) {
        self.text += &format!("; {advice}");
    }
}

/// Whether the command of a `rungpuctl run` is, or has started, the client of an engine.
fn runs_an_engine(run: &Job) -> bool {
    let Some(command) = run.main().record().and_then(|record| record.life.pid()) else {
        return false;
    };
    let family = processes::family([command], &Vec::from_iter(processes::all()));
    let clients = ["docker", "docker-compose", "podman", "nerdctl"];
    family.into_iter().any(|pid| clients.contains(&processes::name(pid).as_str()))
}

/// For a count that finds too few of a run's GPUs left by the `siblings` that joined it.
pub fn within_run(want: &Want, free: usize, siblings: &[Entry]) -> String {
    let held = |sibling: &Entry| {
        let mut devices = want.candidates.clone();
        devices.retain(|device| sibling.names(device));
        format!("{} has {}", sibling.label(), gpus(&devices))
    };
    format!(
        "{} requested, but the lease in RUNGPU_LEASE has {free} left: {}; give `rungpuctl run` a \
         larger count, or drop this container's count to share them all",
        wanted(want),
        listed(siblings.iter().map(held).collect(), ", ")
    )
}

/// What a waiter is told.
pub fn notice(
    want: &Want,
    me: &Claimant,
    constraints: &Constraints,
    cause: Cause,
    in_the_way: &[&Entry],
    place: usize,
) -> String {
    let why = why(want, me, constraints, cause, in_the_way);
    format!("waiting for {}: {why} (place {place} in the queue)", wanted(want))
}

fn wanted(want: &Want) -> String {
    let gpus = match want.count {
        Some(count) => format!("{count} GPU{}", plural(count)),
        None => gpus(&want.candidates),
    };
    match want.share {
        Some(share) => format!("{} MiB on {gpus}", share >> 20),
        None => gpus,
    }
}

fn why(
    want: &Want,
    me: &Claimant,
    constraints: &Constraints,
    cause: Cause,
    in_the_way: &[&Entry],
) -> String {
    let owner = &want.owner.name;
    let max_gpus = in_gpus(constraints.max_gpus.unwrap_or(0));
    let quota = format!("the quota of {owner} is max-gpus = {max_gpus}");
    match cause {
        Cause::TooLarge => quota,
        Cause::Quota { held } => {
            let has_waiters = in_the_way.iter().any(|entry| entry.is_waiting());
            let earlier = if has_waiters { " and has earlier jobs in the queue" } else { "" };
            format!("{quota}, and {owner} already holds {}{earlier}", in_gpus(held))
        }
        Cause::ShutOut => restricted(want, constraints).join(", "),
        Cause::Taken => {
            let mut parts = vec![holders(want, me, in_the_way)];
            parts.retain(|part| !part.is_empty());
            let outside = want.outside.iter().filter(|outside| outside.is_in_the_way);
            let occupied = Vec::from_iter(
                outside.map(|it| format!("{} is occupied by {}", it.device, it.who)),
            );
            if !occupied.is_empty() {
                parts.push(listed(occupied, ", "));
            }
            parts.extend(restricted(want, constraints));
            parts.join(", ")
        }
    }
}

/// `GPUs 0-1 are drained (fan)`, for each reason why candidates do not admit the request.
fn restricted(want: &Want, constraints: &Constraints) -> Vec<String> {
    let mut by_reason: BTreeMap<String, Vec<Device>> = BTreeMap::new();
    for device in &want.candidates {
        if let Some(reason) = want.closure(device, constraints) {
            by_reason.entry(reason.to_string()).or_default().push(*device);
        }
    }
    let describe = |(reason, devices): (String, Vec<Device>)| {
        format!("{} {} {reason}", gpus(&devices), verb(&devices))
    };
    by_reason.into_iter().map(describe).collect()
}

/// A job, and those of a request's candidates that it keeps from it.
struct Blocker<'a> {
    job: Job<'a>,
    devices: Vec<Device<'a>>,
}

/// `0-5 are held by train-a, 6 by eval-b (stuck for 4m), 7 is kept for waiting sweep-c`.
/// Where that would name a GPU or an owner twice, it is summed up by owner.
fn holders(want: &Want, me: &Claimant, in_the_way: &[&Entry]) -> String {
    let blockers = blockers(want, me, in_the_way);
    if has_repeats(&blockers) {
        return by_owner(want, &blockers);
    }
    let mut parts = Vec::new();
    for Blocker { job, devices } in &blockers {
        let mut part = Device::list(devices);
        if job.is_waiting() {
            part += &format!(" {} kept for waiting", verb(devices));
        } else if parts.is_empty() {
            part += &format!(" {} held by", verb(devices));
        } else {
            part += " by";
        }
        part += &format!(" {}", job.label());
        if job.owner().basis != Basis::Unknown {
            part += &format!(" of {}", job.owner().name);
        }
        match job.main().state {
            State::Stuck(time) => part += &format!(" (stuck for {})", Span(time)),
            State::Ending => part += " (ending)",
            _ => {}
        }
        parts.push(part);
    }
    listed(parts, ", ")
}

/// The holders by their first GPU, and then the waiters.
fn blockers<'a>(want: &Want<'a>, me: &Claimant, in_the_way: &[&'a Entry]) -> Vec<Blocker<'a>> {
    let mut jobs = job::jobs(in_the_way.iter().copied());
    jobs.sort_by_key(Job::is_waiting);
    let mut unexplained = want.candidates.clone();
    let mut blockers = Vec::new();
    for job in jobs {
        let leases = Vec::from_iter(job.leases().map(Entry::claimant));
        let blocks =
            |device: &Device| leases.iter().any(|it| it.is_in_the_way_on(me, &Unit::of(device)));
        // Every holder must end, so each is named. Of the waiters, the first is enough.
        let mut devices = if job.is_waiting() { &unexplained } else { &want.candidates }.clone();
        devices.retain(blocks);
        unexplained.retain(|device| !blocks(device));
        if !devices.is_empty() {
            blockers.push(Blocker { job, devices });
        }
    }
    blockers.sort_by_key(|Blocker { job, devices }| {
        let first = devices.first().map(|it| (it.gpu.index, it.mig.map(|mig| mig.slot)));
        (job.is_waiting(), first)
    });
    blockers
}

/// Whether two of the holders have one GPU, or one owner.
fn has_repeats(blockers: &[Blocker]) -> bool {
    let holders = Vec::from_iter(blockers.iter().filter(|blocker| !blocker.job.is_waiting()));
    holders.iter().enumerate().any(|(index, holder)| {
        let owner = holder.job.owner();
        holders.iter().take(index).any(|earlier| {
            let is_same_owner =
                owner.basis != Basis::Unknown && earlier.job.owner().key() == owner.key();
            is_same_owner || earlier.devices.iter().any(|device| holder.devices.contains(device))
        })
    })
}

/// `GPUs 0-3: alice, 4 jobs; GPU 4: unknown, 1 job (train)`.
fn by_owner(want: &Want, blockers: &[Blocker]) -> String {
    let key = |blocker: &Blocker| (blocker.job.owner().key(), blocker.job.is_waiting());
    let mut described = Vec::new();
    let mut parts = Vec::new();
    for first in blockers {
        if described.contains(&key(first)) {
            continue;
        }
        described.push(key(first));
        let alike = Vec::from_iter(blockers.iter().filter(|other| key(other) == key(first)));
        let mut held = want.candidates.clone();
        held.retain(|device| alike.iter().any(|blocker| blocker.devices.contains(device)));
        let mut names = Vec::from_iter(alike.iter().take(3).map(|blocker| blocker.job.label()));
        if alike.len() > names.len() {
            names.push("...");
        }
        let kind = if first.job.is_waiting() { "waiting job" } else { "job" };
        let count = format!("{} {kind}{}", alike.len(), plural(alike.len()));
        let owner = &first.job.owner().name;
        parts.push(format!("{}: {owner}, {count} ({})", gpus(&held), names.join(", ")));
    }
    listed(parts, "; ")
}

fn gpus(devices: &[Device]) -> String {
    format!("GPU{} {}", plural(devices.len()), Device::list(devices))
}

fn verb(devices: &[Device]) -> &'static str {
    if devices.len() == 1 { "is" } else { "are" }
}

/// Joins the first few parts, and says how many more there are.
fn listed(mut parts: Vec<String>, between: &str) -> String {
    if parts.len() > MAX_NAMED {
        let more = parts.split_off(MAX_NAMED).len();
        parts.push(format!("and {more} more"));
    }
    parts.join(between)
}
