//! One look of `enforce` at the running jobs: it notes their quotas, warns those that are near a
//! limit, and finds those that are past one.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use rungpu_linux::user::Lookup;
use rungpu_runtime::config::Config;
use rungpu_runtime::oci::bundle::Bundle;
use rungpu_runtime::oci::engine::restarts;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::extensions::{self, Extension};
use rungpu_runtime::share::lease::ledger::watch::{Warning, Watch};
use rungpu_runtime::share::lease::ledger::{Entry, Ledger, restrictions};
use rungpu_runtime::share::lease::limits::{Limit, Limiter, Outcome};
use rungpu_runtime::share::lease::rules::Restrictions;
use rungpu_runtime::share::lease::rules::deadline::Action;
use rungpu_runtime::text::Span;

use super::activity::Activity;
use super::ending::Enforcer;
use super::outbox::{Event, Outbox};
use super::outside::{self, Sample};
use super::{notices, wording};

/// The holders, and how long they have been idle.
pub struct Holders {
    entries: Vec<Entry>,
    activity: Activity,
    services: BTreeSet<String>,
    /// Those that there were before the holders were read, so that none is of a newer job.
    extensions: Vec<Extension>,
}

/// A job, and the limits that it is past.
pub struct Breach<'a> {
    pub job: Job<'a>,
    pub limits: Vec<Limit>,
}

impl Holders {
    pub fn read(ledger: &Ledger, enforcer: &Enforcer, outbox: &mut Outbox) -> Result<Self> {
        let config = enforcer.config();
        let extensions = extensions::read_all();
        let seen = Watch::read().quotas;
        let has_idle_limit = |lease: &Entry| {
            let had_one =
                seen.get(&lease.key()).is_some_and(|quota| quota.idle.allowed().is_some());
            had_one || lease.allowance(config).idle.is_some()
        };
        let before = holders(ledger)?;
        let needs_activity = before.iter().any(has_idle_limit);
        let takes_in_outsiders = !enforcer.is_dry_run && outside::may_have_news(&before, config);

        // Asking the driver starts the GPUs, so it is done only if something depends on the answer.
        let asks_driver = needs_activity || takes_in_outsiders;
        let sample = if asks_driver { sample(config, needs_activity) } else { None };
        // The driver may have taken seconds.
        let mut entries = if asks_driver { holders(ledger)? } else { before };
        if let Some(sample) = sample.as_ref().filter(|_| takes_in_outsiders) {
            if let Err(error) =
                outside::take_in(sample, &job::jobs(&entries), ledger, enforcer, outbox)
            {
                log::warn!("not all that compute without a lease are recorded: {error:#}");
            }
            entries = holders(ledger)?;
        }
        if !entries.iter().any(has_idle_limit) {
            return Ok(Self {
                entries,
                activity: Activity::default(),
                services: BTreeSet::new(),
                extensions,
            });
        }
        let activity = match &sample {
            Some(Sample { host, at }) => {
                Activity::read().with_sample(&job::jobs(&entries), host, *at)
            }
            None => Activity::default(),
        };
        if !enforcer.is_dry_run {
            activity.save();
        }
        let services = entries.iter().filter(|lease| is_service(lease)).map(Entry::key).collect();
        Ok(Self { entries, activity, services, extensions })
    }

    /// Gives the warnings that are due, and returns the jobs that are past a limit.
    pub fn look(&self, enforcer: &Enforcer, outbox: &mut Outbox) -> Vec<Breach<'_>> {
        let restrictions = restrictions::read().unwrap_or_else(|error| {
            log::warn!("no job is ended for a booking: {error:#}");
            Restrictions::default()
        });
        let mut limiter = Limiter::new(enforcer.config(), &restrictions);
        let before = limiter.watch.clone();
        limiter.watch.services = self.services.clone();
        let jobs = job::jobs(&self.entries);
        let mut watch = seen_by(&limiter, &jobs);

        let mut breaches = Vec::new();
        for job in jobs.iter().cloned() {
            let limits = limits_of(&job, &limiter, &self.activity);
            let passed =
                Vec::from_iter(limits.iter().filter(|it| it.action == Action::End).cloned());
            let is_at_its_end = passed.iter().any(|limit| limit.outcome == Outcome::End);
            let is_being_ended = notices::is_being_ended(&job);
            let may_warn = !is_at_its_end && !is_being_ended;
            let listener = may_warn.then_some(&mut *outbox);
            for (limit, warning) in warn(&job, &limits, enforcer, listener) {
                let of_lease = watch.warnings.entry(limit.lease.clone()).or_default();
                of_lease.entry(limit.subject.clone()).or_insert(warning);
            }
            if !passed.is_empty() && !is_being_ended {
                breaches.push(Breach { job, limits: passed });
            }
        }
        if !enforcer.is_dry_run {
            extensions::tidy(&self.extensions, &Vec::from_iter(jobs.iter().map(Job::id)));
            if watch != before
                && let Err(error) = watch.save()
            {
                log::warn!("these warnings do not count, and will be given again: {error:#}");
            }
        }
        breaches
    }
}

