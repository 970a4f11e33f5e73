//! What a person would call one job: a `rungpuctl run`, the containers that joined it, and what was
//! attached to those. Without a `run` it is one container, with what was attached to it.
//!
//! Whatever shows, limits, ends or counts jobs takes them from here.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::{Entry, Record};
use super::naming::{self, Match, Names};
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
    /// The id of a run, and the key of its owner. A member's record cannot make itself part of another
    /// owner's job.
    Run(Token, String),
    /// The user whose file it is, and the container's processes. So GPUs that were attached for
    /// another owner belong to the container, as do those of a hook that was run twice.
    Container(u32, u128),
    /// The same user, and the id of a container for which `attach` waits.
    Attaching(u32, &'a str),
    /// The id of an outside job. Only root writes those.
    Outside(Token),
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
    if entry.is_outside() {
        return vec![Tie::Outside(record.job)];
    }
    let mut ties = Vec::new();
    if !record.is_run() {
        ties.push(Tie::Container(entry.uid, record.life.fingerprint()));
    }
    if record.role.is_in_run() {
        ties.push(Tie::Run(record.job, entry.owner.key()));
    }
    ties
}

/// The jobs that a person may mean by `name`, and how well they match it.
pub fn named<'a>(jobs: &[Job<'a>], name: &str) -> (Vec<Job<'a>>, Option<Match>) {
    naming::best(jobs.iter().cloned(), |job| job.matches(name))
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
        self.first.job_id()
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

    pub fn matches(&self, name: &str) -> Option<Match> {
        self.leases().filter_map(|lease| Names::of(lease).matches(name)).max()
    }

    pub fn owner(&self) -> &'a Owner {
        &self.first.owner
    }

    /// The user who started it: of a container under `rungpuctl run`, the one who ran that.
    pub fn uid(&self) -> u32 {
        self.first.uid
    }

    pub fn is_outside(&self) -> bool {
        self.first.is_outside()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::share::lease::ledger::{Name, Phase, Role};
    use crate::share::lease::samples::container;

    fn run(number: u32, owner: &str, gpus: &[u32]) -> Entry {
        let run = container(number, owner, gpus).with(|record| record.role = Role::Run);
        Entry { uid: 1000, ..run }
    }

    fn labels(entries: &[Entry]) -> Vec<Vec<&str>> {
        jobs(entries).iter().map(|job| job.leases().map(Entry::label).collect()).collect()
    }

    #[test]
    fn a_run_and_what_was_added_to_it_are_one_job_in_any_order() {
        let first = run(1, "ann", &[0, 1]);
        let id = first.token();
        let joined = container(2, "ann", &[0]).in_job_of(&first, Role::JoinedWithCount);
        let attached = container(2, "bob", &[2]).in_job_of(&first, Role::AttachedInRun);
        let mut entries = [attached, container(3, "ann", &[3]), joined, first];
        for _ in 0..entries.len() {
            entries.rotate_left(1);
            let all = jobs(&entries);
            let job = all.iter().find(|job| job.id() == id).unwrap();
            assert_eq!(all.len(), 2);
            assert_eq!(job.devices().len(), 3);
            assert_eq!((job.label(), job.uid(), &*job.owner().name), ("c2", 1000, "ann"));
        }
    }

    #[test]
    fn a_job_keeps_its_id_when_its_run_has_ended() {
        let first = run(1, "ann", &[0, 1]);
        let joined = [2, 3].map(|it| container(it, "ann", &[0]).in_job_of(&first, Role::Joined));
        assert_eq!(labels(&joined), [["c2", "c3"]]);
        assert_eq!(jobs(&joined)[0].id(), first.token());
    }

    #[test]
    fn a_member_cannot_add_a_record_to_anothers_job_or_to_a_container() {
        let anns_run = run(1, "ann", &[0]);
        let bobs_container = container(2, "bob", &[1]);
        let forge = |number, first| Entry {
            uid: 1001,
            ..container(number, "bob", &[2]).in_job_of(first, Role::Joined)
        };
        let forged = [forge(1, &anns_run), forge(2, &bobs_container)];
        assert_eq!(jobs([&anns_run, &bobs_container].into_iter().chain(&forged)).len(), 4);
    }

    #[test]
    fn only_a_container_whose_gpus_root_has_all_attached_is_a_notebook() {
        let attached = || container(1, "ann", &[0]).with(|record| record.role = Role::Attached);
        assert!(jobs([&attached()])[0].is_notebook());
        assert!(!jobs([&attached(), &container(1, "ann", &[1])])[0].is_notebook());
        assert!(!jobs([&Entry { uid: 1000, ..attached() }])[0].is_notebook());
    }

    #[test]
    fn an_attach_that_waits_is_no_part_of_the_running_job() {
        let first = container(1, "ann", &[0]);
        let mut waiter = container(1, "ann", &[1]).in_job_of(&first, Role::Attached);
        let phase = Phase::Waiting { arrival: 1 };
        waiter.name = Name::new(waiter.token(), waiter.hold(), phase, &waiter.units());
        let [running, waiting] = &jobs([&first, &waiter])[..] else { panic!("they are not two") };
        assert!(waiting.waits_to_attach_to(running));
        assert!(!running.waits_to_attach_to(waiting));
    }
}
