//! Telling those who compute on a GPU that is not for them, and those whose GPU it is.

use std::collections::BTreeSet;

use rungpu_linux::processes;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::request::Hold;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::share::lease::ledger::restrictions;
use rungpu_runtime::share::lease::ledger::watch::{Trespass, Watch};
use rungpu_runtime::share::lease::rules::Restrictions;

use super::groups::Group;
use crate::admin::ending::Enforcer;
use crate::admin::notices;
use crate::admin::outbox::Outbox;

/// A GPU that is not for the one who is on it.
struct Closed<'a> {
    device: Device<'a>,
    /// It follows "which is".
    why: String,
    holder: Option<&'a Job<'a>>,
}

pub fn tell(groups: &[Group], jobs: &[Job], enforcer: &Enforcer, outbox: &mut Outbox) {
    let restrictions = restrictions::read().unwrap_or_default();
    let mut watch = Watch::read();
    let before = watch.trespasses.clone();
    watch.trespasses.retain(|trespass| processes::lives(trespass.process));
    let mut news = Vec::new();
    for group in groups {
        let Some(oldest) = group.oldest() else { continue };
        let mut newly_on = Vec::new();
        for device in group.devices() {
            let Some(closed) = closed_to(&oldest.owner, device, jobs, &restrictions) else {
                continue;
            };
            let on_it = group.sightings.iter().filter(|sighting| sighting.device == device);
            let trespasses = BTreeSet::from_iter(
                on_it.map(|it| Trespass { process: it.process(), gpu: device.uuid().into() }),
            );
            if trespasses.is_disjoint(&watch.trespasses) {
                newly_on.push(closed);
            }
            watch.trespasses.extend(trespasses);
        }
        if !newly_on.is_empty() {
            news.push((group, newly_on));
        }
    }
    // First, so that a full /run does not have everybody told every minute.
    if watch.trespasses != before
        && let Err(error) = watch.save()
    {
        return log::warn!("no trespasser is told: {error:#}");
    }
    for (group, closed) in news {
        tell_all(group, &closed, enforcer, outbox);
    }
}

fn closed_to<'a>(
    owner: &Owner,
    device: Device<'a>,
    jobs: &'a [Job<'a>],
    restrictions: &Restrictions,
) -> Option<Closed<'a>> {
    let has_it_alone = |job: &&Job| {
        job.leases().any(|lease| lease.hold() == Hold::Exclusive && lease.overlaps(&device))
    };
    if let Some(holder) =
        jobs.iter().filter(has_it_alone).find(|job| job.owner().key() != owner.key())
    {
        let why = format!("held by {} of {}", holder.label(), holder.owner().name);
        return Some(Closed { device, why, holder: Some(holder) });
    }
    let restriction = restrictions.of(&device).filter(|restriction| !restriction.is_for(owner))?;
    Some(Closed { device, why: restriction.describe(), holder: None })
}

fn tell_all(group: &Group, closed: &[Closed], enforcer: &Enforcer, outbox: &mut Outbox) {
    let Some(oldest) = group.oldest() else { return };
    let (name, owner) = (oldest.label(), &oldest.owner);
    let places = closed.iter().map(|it| format!("GPU {}, which is {}", it.device, it.why));
    let places = Vec::from_iter(places).join(", and on ");
    enforcer.announce(&format!("{name} of {} computes on {places}.", owner.name));

    let reason = format!("it computes on {places}");
    let advice = "end it, and start it again with `rungpuctl run`, which finds it a free GPU";
    let pids = Vec::from_iter(group.sightings.iter().map(|sighting| sighting.process()));
    notices::tell_terminal(&pids, &format!("{name} computes on {places}; {advice}"));
    outbox.post_trespass(owner, &name, &reason);

    for Closed { device, holder, .. } in closed {
        if let Some(holder) = holder {
            let reason = format!("{name} of {} also computes on its GPU {device}", owner.name);
            notices::warn(holder, &format!("this job does not have its GPU to itself: {reason}"));
            outbox.post_trespass(holder.owner(), holder.label(), &reason);
        }
    }
}
