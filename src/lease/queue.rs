//! The order in which waiters are served, and which of them their quota holds back. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::party::{Party, Unit};
use crate::config::{Order, WHOLE};
use crate::request::Token;

pub struct Place<'a> {
    pub party: &'a Party,
    pub turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    /// What it could use is kept for it.
    Due,
    /// It must wait for its owner's other jobs, and holds up nobody else.
    OverQuota,
    /// Too few of its GPUs admit it at all. It holds up nobody either.
    Closed,
}

/// The waiters among `parties`, the first to be served first.
pub fn line_up<'a>(parties: &[&'a Party], order: Order) -> Vec<Place<'a>> {
    let (mut waiters, holders): (Vec<&Party>, Vec<_>) =
        parties.iter().partition(|party| party.wants().is_some());
    let mut usage = Usage::of(&holders);
    let held = usage.clone();
    waiters.sort_by_key(|party| party.arrival);
    // An owner's earlier waiters use up quota too. Otherwise their small jobs could starve their
    // large one.
    let mut place = |party: &'a Party| {
        if !party.is_met_by(&party.units) {
            return Place { party, turn: Turn::Closed };
        }
        let before = usage.total(&party.owner);
        usage.add(party);
        let after = usage.total(&party.owner);
        let is_over = after > before && party.max_gpus.is_some_and(|max| after > max);
        Place { party, turn: if is_over { Turn::OverQuota } else { Turn::Due } }
    };
    let mut places = Vec::from_iter(waiters.into_iter().map(&mut place));
    if order == Order::Fair {
        places.sort_by_cached_key(|place| {
            (!place.party.is_overdue).then(|| held.total(&place.party.owner))
        });
    }
    places
}

/// How much each owner has, in parts of [`WHOLE`].
#[derive(Clone, Default)]
pub struct Usage<'a> {
    /// One GPU counts once, however many of an owner's jobs are on it.
    units: BTreeMap<&'a str, Vec<(Unit, u64)>>,
    /// What waiters want whose GPUs are yet to be chosen.
    unplaced: BTreeMap<&'a str, u64>,
    seen: BTreeSet<(&'a str, Token, u32, Option<[u32; 2]>)>,
}

impl<'a> Usage<'a> {
    pub fn of(parties: &[&'a Party]) -> Self {
        let mut usage = Self::default();
        parties.iter().for_each(|party| usage.add(party));
        usage
    }

    pub fn total(&self, owner: &str) -> u64 {
        let placed = self.units.get(owner).into_iter().flatten().map(|(_, weight)| weight);
        placed.chain(self.unplaced.get(owner)).sum()
    }

    fn add(&mut self, party: &'a Party) {
        if let Some(count) = party.wants().filter(|count| *count < party.units.len()) {
            *self.unplaced.entry(&party.owner).or_default() += count as u64 * party.weight;
            return;
        }
        let units = self.units.entry(&party.owner).or_default();
        let key = |unit: &Unit| (party.owner.as_str(), party.job, unit.minor, unit.mig);
        for unit in party.units.iter().filter(|unit| self.seen.insert(key(unit))) {
            match units.iter_mut().find(|(its, _)| its == unit) {
                Some((_, weight)) => *weight = WHOLE.min(*weight + party.weight),
                None => units.push((*unit, party.weight)),
            }
        }
    }
}
