//! Which outside processes a person would call one job.

use std::time::Duration;

use anyhow::Result;
use rungpu_linux::clock::since_boot;
use rungpu_linux::processes::{self, Stat};
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::gpu::Device;
use rungpu_runtime::makes;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::State;
use rungpu_runtime::share::outside::{self, Home, Outsider};

/// A launcher such as `torchrun` starts its workers within this time. A notebook server starts its
/// kernels one by one.
const AT_ONE_TIME: Duration = Duration::from_secs(10);

/// What the driver has said of all GPUs.
pub struct Sample {
    pub host: Host,
    /// On the boot clock.
    pub at: Duration,
}

/// One process on one GPU.
pub struct Sighting<'a> {
    pub device: Device<'a>,
    pub outsider: Outsider,
    stat: Stat,
    ancestors: Vec<u32>,
}

/// Processes that were started together, the oldest first. There is at least one.
pub struct Group<'a> {
    pub sightings: Vec<Sighting<'a>>,
    /// The outside job that stands for them since an earlier look.
    pub recorded: Option<&'a Job<'a>>,
}

pub fn find<'a>(sample: &'a Sample, jobs: &'a [Job<'a>]) -> Vec<Group<'a>> {
    let mut rest = sightings(sample, jobs);
    let mut groups = Vec::new();
    for job in jobs.iter().filter(|job| job.is_outside()) {
        let known = Vec::from_iter(job.records().flat_map(|record| record.life.living()));
        let is_known =
            |it: &mut Sighting| known.contains(&it.process()) && it.outsider.job.is_none();
        let seeds = Vec::from_iter(rest.extract_if(.., is_known));
        if !seeds.is_empty() {
            groups
                .push(Group { sightings: with_companions(seeds, &mut rest), recorded: Some(job) });
        }
    }
    while let Some(seed) = rest.pop() {
        groups.push(Group { sightings: with_companions(vec![seed], &mut rest), recorded: None });
    }
    groups
}

fn sightings<'a>(sample: &'a Sample, jobs: &[Job]) -> Vec<Sighting<'a>> {
    let mut sightings = Vec::new();
    // There the driver's pids are not the host's.
    if sample.host.shares_nodes {
        return sightings;
    }
    for device in sample.host.devices() {
        if !sample.shows(device.uuid(), jobs) {
            continue;
        }
        for outsider in outside::on(&device, device.usage(), sample.at, jobs) {
            if matches!(outsider.home, Home::User(_) | Home::Container(_))
                && let Some(stat) = processes::stat(outsider.pid)
                && Some(stat.starttime) == outsider.start
            {
                let ancestors = processes::lineage(outsider.pid).collect();
                sightings.push(Sighting { device, outsider, stat, ancestors });
            }
        }
    }
    sightings
}

fn with_companions<'a>(
    mut group: Vec<Sighting<'a>>,
    rest: &mut Vec<Sighting<'a>>,
) -> Vec<Sighting<'a>> {
    let mut next = 0;
    while let Some(member) = group.get(next) {
        let companions =
            Vec::from_iter(rest.extract_if(.., |other| member.was_started_with(other)));
        group.extend(companions);
        next += 1;
    }
    group.sort_by_key(|sighting| (sighting.stat.starttime, sighting.outsider.pid));
    group
}

impl Sample {
    pub fn take(config: &Config) -> Result<Self> {
        Ok(Self { host: makes::discover_all(config, Refresh::Always)?, at: since_boot() })
    }

    /// Whether it tells who is on the GPU without a lease. A damaged record does not say which
    /// processes are its own.
    pub fn shows(&self, uuid: &str, jobs: &[Job]) -> bool {
        let mut damaged =
            jobs.iter().flat_map(Job::leases).filter(|lease| lease.state == State::Damaged);
        self.host.device(uuid).is_some_and(|device| !damaged.any(|lease| lease.overlaps(&device)))
    }
}

impl Sighting<'_> {
    /// Its pid and its start time.
    pub fn process(&self) -> (u32, u64) {
        (self.outsider.pid, self.stat.starttime)
    }

    fn was_started_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.outsider, &other.outsider);
        if ours.home != theirs.home || ours.job != theirs.job {
            return false;
        }
        let is_one_whole = matches!(ours.home, Home::Container(_)) || ours.job.is_some();
        let is_one_command = self.stat.pgrp == other.stat.pgrp;
        let is_descendant =
            self.ancestors.contains(&theirs.pid) || other.ancestors.contains(&ours.pid);
        is_one_whole || is_one_command || is_descendant || self.has_same_launcher_as(other)
    }

    /// A login shell and a service manager lead their sessions, and their children are unrelated.
    fn has_same_launcher_as(&self, other: &Self) -> bool {
        let apart = processes::start_time(self.stat.starttime.abs_diff(other.stat.starttime));
        let is_launcher = |parent: Stat| parent.pid != 1 && parent.pid != parent.session;
        self.stat.ppid == other.stat.ppid
            && apart <= AT_ONE_TIME
            && processes::stat(self.stat.ppid.unsigned_abs()).is_some_and(is_launcher)
    }
}

impl<'a> Group<'a> {
    pub fn oldest(&self) -> Option<&Outsider> {
        self.sightings.first().map(|sighting| &sighting.outsider)
    }

    /// In the order of their indexes.
    pub fn devices(&self) -> Vec<Device<'a>> {
        let mut devices = Vec::from_iter(self.sightings.iter().map(|sighting| sighting.device));
        devices.sort_by_key(|it| (it.gpu.is_secondary, it.gpu.index, it.mig.map(|mig| mig.slot)));
        devices.dedup();
        devices
    }

    /// Whether it occupies one of its devices, by itself or with others that are all too small for that.
    pub fn occupies(&self, device: &Device, all: &[Self]) -> bool {
        let does_so_alone = |group: &Self| outside::occupy(group.on(device));
        let do_so_together = outside::occupy(all.iter().flat_map(|group| group.on(device)));
        does_so_alone(self) || do_so_together && !all.iter().any(does_so_alone)
    }

    fn on(&self, device: &Device) -> impl Iterator<Item = &Outsider> {
        let on_it = self.sightings.iter().filter(move |sighting| sighting.device == *device);
        on_it.map(|sighting| &sighting.outsider)
    }

    pub fn pids(&self) -> Vec<u32> {
        let mut pids = Vec::from_iter(self.sightings.iter().map(|sighting| sighting.outsider.pid));
        pids.dedup();
        pids
    }
}
