//! Acting on the limits: ending or detaching the jobs that a look finds past one.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rungpu_linux::user;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::share::history;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::share::lease::ledger::watch::Watch;
use rungpu_runtime::share::lease::ledger::{Ledger, restrictions};
use rungpu_runtime::share::lease::limits::{Limit, Limiter, Outcome, Source, TIMER_PERIOD};
use rungpu_runtime::share::lease::rules::deadline::Action;
use rungpu_runtime::state::Lock;

use super::activity::Activity;
use super::ending::{Enforcer, Grace, Verdict};
use super::looking::{self, Breach, Holders};
use super::outbox::{Event, Outbox};
use super::{notices, wording};
use crate::fence;
use crate::ways::attach::Running;

pub fn enforce(enforcer: &Enforcer) -> Result<()> {
    if enforcer.is_dry_run {
        enforcer.loaded.strict()?;
        let ledger = Ledger::open_to_read()?;
        return apply_limits(&ledger, enforcer, &mut Outbox::new(enforcer.loaded, &ledger), None);
    }
    ensure!(user::is_admin(), "only root can enforce the limits; use sudo, or --dry-run");
    let ledger = Ledger::open()?;
    let mut outbox = Outbox::new(enforcer.loaded, &ledger);
    let applied = Lock::Enforce.take().and_then(|lock| {
        if let Err(error) = enforcer.loaded.strict() {
            note_broken_config();
            return Err(error);
        }
        outbox.take_up_the_rest();
        apply_limits(&ledger, enforcer, &mut outbox, Some(lock))
    });
    update_fence();
    // A broken config must not keep the history from being written.
    history::collect_if_root(&ledger);
    outbox.finish();
    applied
}

/// The config is read anew, since the admin may have put the fence up during a job's grace.
fn update_fence() {
    if let Err(error) = fence::update(&Loaded::read()) {
        log::warn!("cannot bring the fence up to date: {error:#}");
    }
}

fn note_broken_config() {
    let mut watch = Watch::read();
    watch.was_config_broken = true;
    if let Err(error) = watch.save() {
        log::warn!("{error:#}");
    }
}

fn apply_limits(
    ledger: &Ledger,
    enforcer: &Enforcer,
    outbox: &mut Outbox,
    lock: Option<File>,
) -> Result<()> {
    let holders = Holders::read(ledger, enforcer, outbox)?;
    let breaches = holders.look(enforcer, outbox);
    outbox.go_on();

    // A fault with one job must not keep the others from being dealt with.
    let mut outcomes = Vec::new();
    let mut verdicts = Vec::new();
    for Breach { job, limits } in breaches {
        match limits.iter().find(|limit| limit.outcome == Outcome::End) {
            Some(limit) => {
                verdicts.push(Verdict {
                    job,
                    ending: ending_at(limit),
                    reason: wording::reached(limit),
                });
            }
            None if enforcer.is_dry_run => outcomes.push(detach(&job, &limits, enforcer, outbox)),
            None => {
                notices::mark_as_ours_to_end(&job);
                let limits = passed_now(&[&job]).pop().unwrap_or_default();
                outcomes.push(detach(&job, &limits, enforcer, outbox));
                notices::unmark(&job);
            }
        }
    }
    let grace = Grace::begin(ledger, verdicts, enforcer, outbox, &review);
    drop(lock);
    let mut last_look = Instant::now();
    let mut meanwhile = || {
        // The timer starts no other run while this one lasts, and a grace may be long.
        if last_look.elapsed() >= TIMER_PERIOD {
            last_look = Instant::now();
            if let Err(error) = only_warn(ledger, enforcer, outbox) {
                log::warn!("{error:#}");
            }
            update_fence();
        }
        outbox.go_on();
    };
    outcomes.push(grace.and_then(|grace| grace.wait(&mut meanwhile)));
    outcomes.into_iter().collect()
}

fn only_warn(ledger: &Ledger, enforcer: &Enforcer, outbox: &mut Outbox) -> Result<()> {
    let _lock = Lock::Enforce.take()?;
    let loaded = Loaded::read();
    loaded.strict()?;
    let enforcer = Enforcer { loaded: &loaded, ..*enforcer };
    Holders::read(ledger, &enforcer, outbox)?.look(&enforcer, outbox);
    Ok(())
}

fn ending_at(limit: &Limit) -> Ending {
    match limit.source {
        Source::Booking { .. } => Ending::Booked,
        Source::MaxIdle => Ending::MaxIdle,
        Source::Asked | Source::MaxTime | Source::Root => Ending::MaxTime,
    }
}

fn review(verdicts: &[Verdict]) -> Vec<bool> {
    let jobs = Vec::from_iter(verdicts.iter().map(|verdict| &verdict.job));
    let ends_it = |limits: Vec<Limit>| limits.iter().any(|limit| limit.outcome == Outcome::End);
    passed_now(&jobs).into_iter().map(ends_it).collect()
}

/// The limits that each job is past, with everything read afresh.
fn passed_now(jobs: &[&Job]) -> Vec<Vec<Limit>> {
    let loaded = Loaded::read();
    if loaded.error().is_some() {
        return vec![Vec::new(); jobs.len()];
    }
    let restrictions = restrictions::read().unwrap_or_default();
    let limiter = Limiter::new(loaded.lenient(), &restrictions);
    let activity = Activity::read();
    let passed = |job: &&Job| {
        let mut limits = looking::limits_of(job, &limiter, &activity);
        limits.retain(|limit| limit.action == Action::End);
        limits
    };
    jobs.iter().map(passed).collect()
}

/// Takes GPUs from a container that goes on running, as `detach --force` does.
fn detach(job: &Job, limits: &[Limit], enforcer: &Enforcer, outbox: &mut Outbox) -> Result<()> {
    let mut taken = BTreeSet::new();
    for limit in limits.iter().filter(|limit| limit.outcome != Outcome::End) {
        // Two limits may be about the same GPU.
        let mut losses = Vec::new();
        for lease in job.leases().filter(|lease| lease.is_attached()) {
            let mut uuids = limit.outcome.taken_from(lease);
            uuids.retain(|uuid| taken.insert((lease.token(), uuid.clone())));
            if !uuids.is_empty() {
                losses.push((lease, uuids));
            }
        }
        if losses.is_empty() {
            continue;
        }
        let verb = if enforcer.is_dry_run { "Would detach" } else { "Detaching" };
        let name = job.label();
        let reason = wording::reached(limit);
        enforcer.announce(&format!("{verb} GPUs from {name} of {}: {reason}.", job.owner().name));
        if !enforcer.is_dry_run {
            let sentence = format!("attached GPUs are being taken back: {reason}");
            notices::tell_containers(losses.iter().map(|(lease, _)| *lease), &sentence);
            for (lease, uuids) in &losses {
                Running::take_back(lease, uuids, &reason, enforcer.config())
                    .with_context(|| format!("{name} keeps its GPUs"))?;
            }
            outbox.post(
                Event::Detached,
                job,
                &format!("{} {}", limit.lease, limit.subject),
                &reason,
                Duration::ZERO,
            );
        }
    }
    Ok(())
}
