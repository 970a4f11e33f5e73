//! Who holds which GPU, and who is waiting.

mod listed;
mod row;
mod states;

use std::collections::BTreeMap;

use anyhow::Result;
use rungpu_linux::clock::since_boot;
use rungpu_linux::user;
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::gpu::MissingGpu;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::{Entry, Ledger, restrictions};
use rungpu_runtime::share::lease::limits::Limiter;
use rungpu_runtime::share::lease::line_up::line_up;
use rungpu_runtime::share::lease::naming::{self, Names};
use rungpu_runtime::share::lease::rules::{Restrictions, Usage};
use rungpu_runtime::start::failures::{self, Failure};
use rungpu_runtime::{makes, state};

use super::activity::Activity;
use super::choosing;

pub use listed::Listed;
pub use row::Row;
pub use states::GpuState;

/// All that a status is made from, read at one time.
pub struct Facts {
    pub host: Host,
    pub restrictions: Restrictions,
    pub failures: Vec<Failure>,
    pub faults: Vec<Fault>,
    entries: Vec<Entry>,
    activity: Activity,
    pub config: Config,
}

/// Containers run on whatever is broken, so a fault is shown beside them and is no error.
pub struct Fault {
    /// `config`, `driver` or `drains`.
    pub part: &'static str,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Person,
    /// It asks every few seconds, so it starts no GPUs and takes no samples.
    Collector,
}

pub struct Status<'a> {
    pub facts: &'a Facts,
    /// Those that run.
    pub jobs: Vec<Job<'a>>,
    pub holders: Vec<Listed<'a>>,
    /// In the order in which they will be served.
    pub queue: Vec<Listed<'a>>,
    /// Each owner that holds something, by name.
    pub owners: BTreeMap<&'a str, Account>,
}

/// In parts of a whole GPU.
pub struct Account {
    pub held: u64,
    pub max_gpus: Option<u64>,
}

impl Account {
    fn of(owner: &Owner, usage: &Usage, config: &Config) -> Self {
        Self { held: usage.total(&owner.key()), max_gpus: owner.allowance(config).gpus }
    }
}

impl Facts {
    pub fn gather(loaded: &Loaded, reader: Reader) -> Result<Self> {
        // The group may have been created since the ledger was.
        if user::is_admin()
            && let Err(error) = Ledger::set_up()
        {
            log::warn!("cannot set up {}: {error}", state::LEASES);
        }
        let mut faults = Vec::new();
        let mut note = |part, error: anyhow::Error| {
            log::warn!("{error:#}");
            faults.push(Fault { part, message: format!("{error:#}") });
        };
        if let Err(error) = loaded.strict() {
            note("config", error);
        }
        let config = loaded.lenient().clone();
        let refresh = match reader {
            Reader::Person => Refresh::Always,
            Reader::Collector => Refresh::UnlessItStartsGpus,
        };
        let mut host = makes::discover_all(&config, refresh).unwrap_or_else(|error| {
            note("driver", error);
            makes::last_known(&config)
        });
        for failure in std::mem::take(&mut host.failures) {
            note("driver", failure);
        }
        let restrictions = restrictions::read().unwrap_or_else(|error| {
            note("drains", error);
            Restrictions::default()
        });

        let entries = Ledger::open()?.everyone()?;
        let mut activity = Activity::read();
        if reader == Reader::Person {
            activity = activity.with_sample(&running_jobs(&entries), &host, since_boot());
            if user::is_admin() {
                activity.save();
            }
        }
        let failures = failures::recent();
        Ok(Self { host, restrictions, failures, faults, entries, activity, config })
    }

    pub fn status(&self) -> Status<'_> {
        let jobs = running_jobs(&self.entries);
        let limiter = Limiter::new(&self.config, &self.restrictions);
        let holders =
            Vec::from_iter(jobs.iter().flat_map(|job| Listed::holders_of(job, &limiter, self)));
        let claimants = Vec::from_iter(self.entries.iter().map(Entry::claimant));
        let usage = Usage::of(claimants.iter().filter(|claimant| !claimant.is_waiting()));
        let mut owners = BTreeMap::new();
        // A user and a namespace can have one name, and two spellings can be one owner. The first
        // holder's counts.
        let mut seen = Vec::new();
        for owner in holders.iter().map(|holder| &holder.entry.owner) {
            if !seen.contains(&owner.key()) {
                seen.push(owner.key());
                owners.entry(owner.name.as_str()).or_insert(Account::of(
                    owner,
                    &usage,
                    &self.config,
                ));
            }
        }
        let queue = line_up(&limiter, &self.entries, &self.host);
        let queue = queue.into_iter().map(|waiter| Listed::waiter(waiter, &limiter)).collect();
        Status { facts: self, jobs, holders, queue, owners }
    }
}

fn running_jobs(entries: &[Entry]) -> Vec<Job<'_>> {
    job::jobs(entries.iter().filter(|entry| !entry.is_waiting()))
}

impl<'a> Status<'a> {
    /// One for each GPU and MIG device.
    pub fn rows(&self) -> Vec<Row<'_>> {
        self.facts.host.devices().map(|device| Row::new(device, self)).collect()
    }

    pub fn account_of(&self, owner: &Owner) -> Account {
        let leases = Vec::from_iter(self.jobs.iter().flat_map(Job::leases).map(Entry::claimant));
        Account::of(owner, &Usage::of(leases.iter()), &self.facts.config)
    }

    pub fn holders_of(&self, gpu: &MissingGpu) -> Vec<&Listed<'a>> {
        let has_it = |holder: &&Listed| gpu.minor.is_some_and(|minor| holder.has_part_of(minor));
        self.holders.iter().filter(has_it).collect()
    }

    /// Those whose GPUs the driver does not describe, each with a UUID that its record has.
    pub fn holders_of_unknown_gpus(&self) -> Vec<(&str, &Listed<'a>)> {
        let host = &self.facts.host;
        let mut found = Vec::new();
        for holder in &self.holders {
            let mut missing = host.missing.iter().filter_map(|gpu| gpu.minor);
            let is_known = host.devices().any(|device| holder.overlaps(&device))
                || missing.any(|minor| holder.has_part_of(minor));
            if !is_known {
                found.extend(holder.uuids.iter().map(|uuid| (uuid.as_str(), holder)));
            }
        }
        found
    }

    /// The leases of the one job that has this name, with the named one first. There are none if no
    /// job that runs or waits has it.
    pub fn job_named(&self, name: &str) -> Result<Vec<&Listed<'a>>> {
        let jobs = job::jobs(&self.facts.entries);
        let mut found = choosing::find(&jobs, name)?;
        if found.is_empty() {
            choosing::ensure_is_no_gpu(&jobs, name, &self.facts.host)?;
            return Ok(Vec::new());
        }
        // A container and the `attach` that waits for it have one name.
        let all = found.clone();
        found.retain(|job| !all.iter().any(|other| job.waits_to_attach_to(other)));
        let job = choosing::only_one(found, name, "")?;
        let (named, _) = naming::best(job.leases(), |lease| Names::of(lease).matches(name));
        let is_among = |entries: &[&Entry], holder: &Listed| {
            entries.iter().any(|entry| std::ptr::eq(*entry, holder.entry))
        };
        let leases = Vec::from_iter(job.leases());
        let mut holders = Vec::from_iter(self.holders.iter().chain(&self.queue));
        holders.retain(|listed| is_among(&leases, listed));
        holders.sort_by_key(|holder| !is_among(&named, holder));
        Ok(holders)
    }
}