/// All of a job's limits, the one on its idle time included.
pub fn limits_of(job: &Job, limiter: &Limiter, activity: &Activity) -> Vec<Limit> {
    let mut limits = limiter.limits_of(job).times;
    let idle = activity.idle_since(job).and_then(|since| limiter.idle_limit(job, since));
    // One sample does not show that it is idle.
    limits.extend(idle.filter(|limit| limit.used >= Duration::from_secs(1)));
    limits
}

fn holders(ledger: &Ledger) -> Result<Vec<Entry>> {
    let mut entries = ledger.everyone()?;
    entries.retain(|entry| !entry.is_waiting());
    Ok(entries)
}

fn sample(config: &Config, needs_activity: bool) -> Option<Sample> {
    match Sample::take(config) {
        Ok(sample) => return Some(sample),
        Err(error) if needs_activity => {
            log::warn!("cannot tell which GPUs are idle, so no job is ended for that: {error:#}")
        }
        // Otherwise a host whose driver is not yet installed would hear of it every minute.
        Err(error) => log::debug!("{error:#}"),
    }
    None
}

/// A member could name any bundle, so only root's records count.
fn is_service(lease: &Entry) -> bool {
    let container = || {
        let record = lease.record().filter(|_| lease.uid == 0)?;
        let origin = record.terms.origin.as_ref()?;
        Bundle::open(&origin.bundle, &origin.spec).ok()?.container(record.id.as_ref()?).ok()
    };
    container().is_some_and(|container| restarts::is_to_run_for_good(&container))
}

/// What is to be remembered of these jobs, apart from their warnings.
fn seen_by(limiter: &Limiter, jobs: &[Job]) -> Watch {
    let mut watch = Watch::default();
    watch.services = limiter.watch.services.clone();
    watch.trespasses = limiter.watch.trespasses.clone();
    let mut doubts = BTreeSet::new();
    for job in jobs {
        for lease in job.leases() {
            watch.quotas.insert(lease.key(), limiter.quota_of(job, lease));
            doubts.extend(limiter.doubt_about(lease));
            let lookups = limiter.lookups_for(lease).into_iter();
            let found = lookups.filter(|(_, lookup)| *lookup == Lookup::Found);
            watch.found_names.extend(found.map(|(name, _)| name));
        }
    }
    // A name is remembered through an outage, even one that no job depends on meanwhile.
    if !doubts.is_empty() {
        watch.found_names.extend(limiter.watch.found_names.iter().cloned());
    }
    for name in doubts {
        log::warn!(
            "cannot look up {name}, so no quota that depends on it ends a job; if it is gone for \
             good, take it out of the config or evict its jobs"
        );
    }
    watch
}

/// Returns the warnings that stand. With an outbox, it first gives those that are due.
fn warn<'a>(
    job: &Job,
    limits: &'a [Limit],
    enforcer: &Enforcer,
    mut outbox: Option<&mut Outbox>,
) -> Vec<(&'a Limit, Warning)> {
    let mut warnings = Vec::new();
    for (index, limit) in limits.iter().enumerate() {
        warnings.extend(limit.warning.clone().map(|warning| (limit, warning)));
        let (Action::Warn(warned), Some(outbox)) = (limit.action, &mut outbox) else { continue };
        let reason = wording::approaching(limit);
        let text = format!("{reason}; {}", wording::advice(job, limit));
        if let Some(earlier) = limits.iter().take(index).find(|earlier| earlier.forestalls(limit)) {
            // The leases of a job are under one quota, and one warning of it does for them all.
            if earlier.deadline.is_quotas && limit.deadline.is_quotas {
                warnings.push((limit, Warning { warned, text }));
            }
            continue;
        }
        let left = Span(limit.left);
        let verb = if enforcer.is_dry_run { "Would warn" } else { "Warning" };
        let whose = format!("{} of {}", job.label(), job.owner().name);
        enforcer.announce(&format!("{verb} {whose}, which has {left} left: {reason}."));
        if !enforcer.is_dry_run {
            notices::warn(
                job,
                &format!("this job will {} in {left}: {text}", wording::fate(limit)),
            );
            outbox.post(Event::Warning, job, &limit.subject, &reason, limit.left);
            warnings.push((limit, Warning { warned, text }));
        }
    }
    warnings
}
