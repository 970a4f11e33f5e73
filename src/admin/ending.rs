//! Ending jobs, for `evict` and `enforce`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rungpu_linux::processes::{self};
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::logging;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::share::lease::ledger::notes::Note;
use rungpu_runtime::share::lease::ledger::{Entry, Ledger};
use rungpu_runtime::share::lease::wait;
use rungpu_runtime::text::OneLine;

use super::notices;
use super::outbox::{Event, Outbox};
use super::signals::{self, Force};

/// How long the kernel may take to end processes that it has been told to kill.
pub(super) const KILL_PATIENCE: Duration = Duration::from_secs(30);
/// Nothing would come of waiting long for a job whose processes we may not signal.
const POWERLESS_PATIENCE: Duration = Duration::from_secs(2);
/// How long a waiter has to leave by itself, and so to tell its user why.
const WAITER_PATIENCE: Duration = Duration::from_secs(2);
/// How long a `rungpuctl run` has to end by itself once its command has been killed.
const RUN_PATIENCE: Duration = Duration::from_millis(1500);

/// A job that is to be ended.
pub struct Verdict<'a> {
    pub job: Job<'a>,
    /// The word for the history.
    pub ending: Ending,
    pub reason: String,
}

/// The command that warns and ends jobs: its config, and where it reports.
pub struct Enforcer<'a> {
    pub loaded: &'a Loaded,
    pub is_dry_run: bool,
    /// Shows the admin a line.
    pub tell: &'a dyn Fn(&str) -> Result<()>,
}

/// Jobs that have had their SIGTERM.
pub struct Grace<'a> {
    ledger: &'a Ledger,
    verdicts: Vec<Verdict<'a>>,
    began: Instant,
    length: Duration,
    /// Says for each verdict whether it still stands.
    review: Review<'a>,
}

pub type Review<'a> = &'a dyn Fn(&[Verdict]) -> Vec<bool>;

impl Enforcer<'_> {
    pub fn config(&self) -> &Config {
        self.loaded.lenient()
    }

    /// Tells the admin and the system's log. The work goes on even if nobody can be told.
    pub(super) fn announce(&self, sentence: &str) {
        let line = OneLine(sentence);
        let is_shown = (self.tell)(&format!("{line}\n")).is_ok();
        // Under systemd our output goes to the journal already.
        let is_logged = is_shown && std::env::var_os("JOURNAL_STREAM").is_some();
        if !self.is_dry_run && !is_logged {
            logging::to_system_log(logging::NOTICE, &format!("rungpu: {line}"));
        }
    }

    fn announce_ending(&self, Verdict { job, reason, .. }: &Verdict) {
        let verb = if self.is_dry_run { "Would end" } else { "Ending" };
        self.announce(&format!("{verb} {} of {}: {reason}.", job.label(), job.owner().name));
    }
}

/// Ends jobs on a person's word. Returns once their GPUs are free, and fails if one will not end.
pub fn carry_out(
    ledger: &Ledger,
    verdicts: Vec<Verdict>,
    enforcer: &Enforcer,
    outbox: &mut Outbox,
) -> Result<()> {
    let all_stand = |verdicts: &[Verdict]| vec![true; verdicts.len()];
    Grace::begin(ledger, verdicts, enforcer, outbox, &all_stand)?.wait(&mut || outbox.go_on())
}

