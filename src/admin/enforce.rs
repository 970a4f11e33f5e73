//! Acting on the limits: warning the jobs that are near one, and ending or detaching those that are
//! past it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::activity::Activity;
use super::ending::{self, Manner, Verdict};
use super::notices::{self, Event, Notice};
use super::warnings::{self, Approach};
use crate::config::{Config, Loaded};
use crate::driver::{Host, Refresh};
use crate::history;
use crate::lease::job::{self, Job};
use crate::lease::ledger::ended::Ending;
use crate::lease::ledger::{Ledger, extensions, restrictions};
use crate::lease::limits::{Limiter, Limits, Outcome, Source, TimeLimit};
use crate::linux::user;
use crate::start::attach::Running;
use crate::text::Span;

/// A limit that a job has reached.
struct Breach {
    outcome: Outcome,
    ending: Ending,
    reason: String,
}

pub fn enforce(loaded: &Loaded, manner: &Manner) -> Result<()> {
    if manner.is_dry_run {
        loaded.strict()?;
        return apply_limits(&Ledger::open_to_read()?, manner);
    }
    ensure!(user::is_admin(), "only root can enforce the limits; use sudo, or --dry-run");
    let ledger = Ledger::open()?;
    // A broken config must not keep the history from being written.
    let applied = loaded.strict().and_then(|_| apply_limits(&ledger, manner));
    history::collect_if_root(&ledger);
    applied
}

fn apply_limits(ledger: &Ledger, manner: &Manner) -> Result<()> {
    let config = manner.config;
    let restrictions = restrictions::read().unwrap_or_else(|error| {
        log::warn!("no job is ended for a booking: {error:#}");
        Default::default()
    });
    let limiter = Limiter::new(config, &restrictions);
    let entries = ledger.everyone()?;
    let jobs = job::jobs(entries.iter().filter(|entry| !entry.is_waiting()));
    let limits = Vec::from_iter(jobs.iter().map(|job| limiter.limits_of(job)));
    // Asking the driver starts the GPUs, so it is done only if something depends on the answer.
    let needs_sample = limits.iter().any(|limits| limits.idle.is_some());
    let activity = if needs_sample { sample(&jobs, config) } else { Activity::default() };
    if !manner.is_dry_run {
        if needs_sample {
            activity.save();
        }
        extensions::tidy(&limiter.extensions, &Vec::from_iter(jobs.iter().map(Job::id)));
    }

    let mut approaches = Vec::new();
    let mut verdicts = Vec::new();
    let mut detachments = Vec::new();
    for (job, limits) in jobs.into_iter().zip(limits) {
        let idle = activity.idle_for(&job).map(|measured| limits.idle_time(measured));
        let mut breaches = breaches(&job, &limits, idle);
        if let Some(index) = breaches.iter().position(|breach| breach.outcome == Outcome::End) {
            let Breach { ending, reason, .. } = breaches.swap_remove(index);
            verdicts.push(Verdict { job, ending, reason });
        } else if breaches.is_empty() {
            approaches.extend(Approach::all_of(&job, &limits, idle));
        } else {
            detachments.push((job, breaches));
        }
    }

    // A fault with one job must not keep the others from being dealt with.
    let mut notices = warnings::warn(approaches, manner)?;
    let mut outcomes = Vec::new();
    for (job, breaches) in &detachments {
        outcomes.push(detach(job, breaches, manner, &mut notices));
    }
    outcomes.push(ending::carry_out(ledger, &verdicts, manner));
    notices::notify(&config.allocator.notify, &notices);
    outcomes.into_iter().collect()
}

fn sample(jobs: &[Job], config: &Config) -> Activity {
    match Host::load(config, Refresh::Always) {
        Ok(host) => Activity::read().with_sample(jobs, &host),
        Err(error) => {
            log::warn!("cannot tell which GPUs are idle, so no job is ended for that: {error:#}");
            Activity::default()
        }
    }
}

fn breaches(job: &Job, limits: &Limits, idle: Option<Duration>) -> Vec<Breach> {
    let mut breaches = Vec::new();
    for limit in limits.times.iter().filter(|limit| limit.left().is_zero()) {
        let is_booked = matches!(limit.source, Source::Booking { .. });
        let ending = if is_booked { Ending::Booked } else { Ending::MaxTime };
        breaches.push(Breach { outcome: limit.outcome.clone(), ending, reason: reason_for(limit) });
    }
    if let Some((idle, max_idle)) = idle.zip(limits.idle)
        && idle >= max_idle
    {
        let reason = format!(
            "its GPUs have been idle for {}, and max-idle is {}",
            Span(idle),
            Span(max_idle)
        );
        breaches.push(Breach { outcome: Outcome::of_whole(job), ending: Ending::MaxIdle, reason });
    }
    breaches
}

fn reason_for(limit: &TimeLimit) -> String {
    let verb = if limit.outcome == Outcome::End { "run" } else { "had its GPUs" };
    let used = Span(limit.used);
    match &limit.source {
        Source::Booking { owner } => format!("its GPU is booked for {owner} from now on"),
        Source::Root => format!("it has {verb} for {used}, and the time that root gave it is over"),
        Source::Asked | Source::Quota => {
            format!("it has {verb} for {used}, and its time limit is {}", Span(limit.allowed))
        }
    }
}

/// Takes GPUs from a container that goes on running, as `detach --force` does.
fn detach(
    job: &Job,
    breaches: &[Breach],
    manner: &Manner,
    notices: &mut Vec<Notice>,
) -> Result<()> {
    let mut taken = BTreeSet::new();
    for Breach { outcome, reason, .. } in breaches {
        // Two limits may be about the same GPU.
        let mut losses = Vec::new();
        for lease in job.leases().filter(|lease| lease.is_attached()) {
            let mut uuids = outcome.taken_from(lease);
            uuids.retain(|uuid| taken.insert((lease.token(), uuid.clone())));
            if !uuids.is_empty() {
                losses.push((lease, uuids));
            }
        }
        if losses.is_empty() {
            continue;
        }
        let verb = if manner.is_dry_run { "Would detach" } else { "Detaching" };
        let name = job.label();
        manner.announce(&format!("{verb} GPUs from {name} of {}: {reason}.", job.owner().name))?;
        if !manner.is_dry_run {
            let sentence = format!("attached GPUs are being taken back: {reason}");
            notices::tell_containers(losses.iter().map(|(lease, _)| *lease), &sentence);
            for (lease, uuids) in &losses {
                Running::take_back(lease, uuids, reason, manner.config)
                    .with_context(|| format!("{name} keeps its GPUs"))?;
            }
            notices.push(Notice::new(Event::Detached, job, reason, Duration::ZERO));
        }
    }
    Ok(())
}
