//! Jobs, and ending them. A job is a lease together with those of the containers that have joined it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::history::{self, Ending};
use super::ledger::Ledger;
use super::survey::{self, Entry};
use crate::config::{Config, Limits};
use crate::linux::processes;
use crate::linux::sys::child;
use crate::request::Hold;

/// How long the kernel may take to end processes that it has been told to kill.
const KILL_PATIENCE: Duration = Duration::from_secs(30);

pub struct Job<'a> {
    first: &'a Entry,
    others: Vec<&'a Entry>,
}

/// A record cannot make itself part of another owner's job.
pub fn jobs<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Job<'a>> {
    let (mut jobs, mut places) = (Vec::<Job>::new(), BTreeMap::new());
    for entry in entries {
        let place = *places.entry((entry.job(), entry.owner.key())).or_insert(jobs.len());
        match jobs.get_mut(place) {
            Some(job) => job.others.push(entry),
            None => jobs.push(Job { first: entry, others: Vec::new() }),
        }
    }
    jobs
}

impl<'a> Job<'a> {
    pub fn parts(&self) -> impl Iterator<Item = &'a Entry> {
        [self.first].into_iter().chain(self.others.iter().copied())
    }

    /// The part that people know it by: the container, if it has one.
    pub fn main(&self) -> &'a Entry {
        self.parts().find(|part| part.job() != part.token()).unwrap_or(self.first)
    }

    /// The limits on its time and on its idle time. The quota is the config's of today.
    pub fn limits(&self, config: &Config) -> Limits {
        let (main, record) = (self.main(), self.main().record());
        let counts = record.is_some_and(|record| record.weight() > 0);
        let quota = if counts { main.owner.limits(config) } else { Limits::default() };
        let asked = record.and_then(|record| record.terms().time).map(Duration::from_secs);
        let idle = quota.idle.filter(|_| main.hold() != Hold::Monitor);
        Limits { time: asked.into_iter().chain(quota.time).min(), idle, ..quota }
    }
}

/// The jobs that a person may mean by `name`: those with that name, or else with an id or a token
/// that begins so.
pub fn named<'a>(entries: &'a [Entry], name: &str) -> Vec<Job<'a>> {
    let has_id = |entry: &Entry| {
        let mut ids = entry.record.iter().flat_map(|record| &record.id);
        !name.is_empty() && ids.any(|id| id.starts_with(name)) || entry.token().to_string() == name
    };
    let is_exact = entries.iter().any(|entry| entry.label() == name);
    let matches = |entry: &Entry| if is_exact { entry.label() == name } else { has_id(entry) };
    // What was attached to a container is a job of its own in the history, but not to a person.
    let mut found: Vec<Job> = Vec::new();
    for job in jobs(entries).into_iter().filter(|job| job.parts().any(matches)) {
        let life = |job: &Job<'a>| Some((job.main().uid, &job.main().record()?.life));
        let is_same = |other: &&mut Job<'a>| {
            life(other).zip(life(&job)).is_some_and(|(a, b)| a.0 == b.0 && a.1.is_same_as(b.1))
        };
        match found.iter_mut().find(is_same) {
            Some(earlier) => earlier.others.extend(job.parts()),
            None => found.push(job),
        }
    }
    found
}

/// Sends SIGTERM, and SIGKILL after `grace`. Returns the jobs that are still there a while later.
///
/// The history gets the word that comes with each job as the way in which it ended.
pub fn end<'j, 'a>(
    ledger: &Ledger,
    jobs: &[(&'j Job<'a>, Ending)],
    grace: Duration,
) -> Result<Vec<&'j Job<'a>>> {
    processes::pidfd(std::process::id()).context("ending a job takes Linux 5.3 or later")?;
    for (job, ending) in jobs {
        job.parts().for_each(|part| history::note_ending(part.token(), *ending));
        job.parts().try_for_each(|part| signal(part, Signal::TERM).map(drop))?;
    }
    let began = Instant::now();
    loop {
        // A `rungpuctl run` writes a new record for the processes that its command leaves behind.
        let is_part_of = |entry: &Entry, job: &Job| {
            job.parts().any(|part| (part.token(), part.uid) == (entry.token(), entry.uid))
        };
        let names = ledger.list()?.into_iter().filter(|name| {
            jobs.iter().any(|(job, _)| job.parts().any(|part| part.token() == name.token))
        });
        let mut left = Vec::from_iter(names.filter_map(|name| survey::examine(ledger, name)));
        left.retain(|entry| jobs.iter().any(|(job, _)| is_part_of(entry, job)));
        let mut has_killed = false;
        for entry in left.iter().filter(|_| began.elapsed() >= grace) {
            has_killed |= signal(entry, Signal::KILL)?;
        }
        // Nothing would come of waiting long for a job whose processes we may not signal.
        let patience = if has_killed { KILL_PATIENCE } else { Duration::from_secs(2) };
        if left.is_empty() || began.elapsed() > grace.saturating_add(patience) {
            let is_left = |job: &&Job| left.iter().any(|entry| is_part_of(entry, job));
            return Ok(jobs.iter().map(|(job, _)| *job).filter(is_left).collect());
        }
        let pause = began.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// Says whether any process got the signal.
///
/// A member of the group can write any pid and any cgroup into a record. So the cgroup counts only
/// in a record of root's, and for any other the signals are sent as the user whose file it is.
fn signal(entry: &Entry, signal: Signal) -> Result<bool> {
    let Ok(record) = &entry.record else { return Ok(false) };
    let (mut targets, all) = (record.life.living(), Vec::from_iter(processes::all()));
    let stat_of = |pid: u32| all.iter().find(|(its, _)| *its == pid).map(|(_, stat)| stat);
    let with_start = |pid: u32| Some((pid, stat_of(pid)?.starttime));
    // A container's first process is told to stop, as its engine would do it.
    if signal == Signal::KILL || record.is_run || targets.is_empty() {
        let cgroup = record.life.cgroup().filter(|_| entry.uid == 0);
        let members = cgroup.into_iter().flat_map(|cgroup| cgroup.members());
        // `rungpuctl run` must outlive its command, to adopt what that leaves behind.
        let parent = record.life.pid().and_then(stat_of).map(|stat| stat.ppid.unsigned_abs());
        let family = processes::family(targets.iter().map(|(pid, _)| *pid).chain(members), &all);
        targets =
            family.into_iter().filter(|pid| Some(*pid) != parent).filter_map(with_start).collect();
    }
    let send = || {
        let sent = targets.iter().filter(|target| processes::signal(**target, signal)).count();
        // A stopped process would not act on SIGTERM.
        for target in &targets {
            processes::signal(*target, Signal::CONT);
        }
        sent > 0
    };
    match rustix::process::geteuid().as_raw() {
        us if us == entry.uid => Ok(send()),
        0 => child::run(|| {
            let uid = nix::unistd::Uid::from_raw(entry.uid);
            nix::unistd::setresuid(uid, uid, uid)?;
            Ok(send())
        }),
        _ => Ok(false),
    }
}