impl<'a> Grace<'a> {
    pub fn begin(
        ledger: &'a Ledger,
        verdicts: Vec<Verdict<'a>>,
        enforcer: &Enforcer,
        outbox: &mut Outbox,
        review: Review<'a>,
    ) -> Result<Self> {
        let length = enforcer.config().allocator.grace;
        let mut grace = Self { ledger, verdicts, began: Instant::now(), length, review };
        if enforcer.is_dry_run || grace.verdicts.is_empty() {
            for verdict in std::mem::take(&mut grace.verdicts) {
                enforcer.announce_ending(&verdict);
            }
            return Ok(grace);
        }
        processes::pidfd(std::process::id()).context("ending a job takes Linux 5.3 or later")?;
        // `extend` writes its extension and then looks for the mark. We do it the other way round,
        // so at least one sees the other.
        for verdict in grace.verdicts.iter().filter(|verdict| !verdict.job.is_waiting()) {
            notices::mark_as_ours_to_end(&verdict.job);
        }
        grace.review();
        for verdict in &grace.verdicts {
            enforcer.announce_ending(verdict);
        }

        // Otherwise a waiter could start on the GPUs that we free, and then be killed.
        let (waiters, holders): (Vec<_>, Vec<_>) =
            grace.verdicts.iter().partition(|verdict| verdict.job.is_waiting());
        dismiss(ledger, &waiters)?;
        for Verdict { job, ending, reason } in &holders {
            notices::give_notice(job, *ending, reason);
        }
        for Verdict { job, reason, .. } in &grace.verdicts {
            outbox.post(Event::Ended, job, "", reason, Duration::ZERO);
        }
        for lease in holders.iter().flat_map(|verdict| verdict.job.leases()) {
            signals::send(lease, Force::Terminate)?;
        }
        grace.began = Instant::now();
        Ok(grace)
    }

    /// Sends SIGKILL once the grace is over, and fails if a job is still there a while later.
    pub fn wait(mut self, meanwhile: &mut dyn FnMut()) -> Result<()> {
        let mut first_kill: Option<Instant> = None;
        let mut patience = POWERLESS_PATIENCE;
        while !self.verdicts.is_empty() {
            // Before the look, so that we never give up on what we saw before the time was over.
            let since_kill = first_kill.map(|then| then.elapsed()).unwrap_or_default();
            let mut left = self.leases_left()?;
            self.verdicts.retain(|it| left.iter().any(|entry| is_lease_of(&it.job, entry)));
            if left.is_empty() {
                break;
            }
            ensure!(
                since_kill <= patience,
                "{} has not ended, and keeps its GPUs: its processes are stuck in the kernel, or \
                 belong to another user than its record does",
                Vec::from_iter(self.verdicts.iter().map(|it| it.job.label())).join(", ")
            );
            if first_kill.is_none() && self.began.elapsed() >= self.length {
                self.review();
                left = self.leases_left()?;
                first_kill = Some(Instant::now());
            }
            if first_kill.is_some() {
                let force = if since_kill < RUN_PATIENCE { Force::Kill } else { Force::KillRunToo };
                for entry in &left {
                    if signals::send(entry, force)? {
                        patience = KILL_PATIENCE;
                    }
                }
            }
            meanwhile();
            let pause = self.began.elapsed() / 8;
            std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
        }
        Ok(())
    }

    /// Lets those jobs go whose verdicts no longer stand.
    fn review(&mut self) {
        let stands = (self.review)(&self.verdicts);
        for (verdict, stands) in std::mem::take(&mut self.verdicts).into_iter().zip(stands) {
            if stands {
                self.verdicts.push(verdict);
            } else {
                notices::withdraw_notice(&verdict.job);
                notices::unmark(&verdict.job);
            }
        }
    }

    /// A `rungpuctl run` writes a new record for the processes that its command leaves behind.
    fn leases_left(&self) -> Result<Vec<Entry>> {
        let leases = self.verdicts.iter().flat_map(|verdict| verdict.job.leases());
        let tokens = Vec::from_iter(leases.map(Entry::token));
        let mut left = self.ledger.entries(|name| tokens.contains(&name.token))?;
        left.retain(|entry| self.verdicts.iter().any(|verdict| is_lease_of(&verdict.job, entry)));
        Ok(left)
    }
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
        signals::send(entry, Force::Terminate)?;
    }
    for token in tokens {
        Note::Reason(token).remove();
    }
    Ok(())
}

fn is_lease_of(job: &Job, entry: &Entry) -> bool {
    job.leases().any(|lease| lease.token() == entry.token() && lease.uid == entry.uid)
}
