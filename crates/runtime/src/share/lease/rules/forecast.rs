//! By when each waiter will be served, if every job runs to its limit and nobody is served out of
//! turn.

use std::collections::BTreeMap;
use std::time::Duration;

use super::claimant::{Claimant, Stage, Unit};
use super::deadline::NEVER;
use super::queue::Turn;

/// A holder or a waiter, and the longest that it may still have its GPUs.
pub struct Timed {
    pub claimant: Claimant,
    pub time: Option<Duration>,
}

/// The answer for each of `queue`, which is in its order. It is `None` for a waiter that depends on
/// a job without a limit. `closes_in` says when a unit stops admitting a waiter, if it does.
pub fn forecast(
    holders: Vec<Timed>,
    queue: &[(Timed, Turn)],
    closes_in: impl Fn(&Claimant, &Unit) -> Option<Duration>,
) -> Vec<Option<Duration>> {
    let mut occupants =
        Vec::from_iter(holders.into_iter().map(|it| (it.claimant, it.time.unwrap_or(NEVER))));
    let mut served: Vec<(&Claimant, Duration)> = Vec::new();
    let mut answers = Vec::new();
    for (Timed { claimant: waiter, time }, turn) in queue {
        let mut earliest = Duration::ZERO;
        // All that an earlier waiter could use is kept for it until it has been served.
        for (_, at) in served.iter().filter(|(earlier, _)| earlier.is_in_the_way_of(waiter)) {
            earliest = earliest.max(*at);
        }
        if *turn == Turn::OverQuota {
            earliest = earliest.max(within_quota_at(waiter, &occupants));
        }
        let free_at = |unit: &Unit| {
            let on_it = occupants.iter().filter(|(other, _)| other.is_in_the_way_on(waiter, unit));
            on_it.map(|(_, until)| *until).fold(earliest, Duration::max)
        };
        let mut units = Vec::from_iter(waiter.units.iter().map(|unit| (free_at(unit), *unit)));
        units.sort();
        units.truncate(waiter.waits_for().unwrap_or(0));
        let mut at = units.last().map_or(NEVER, |(free_at, _)| *free_at);
        let is_closed_by_then =
            |unit: &Unit| closes_in(waiter, unit).is_some_and(|closes_in| closes_in <= at);
        if *turn == Turn::ShutOut || units.iter().any(|(_, unit)| is_closed_by_then(unit)) {
            at = NEVER;
        }
        answers.push((at != NEVER).then_some(at));

        // One that waits for its quota or a drain holds up nobody as long as it does.
        if *turn == Turn::Due || at != NEVER {
            let units = units.into_iter().map(|(_, unit)| unit).collect();
            let holder = Claimant { units, stage: Stage::Holding, ..waiter.clone() };
            occupants.push((holder, at.saturating_add(time.unwrap_or(NEVER))));
            served.push((waiter, at));
        }
    }
    answers
}

/// When enough of its owner's jobs have ended for the waiter to fit the quota.
fn within_quota_at(waiter: &Claimant, occupants: &[(Claimant, Duration)]) -> Duration {
    // A run and its containers have one grant, which counts once.
    let mut charges = BTreeMap::new();
    for (own, until) in occupants.iter().filter(|(other, _)| other.owner == waiter.owner) {
        for unit in &own.units {
            let charge = charges.entry((own.grant, unit)).or_insert((*until, own.weight));
            charge.0 = charge.0.max(*until);
        }
    }
    let mut charges = Vec::from_iter(charges.into_values());
    charges.sort();
    let mut total = waiter.charge(0) + charges.iter().map(|(_, weight)| weight).sum::<u64>();
    let mut at = Duration::ZERO;
    for (until, weight) in charges {
        if waiter.max_gpus.is_none_or(|max| total <= max) {
            break;
        }
        total -= weight;
        at = until;
    }
    at
}
