//! The queue as it stands, with by when each waiter will be served.

use std::collections::BTreeMap;
use std::time::Duration;

use super::job::{self, Job};
use super::ledger::Entry;
use super::limits::{Limiter, TIMER_PERIOD};
use super::owner;
use super::rules::{self, Claimant, Timed, Turn, Unit};
use crate::driver::Host;
use crate::request::Hold;

/// A waiter at its place in the queue.
pub struct InLine<'a> {
    pub entry: &'a Entry,
    pub turn: Turn,
    /// By when it is served at the latest, where the limits of those ahead say so.
    pub served_within: Option<Duration>,
}

/// The waiters among these entries in their order, each with its forecast.
pub fn line_up<'e>(limiter: &Limiter, entries: &'e [Entry], host: &Host) -> Vec<InLine<'e>> {
    let restrictions = limiter.restrictions;
    let reserved = restrictions.reserved(host);
    let claimant = |entry: &Entry| reserved.mark(entry.claimant_under(restrictions, host));
    let claimants = Vec::from_iter(entries.iter().map(claimant));
    let waiters = entries.iter().filter(|entry| entry.is_waiting());
    let by_token = BTreeMap::from_iter(waiters.map(|entry| (entry.token(), entry)));
    let mut queue = Vec::new();
    for place in rules::line_up(&Vec::from_iter(&claimants), limiter.config.allocator.order) {
        if let Some(&entry) = by_token.get(&place.waiter.arrival.token) {
            queue.push((entry, place.turn));
        }
    }
    let holders = job::jobs(entries.iter().filter(|entry| !entry.is_waiting()));
    let times = forecast(limiter, &holders, &queue, host);
    let in_line = |((entry, turn), served_within)| InLine { entry, turn, served_within };
    queue.into_iter().zip(times).map(in_line).collect()
}

fn forecast(
    limiter: &Limiter,
    holders: &[Job],
    queue: &[(&Entry, Turn)],
    host: &Host,
) -> Vec<Option<Duration>> {
    let Limiter { config, restrictions, .. } = *limiter;
    // A job goes on until the timer next runs, and a quota's warning waits for the timer too.
    let with_slack = |time: Duration, is_quotas: bool| {
        let runs = if is_quotas { 2 } else { 1 };
        time.saturating_add(TIMER_PERIOD * runs).saturating_add(config.allocator.grace)
    };
    let timed =
        |lease: &Entry, time| Timed { claimant: lease.claimant_under(restrictions, host), time };
    let mut timed_holders = Vec::new();
    for job in holders {
        let limits = limiter.limits_of(job);
        for lease in job.leases() {
            let time = limits.time_of(lease).map(|it| with_slack(it.left, it.deadline.is_quotas));
            let mut holder = timed(lease, time);
            if lease.is_outside() && config.allocator.avoid_busy != Some(false) {
                holder.claimant.hold = Hold::Exclusive;
            }
            timed_holders.push(holder);
        }
    }
    let waiter = |&(entry, turn): &(&Entry, Turn)| {
        let asked = entry.record().and_then(|it| it.terms.time).map(Duration::from_secs);
        let time = match asked {
            Some(asked) => Some(with_slack(asked, false)),
            None => entry.owner.allowance(config).time.map(|allowed| with_slack(allowed, true)),
        };
        (timed(entry, time), turn)
    };
    let closes_in = |waiter: &Claimant, unit: &Unit| {
        let device = host.devices().find(|device| Unit::of(device) == *unit)?;
        let mut bookings = restrictions.future_bookings(&device);
        bookings.find(|it| !owner::is_listed(&waiter.owner, &it.owner)).map(|it| it.starts_in)
    };
    rules::forecast(timed_holders, &Vec::from_iter(queue.iter().map(waiter)), closes_in)
}
