//! Keeping the records of outside jobs true.
//!
//! A job is charged for a GPU from the look that finds it occupying that, to the look that finds it
//! gone. A GPU that it takes up later gets a record of its own, as an attached one does.

use anyhow::Result;
use rungpu_linux::clock::{since_boot, unix_time};
use rungpu_linux::life::Life;
use rungpu_runtime::request::Hold;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::ended::{End, Ending};
use rungpu_runtime::share::lease::ledger::{
    Lease, Ledger, Name, Phase, Record, Role, Terms, new_token,
};
use rungpu_runtime::share::lease::rules::Unit;
use rungpu_runtime::share::outside::Home;

use super::groups::{Group, Sample};
use crate::admin::notices;

const LEFT: End = End { how: Ending::Exited, reason: None };

pub fn update(sample: &Sample, groups: &[Group], jobs: &[Job], ledger: &Ledger) -> Result<()> {
    // A fault with one job must not keep the others from being recorded.
    let mut outcomes = Vec::new();
    for job in jobs.iter().filter(|job| job.is_outside() && !notices::is_being_ended(job)) {
        let group =
            groups.iter().find(|group| group.recorded.is_some_and(|it| it.id() == job.id()));
        outcomes.push(follow(job, group, &|uuid| sample.shows(uuid, jobs), ledger));
    }
    for group in groups.iter().filter(|group| !group.recorded.is_some_and(notices::is_being_ended))
    {
        let write = |(name, record): &(Name, Record)| ledger.write(name, record);
        outcomes.push(
            new_records(group, groups).and_then(|records| records.iter().try_for_each(write)),
        );
    }
    outcomes.into_iter().collect()
}

/// Brings the job's processes up to date, and gives back the GPUs that they have left.
fn follow(
    job: &Job,
    group: Option<&Group>,
    is_shown: &dyn Fn(&str) -> bool,
    ledger: &Ledger,
) -> Result<()> {
    let devices = group.map(Group::devices).unwrap_or_default();
    let life = group.and_then(|group| Life::new(&group.pids(), None).ok());
    for mut lease in job.leases().filter_map(|entry| Lease::of(ledger, entry)) {
        if let Some(life) = life.clone().filter(|life| !life.is_same_as(lease.life())) {
            lease.pass_to(life)?;
        }
        let mut left = lease.devices().to_vec();
        left.retain(|uuid| is_shown(uuid) && devices.iter().all(|device| device.uuid() != uuid));
        lease.give_back(&left, LEFT)?;
    }
    Ok(())
}

/// Those for the GPUs that the group has begun to occupy.
pub fn new_records<'a>(group: &Group<'a>, all: &[Group<'a>]) -> Result<Vec<(Name, Record)>> {
    let mut records = Vec::new();
    // A process of a job with a lease is shown as that job's.
    let Some(oldest) = group.oldest().filter(|oldest| oldest.job.is_none()) else {
        return Ok(records);
    };
    let known = group.recorded.map(Job::devices).unwrap_or_default();
    let mut devices = group.devices();
    devices.retain(|device| {
        group.occupies(device, all) && !known.iter().any(|uuid| uuid == device.uuid())
    });
    let Ok(life) = Life::new(&group.pids(), None) else { return Ok(records) };

    let mut job = group.recorded.map(Job::id);
    let label = group.recorded.map_or_else(|| oldest.label(), |job| job.label().into());
    // A record has the GPUs of one make.
    for devices in devices.chunk_by(|a, b| a.gpu.vendor == b.gpu.vendor) {
        let Some(first) = devices.first() else { continue };
        let token = new_token(&oldest.owner, false)?;
        let outside_user = match oldest.home {
            Home::User(uid) => Some(uid),
            _ => None,
        };
        let record = Record {
            job: *job.get_or_insert(token),
            role: Role::Outside,
            label: label.clone(),
            id: None,
            since: unix_time(),
            devices: devices.iter().map(|device| device.uuid().into()).collect(),
            units: devices.iter().map(Unit::of).collect(),
            count: devices.len(),
            wants_all: false,
            life: life.clone(),
            terms: Terms {
                began: since_boot(),
                outside_user,
                ..Terms::new(first.gpu.vendor, oldest.owner.clone())
            },
        };
        records.push((Name::new(token, Hold::Monitor, Phase::FIRST, &record.units), record));
    }
    Ok(records)
}
