//! Ending the jobs that a person names.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rungpu_linux::{processes, user};
use rungpu_runtime::config::Config;
use rungpu_runtime::fence::{self, Openings, Question};
use rungpu_runtime::share::history;
use rungpu_runtime::share::lease;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::share::lease::ledger::{Entry, Ledger, Record};
use rungpu_runtime::share::lease::naming::Match;
use rungpu_runtime::state::Lock;
use rungpu_runtime::text::Quoted;

use super::choosing::{self, is_callers};
use super::ending::{self, Enforcer, Verdict};
use super::outbox::Outbox;
use super::outside::{self, Sample};

/// Which jobs to end. It has a name or a pid, an owner, or both.
pub struct Eviction<'a> {
    pub name: Option<&'a str>,
    /// One of the job's processes.
    pub pid: Option<u32>,
    pub owner: Option<&'a str>,
    /// Whether every job of that name is meant, and not only one.
    pub takes_all: bool,
    pub reason: Option<&'a str>,
}

pub fn evict(eviction: &Eviction, enforcer: &Enforcer) -> Result<()> {
    let ledger = Ledger::open()?;
    let mut outbox = Outbox::new(enforcer.loaded, &ledger);
    let evicted = eviction.carry_out(&ledger, enforcer, &mut outbox);
    if !enforcer.is_dry_run
        && !Openings::read().leases.is_empty()
        && let Err(error) = fence::ask::<()>(&Question::Update, Duration::ZERO)
    {
        log::warn!("cannot bring the fence up to date: {error:#}");
    }
    history::collect_if_root(&ledger);
    outbox.finish();
    evicted
}

impl Eviction<'_> {
    fn carry_out(&self, ledger: &Ledger, enforcer: &Enforcer, outbox: &mut Outbox) -> Result<()> {
        let began = Instant::now();
        let unwritten = self.take_in_outsiders(ledger, enforcer).unwrap_or_else(|error| {
            log::warn!("cannot tell who has begun to compute without a lease: {error:#}");
            Vec::new()
        });
        let mut entries = ledger.everyone()?;
        entries.extend(unwritten);
        let chosen = self.choose(job::jobs(&entries), enforcer.config())?;
        let waiters = chosen.iter().filter(|job| job.is_waiting() && !job.is_notebook());
        let waiters = Vec::from_iter(waiters.map(|job| (job.short_id(), job.owner().key())));
        self.end(ledger, chosen, enforcer, outbox)?;
        if enforcer.is_dry_run {
            return Ok(());
        }

        // A waiter that is granted meanwhile has another record, and one look can miss both.
        let was_meant = |job: &Job| {
            let is_one_of_all = self.takes_all
                && self.owner.is_none_or(|owner| job.owner().is_called(owner))
                && self.name.is_none_or(|name| job.matches(name) == Some(Match::Whole))
                && has_been_there_for(job, began.elapsed());
            is_callers(job)
                && (is_one_of_all || waiters.contains(&(job.short_id(), job.owner().key())))
        };
        let mut empty_looks = 0;
        while empty_looks < 2 {
            let entries = ledger.everyone()?;
            let mut left = job::jobs(&entries);
            left.retain(was_meant);
            empty_looks = if left.is_empty() { empty_looks + 1 } else { 0 };
            self.end(ledger, left, enforcer, outbox)?;
        }
        Ok(())
    }

    /// Those that have begun since `enforce` last looked have no record yet. A dry run writes none, and
    /// returns them instead.
    fn take_in_outsiders(&self, ledger: &Ledger, enforcer: &Enforcer) -> Result<Vec<Entry>> {
        let config = enforcer.config();
        // An outside job is named like `python[4242]`. Other names need not wait for the driver.
        let may_mean_one = self.name.is_none_or(|name| name.ends_with(']'));
        if !user::is_admin()
            || !may_mean_one
            || !outside::may_have_news(&ledger.everyone()?, config)
        {
            return Ok(Vec::new());
        }
        if enforcer.is_dry_run {
            return outside::unrecorded(&Sample::take(config)?, ledger);
        }
        let _lock = Lock::Enforce.take()?;
        outside::record(&Sample::take(config)?, ledger)?;
        Ok(Vec::new())
    }

    fn end(
        &self,
        ledger: &Ledger,
        jobs: Vec<Job>,
        enforcer: &Enforcer,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let mut reason = format!("{} has evicted it", lease::who_asks());
        if let Some(why) = self.reason {
            reason += &format!(" ({why})");
        }
        let verdict = |job| Verdict { job, ending: Ending::Evicted, reason: reason.clone() };
        let mut verdicts = Vec::from_iter(jobs.into_iter().map(verdict));
        verdicts.sort_by_key(|verdict| !verdict.job.is_waiting());
        ending::carry_out(ledger, verdicts, enforcer, outbox)
    }

    fn choose<'j>(&self, mut jobs: Vec<Job<'j>>, config: &Config) -> Result<Vec<Job<'j>>> {
        if let Some(owner) = self.owner {
            jobs.retain(|job| job.owner().is_called(owner));
            if !user::is_admin() && self.name.is_none() {
                for job in jobs.extract_if(.., |job| job.is_outside()) {
                    log::warn!("{} has no lease, so it goes on; end it with `kill`", job.label());
                }
            }
            ensure!(!jobs.is_empty(), "{} has no job (see `rungpuctl status`)", Quoted(owner));
        }
        if let Some(pid) = self.pid {
            jobs.retain(|job| job.includes(pid));
            // A process that a job has started may have become a job by itself.
            let distance = |job: &Job| {
                processes::lineage(pid).position(|pid| {
                    job.records().any(|it| it.life.living().iter().any(|(own, _)| *own == pid))
                })
            };
            let nearest = jobs.into_iter().min_by_key(|job| distance(job).unwrap_or(usize::MAX));
            jobs = vec![nearest.with_context(|| format!("process {pid} is no part of a job, and occupies no GPU (see `rungpuctl status`)"))?];
        }
        if let Some(name) = self.name {
            jobs = choosing::named(&jobs, name, config)?;
            if !self.takes_all {
                // A container and the `attach` that waits for it have one name. The wait goes first.
                let all = jobs.clone();
                jobs.retain(|job| !all.iter().any(|attach| attach.waits_to_attach_to(job)));
                jobs = vec![choosing::only_one(jobs, name, ", or --all to end them all")?];
            }
        }
        for job in &jobs {
            let name = Quoted(job.label());
            ensure!(
                is_callers(job),
                "you did not start {name} as yourself, so only root can evict it"
            );
            ensure!(
                job.main().record.is_ok(),
                "the record {} is damaged; `rungpuctl doctor` says what to do",
                job.main().path()
            );
        }
        Ok(jobs)
    }
}

/// Whether it has waited and run for that long. A script that goes on starting jobs would otherwise
/// keep us going for ever.
fn has_been_there_for(job: &Job, time: Duration) -> bool {
    // The wait is stored in whole seconds.
    let waited = |record: &Record| Duration::from_secs(record.terms.waited.saturating_add(1));
    job.records().any(|record| record.age().saturating_add(waited(record)) >= time)
}
