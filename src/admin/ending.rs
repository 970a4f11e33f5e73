//! Ending jobs, for `evict` and `enforce`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::notices::{self, Event, Notice};
use super::signals;
use crate::config::Config;
use crate::lease::job::Job;
use crate::lease::ledger::ended::{End, Ending};
use crate::lease::ledger::notes::Note;
use crate::lease::ledger::{Entry, Ledger};
use crate::lease::wait;
use crate::linux::processes;
use crate::logging;
use crate::text::OneLine;

/// How long the kernel may take to end processes that it has been told to kill.
const KILL_PATIENCE: Duration = Duration::from_secs(30);
/// Nothing would come of waiting long for a job whose processes we may not signal.
const POWERLESS_PATIENCE: Duration = Duration::from_secs(2);
/// How long a waiter has to leave by itself, and so to tell its user why.
const WAITER_PATIENCE: Duration = Duration::from_secs(2);

/// A job that is to be ended.
pub struct Verdict<'a> {
    pub job: Job<'a>,
    /// The word for the history.
    pub ending: Ending,
    pub reason: String,
}

/// How verdicts are carried out.
pub struct Manner<'a> {
    pub config: &'a Config,
    pub is_dry_run: bool,
    /// Shows the admin a line.
    pub tell: &'a dyn Fn(&str) -> Result<()>,
}

impl Manner<'_> {
    /// Tells the admin and the system's log.
    pub(super) fn announce(&self, sentence: &str) -> Result<()> {
        let line = OneLine(sentence);
        (self.tell)(&format!("{line}\n"))?;
        // Under systemd our output goes to the journal already.
        if !self.is_dry_run && std::env::var_os("JOURNAL_STREAM").is_none() {
            logging::to_system_log(logging::NOTICE, &format!("rungpu: {line}"));
        }
        Ok(())
    }
}

/// Returns once their GPUs are free, and fails if a job will not end.
pub fn carry_out(ledger: &Ledger, verdicts: &[Verdict], manner: &Manner) -> Result<()> {
    for Verdict { job, reason, .. } in verdicts {
        let verb = if manner.is_dry_run { "Would end" } else { "Ending" };
        manner.announce(&format!("{verb} {} of {}: {reason}.", job.label(), job.owner().name))?;
    }
    if manner.is_dry_run || verdicts.is_empty() {
        return Ok(());
    }
    processes::pidfd(std::process::id()).context("ending a job takes Linux 5.3 or later")?;
    // Otherwise a waiter could start on the GPUs that we free, and then be killed.
    let (waiters, holders): (Vec<_>, Vec<_>) = verdicts.iter().partition(|it| it.job.is_waiting());
    dismiss(ledger, &waiters)?;
    for verdict in &holders {
        give_notice(verdict);
    }
    for lease in holders.iter().flat_map(|verdict| verdict.job.leases()) {
        signals::send(lease, Signal::TERM)?;
    }
    let left = wait_for_end(ledger, verdicts, manner.config.allocator.grace)?;

    let (stuck, ended): (Vec<_>, Vec<_>) =
        verdicts.iter().partition(|it| left.iter().any(|entry| is_lease_of(&it.job, entry)));
    let notice = |it: &&Verdict| Notice::new(Event::Ended, &it.job, &it.reason, Duration::ZERO);
    notices::notify(&manner.config.allocator.notify, &Vec::from_iter(ended.iter().map(notice)));
    ensure!(
        stuck.is_empty(),
        "{} has not ended, and keeps its GPUs: its processes are stuck in the kernel, or belong to \
         another user than its record does",
        Vec::from_iter(stuck.iter().map(|verdict| verdict.job.label())).join(", ")
    );
    Ok(())
}

/// Leaves the reason where the owner, the history and a restart will find it.
fn give_notice(Verdict { job, ending, reason }: &Verdict) {
    for lease in job.leases() {
        End { how: *ending, reason: Some(reason) }.note(lease.token());
        if let Some(container_id) = lease.record().and_then(|record| record.id.as_deref()) {
            Note::Stopped { container_id }.write_for(lease.uid, reason);
        }
    }
    notices::tell_containers(job.leases(), &format!("this job is being ended: {reason}"));
}

/// Has waiters leave the queue. One that does not by itself, being stopped or of an earlier
/// release, gets SIGTERM.
fn dismiss(ledger: &Ledger, waiters: &[&Verdict]) -> Result<()> {
    let mut tokens = Vec::new();
    for Verdict { job, reason, .. } in waiters {
        for token in job.leases().map(Entry::token) {
            Note::Reason(token).write(reason);
            tokens.push(token);
        }
    }
    for &token in &tokens {
        wait::wake(token);
    }
    let began = Instant::now();
    let mut left = ledger.entries(|name| tokens.contains(&name.token))?;
    while !left.is_empty() && began.elapsed() < WAITER_PATIENCE {
        std::thread::sleep(Duration::from_millis(5));
        left = ledger.entries(|name| tokens.contains(&name.token))?;
    }
    for entry in left.iter().filter(|entry| waiters.iter().any(|it| is_lease_of(&it.job, entry))) {
        signals::send(entry, Signal::TERM)?;
    }
    for token in tokens {
        Note::Reason(token).remove();
    }
    Ok(())
}

/// Sends SIGKILL once `grace` is over. Returns the leases that are still there a while later.
fn wait_for_end(ledger: &Ledger, verdicts: &[Verdict], grace: Duration) -> Result<Vec<Entry>> {
    let tokens = Vec::from_iter(verdicts.iter().flat_map(|it| it.job.leases()).map(Entry::token));
    let began = Instant::now();
    let mut first_kill: Option<Instant> = None;
    let mut patience = POWERLESS_PATIENCE;
    loop {
        // Before the look, so that we never give up on what we saw before the time was over.
        let is_time_over = first_kill.is_some_and(|then| then.elapsed() > patience);
        // A `rungpuctl run` writes a new record for the processes that its command leaves behind.
        let mut left = ledger.entries(|name| tokens.contains(&name.token))?;
        left.retain(|entry| verdicts.iter().any(|verdict| is_lease_of(&verdict.job, entry)));
        if left.is_empty() || is_time_over {
            return Ok(left);
        }
        if began.elapsed() >= grace {
            for entry in &left {
                if signals::send(entry, Signal::KILL)? {
                    patience = KILL_PATIENCE;
                }
            }
            first_kill.get_or_insert_with(Instant::now);
        }
        let pause = began.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

fn is_lease_of(job: &Job, entry: &Entry) -> bool {
    job.leases().any(|lease| lease.token() == entry.token() && lease.uid == entry.uid)
}
