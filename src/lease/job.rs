//! What a person would call one job: a `rungpuctl run`, the containers that joined it, and what was
//! attached to those. Without a `run` it is one container, with what was attached to it.
//!
//! Whatever shows, limits, ends or counts jobs takes them from here.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::{Entry, Record};
use super::owner::Owner;
use crate::request::Token;

#[derive(Clone)]
pub struct Job<'a> {
    /// The lease that the others were added to.
    first: &'a Entry,
    others: Vec<&'a Entry>,
}

/// What two entries of one job have in common.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Tie<'a> {
    /// A run's token, and the key of its owner: a record cannot make itself part of another
    /// owner's job.
    Run(Token, String),
    /// The user whose file it is, and the container's processes.
    Container(u32, u128),
    /// The same user, and the id of a container for which `attach` waits.
    Attaching(u32, &'a str),
}

/// The jobs that these entries make up, in their order. What waits is no part of a running job.
pub fn jobs<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Job<'a>> {
    let mut entries = Vec::from_iter(entries.into_iter().enumerate());
    // So that each finds the job that it was added to. The name only keeps the order steady.
    entries.sort_by_key(|&(_, entry)| {
        (!entry.is_run(), entry.is_attached(), entry.grant() == entry.token(), entry.label())
    });
    let mut jobs: Vec<(usize, Job)> = Vec::new();
    let mut job_of: BTreeMap<Tie, usize> = BTreeMap::new();
    for (position, entry) in entries {
        let ties = ties_of(entry);
        let index = ties.iter().find_map(|tie| job_of.get(tie).copied()).unwrap_or(jobs.len());
        match jobs.get_mut(index) {
            Some((_, job)) => job.others.push(entry),
            None => jobs.push((position, Job::of_one(entry))),
        }
        job_of.extend(ties.into_iter().map(|tie| (tie, index)));
    }
    jobs.sort_by_key(|(position, _)| *position);
    jobs.into_iter().map(|(_, job)| job).collect()
}

fn ties_of(entry: &Entry) -> Vec<Tie<'_>> {
    let Some(record) = entry.record() else { return Vec::new() };
    if entry.is_waiting() {
        let container = record.id.as_deref().filter(|_| entry.is_attached());
        return Vec::from_iter(container.map(|id| Tie::Attaching(entry.uid, id)));
    }
    if record.is_run {
        return vec![Tie::Run(entry.token(), entry.owner.key())];
    }
    let mut ties = vec![Tie::Container(entry.uid, record.life.fingerprint())];
    if let Some(run) = record.run() {
        ties.push(Tie::Run(run, entry.owner.key()));
    }
    ties
}

/// The jobs that a person may mean by `name`: those that are called so, or else those whose
/// container's id begins so.
pub fn named<'a>(jobs: &[Job<'a>], name: &str) -> Vec<Job<'a>> {
    let entries = Vec::from_iter(jobs.iter().flat_map(Job::leases));
    let found = entries_named(&entries, name);
    let is_found = |lease: &Entry| found.iter().any(|entry| std::ptr::eq(*entry, lease));
    jobs.iter().filter(|job| job.leases().any(is_found)).cloned().collect()
}

/// The same for single entries, where it matters which container of a job is meant.
pub fn entries_named<'a>(entries: &[&'a Entry], name: &str) -> Vec<&'a Entry> {
    let mut found = entries.to_vec();
    found.retain(|entry| is_called(entry, name));
    if found.is_empty() {
        let has_id = |entry: &&'a Entry| entry.container_id().is_some_and(|id| begins_id(name, id));
        found.extend(entries.iter().copied().filter(has_id));
    }
    found
}

/// Whether this is its name, its container's whole id, its token, or its job's short id.
pub fn is_called(entry: &Entry, name: &str) -> bool {
    entry.label() == name
        || entry.container_id() == Some(name)
        || entry.token().to_string() == name
        || Job::of_one(entry).short_id() == name
}

/// Whether a person may mean this id by typing its start. A small number is more likely a GPU.
pub fn begins_id(typed: &str, id: &str) -> bool {
    let may_be_gpu = typed.len() <= 3 && typed.bytes().all(|byte| byte.is_ascii_digit());
    !may_be_gpu && id.starts_with(typed)
}

impl<'a> Job<'a> {
    pub fn of_one(entry: &'a Entry) -> Self {
        Self { first: entry, others: Vec::new() }
    }

    pub fn leases(&self) -> impl Iterator<Item = &'a Entry> + use<'a, '_> {
        [self.first].into_iter().chain(self.others.iter().copied())
    }

    /// Those of its records that can be read.
    pub fn records(&self) -> impl Iterator<Item = &'a Record> + use<'a, '_> {
        self.leases().filter_map(Entry::record)
    }

    /// It stays the same while leases come and go, and the history has it too.
    pub fn id(&self) -> Token {
        self.first.record().and_then(Record::added_to).unwrap_or(self.first.token())
    }

    pub fn short_id(&self) -> String {
        self.id().short_id()
    }

    /// What root remembers it by. A member can write a record with anybody's token.
    pub fn key(&self) -> String {
        format!("{} {}", self.id(), self.owner().key())
    }

    /// The lease that people know it by: a container's, if it has one.
    pub fn main(&self) -> &'a Entry {
        self.leases().find(|lease| lease.is_container()).unwrap_or(self.first)
    }

    pub fn label(&self) -> &'a str {
        self.main().label()
    }

    pub fn owner(&self) -> &'a Owner {
        &self.first.owner
    }

    /// The user who started it: of a container under `rungpuctl run`, the one who ran that.
    pub fn uid(&self) -> u32 {
        self.first.uid
    }

    pub fn is_waiting(&self) -> bool {
        self.first.is_waiting()
    }

    /// Whether it is a container that got all of its GPUs by `attach`. At a limit such a one loses
    /// them, and goes on running.
    pub fn is_notebook(&self) -> bool {
        self.leases().all(Entry::is_attached)
    }

    /// Whether it is an `attach` that waits for GPUs for a container of the other job.
    pub fn waits_to_attach_to(&self, other: &Job) -> bool {
        let is_same_container =
            |record: &Record| self.records().any(|ours| ours.id == record.id && ours.id.is_some());
        self.is_waiting()
            && self.first.is_attached()
            && !other.is_waiting()
            && other.records().any(is_same_container)
    }

    /// The UUIDs of all that it holds.
    pub fn devices(&self) -> Vec<String> {
        let all = BTreeSet::from_iter(self.leases().flat_map(Entry::devices));
        all.into_iter().cloned().collect()
    }

    /// Whether a process is one of its own.
    pub fn includes(&self, pid: u32) -> bool {
        self.records().any(|record| record.life.includes(pid))
    }
}
