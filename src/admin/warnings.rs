//! Warning a job once for each limit that it is near. `/run/rungpu/warned` says which warnings have
//! been given, and is disposable.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::ending::Manner;
use super::notices::{self, Event, Notice};
use crate::lease::job::Job;
use crate::lease::ledger::notes::Note;
use crate::lease::limits::{Limits, Outcome, Source, TimeLimit};
use crate::linux::clock::since_boot;
use crate::linux::{file, user};
use crate::text::{Span, shell_word};

/// A limit that has moved by more than this is another one, and gets another warning.
const TOLERANCE: Duration = Duration::from_secs(1);

/// For each limit that has been warned of, when it runs out on the boot clock.
type Warned = BTreeMap<String, Duration>;

/// A limit that a job has not reached yet.
pub struct Approach<'a> {
    job: Job<'a>,
    /// What tells it from the job's other limits.
    key: String,
    left: Duration,
    /// When it runs out, on the boot clock.
    end: Duration,
    is_ending: bool,
    reason: String,
    /// What the owner can do about it.
    advice: String,
}

impl<'a> Approach<'a> {
    pub fn all_of(job: &Job<'a>, limits: &Limits, idle: Option<Duration>) -> Vec<Self> {
        let new = |what: String, left: Duration, outcome: &Outcome, reason, advice| Self {
            job: job.clone(),
            key: format!("{} {} {what}", job.id(), job.owner().key()),
            left,
            end: since_boot().saturating_add(left),
            is_ending: *outcome == Outcome::End,
            reason,
            advice,
        };
        let mut all: Vec<Self> = Vec::new();
        for limit in &limits.times {
            let what = match &limit.outcome {
                Outcome::End => "time".into(),
                Outcome::Detach { uuids, .. } => uuids.join(","),
            };
            let (reason, advice) = explain(job, limit);
            let approach = new(what, limit.left(), &limit.outcome, reason, advice);
            // Of two limits with one outcome, only the first will ever be reached.
            if all.iter().all(|earlier| earlier.key != approach.key) {
                all.push(approach);
            }
        }
        if let Some((idle, max_idle)) = idle.zip(limits.idle)
            && idle.as_secs() > 0
        {
            let reason = format!(
                "its GPUs have been idle for {}, and max-idle is {}",
                Span(idle),
                Span(max_idle)
            );
            let advice = "any work on them starts that time anew".into();
            let left = max_idle.saturating_sub(idle);
            all.push(new("idle".into(), left, &Outcome::of_whole(job), reason, advice));
        }
        all
    }

    fn sentence(&self) -> String {
        let fate = if self.is_ending { "be ended" } else { "lose attached GPUs" };
        format!("this job will {fate} in {}: {}; {}", Span(self.left), self.reason, self.advice)
    }
}

/// The reason and the advice.
fn explain(job: &Job, limit: &TimeLimit) -> (String, String) {
    let extend = format!("`rungpuctl extend {} --time 8h`", shell_word(job.label()));
    let time_limit = format!("its time limit is {}", Span(limit.allowed));
    let is_users_own = job.leases().any(|lease| lease.uid != 0);
    match &limit.source {
        Source::Asked if is_users_own => (time_limit, format!("{extend} gives it more time")),
        Source::Asked | Source::Quota => (time_limit, format!("your admin can run {extend}")),
        Source::Root => {
            ("the time that root gave it runs out".into(), format!("your admin can run {extend}"))
        }
        Source::Booking { owner } => {
            (format!("its GPU is booked for {owner} from then on"), "save your work".into())
        }
    }
}

/// Warns of those that are nearer than `warn-before`, and returns what `notify` is to be told.
pub fn warn(approaches: Vec<Approach>, manner: &Manner) -> Result<Vec<Notice>> {
    let Some(warn_before) = manner.config.allocator.warn_before else { return Ok(Vec::new()) };
    let before: Warned = serde_json::from_slice(&file::read(path(), 4 << 20).unwrap_or_default())
        .unwrap_or_default();
    let mut warned = Warned::new();
    let mut notices = Vec::new();
    for approach in approaches.into_iter().filter(|approach| approach.left < warn_before) {
        let Approach { job, key, end, left, reason, .. } = &approach;
        if let Some(&then) = before.get(key).filter(|then| end.abs_diff(**then) <= TOLERANCE) {
            warned.insert(key.clone(), then);
            continue;
        }
        let verb = if manner.is_dry_run { "Would warn" } else { "Warning" };
        let whose = format!("{} of {}", job.label(), job.owner().name);
        manner.announce(&format!("{verb} {whose}, which has {} left: {reason}.", Span(*left)))?;
        if manner.is_dry_run {
            continue;
        }
        let sentence = approach.sentence();
        for run in job.leases().filter(|lease| lease.is_run()) {
            Note::Warning(run.token()).write(&sentence);
        }
        notices::tell_containers(job.leases(), &sentence);
        notices.push(Notice::new(Event::Warning, job, reason, *left));
        warned.insert(key.clone(), *end);
    }
    if !manner.is_dry_run
        && warned != before
        && let Err(error) = file::replace(&path(), &serde_json::to_vec(&warned)?, None)
    {
        log::warn!(
            "cannot write {}, so these warnings will be given again: {error}",
            path().display()
        );
    }
    Ok(notices)
}

fn path() -> PathBuf {
    Path::new(user::RUN_DIR).join("warned")
}
