//! The order in which waiters are served, and which of them their quota holds back.

use std::collections::{BTreeMap, BTreeSet};

use super::claimant::{Claimant, Unit};
use crate::config::{Order, WHOLE};
use crate::request::{Hold, Token};

pub struct Place<'a> {
    pub waiter: &'a Claimant,
    pub turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    /// What it could use is kept for it.
    Due,
    /// It must wait for its owner's other jobs, and holds up nobody else.
    OverQuota,
    /// Too few of its GPUs admit it at all. It holds up nobody either.
    ShutOut,
}

/// The waiters among `claimants`, the first to be served first.
pub fn line_up<'a>(claimants: &[&'a Claimant], order: Order) -> Vec<Place<'a>> {
    let (mut waiters, holders): (Vec<&Claimant>, Vec<_>) =
        claimants.iter().partition(|claimant| claimant.is_waiting());
    waiters.sort_by_key(|waiter| waiter.arrival);
    let held = Usage::of(holders);
    let mut promised = held.clone();
    let mut places = Vec::new();
    for waiter in waiters {
        places.push(Place { waiter, turn: promised.promise(waiter) });
    }
    if order == Order::Fair {
        // The sort is stable, so those of one rank stay in their order of arrival.
        places.sort_by_cached_key(|place| held.rank(&place.waiter.owner, place.waiter.is_overdue));
    }
    places
}

/// Under the fair order, the lower goes first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum Rank {
    Overdue,
    /// Its owner holds this much.
    Holding(u64),
}

/// How much of its quota each owner has used, in parts of [`WHOLE`].
#[derive(Clone, Default)]
pub struct Usage {
    accounts: BTreeMap<String, Account>,
    /// The units that someone holds, and the reserved ones that a waiter has been promised.
    taken: BTreeMap<Unit, Occupancy>,
}

#[derive(Clone, Copy, Default)]
struct Occupancy {
    /// In parts of [`WHOLE`].
    weight: u64,
    /// Whether those on it share all of it, and so admit any number of their kind.
    is_shared_whole: bool,
}

#[derive(Clone, Default)]
struct Account {
    /// One GPU counts once, however many of the owner's jobs are on it.
    units: BTreeMap<Unit, u64>,
    /// What waiters want whose GPUs are yet to be chosen.
    unplaced: u64,
    counted: BTreeSet<(Token, Unit)>,
}

impl Usage {
    pub fn of<'a>(holders: impl IntoIterator<Item = &'a Claimant>) -> Self {
        let mut usage = Self::default();
        for holder in holders {
            usage.add(holder);
        }
        usage
    }

    pub fn total(&self, owner: &str) -> u64 {
        let Some(account) = self.accounts.get(owner) else { return 0 };
        account.units.values().fold(account.unplaced, |sum, weight| sum.saturating_add(*weight))
    }

    pub fn rank(&self, owner: &str, is_overdue: bool) -> Rank {
        if is_overdue { Rank::Overdue } else { Rank::Holding(self.total(owner)) }
    }

    /// Counts what the next waiter wants, and says whether that fits its owner's quota.
    ///
    /// An owner's earlier waiters use up quota too. Otherwise their small jobs could starve their
    /// large one.
    pub fn promise(&mut self, waiter: &Claimant) -> Turn {
        if waiter.is_shut_out() {
            return Turn::ShutOut;
        }
        let before = self.total(&waiter.owner);
        let mut without_it = self.accounts.get(&waiter.owner).cloned().unwrap_or_default();
        self.add(waiter);
        let after = self.total(&waiter.owner);
        let is_over = after > before && waiter.max_gpus.is_some_and(|max| after > max);
        if !is_over {
            return Turn::Due;
        }
        // It is not going to get its units now, so a later request for the same ones is not free.
        without_it.unplaced += after - before;
        self.accounts.insert(waiter.owner.clone(), without_it);
        Turn::OverQuota
    }

    fn add(&mut self, claimant: &Claimant) {
        let account = self.accounts.entry(claimant.owner.clone()).or_default();
        if claimant.has_a_choice() {
            let is_to_be_had =
                |unit: &&Unit| self.taken.get(unit).is_none_or(|taken| taken.admits(claimant));
            let wanted = claimant.waits_for().unwrap_or(0);
            let reserved =
                Vec::from_iter(claimant.reserved.iter().filter(is_to_be_had).take(wanted));
            account.unplaced += claimant.charge(reserved.len());
            for &unit in reserved {
                self.taken.entry(unit).or_default().add(claimant);
            }
            return;
        }
        for &unit in &claimant.units {
            if !account.counted.insert((claimant.grant, unit)) {
                continue;
            }
            self.taken.entry(unit).or_default().add(claimant);
            if !claimant.reserved.contains(&unit) {
                let weight = account.units.entry(unit).or_default();
                *weight = WHOLE.min(*weight + claimant.weight);
            }
        }
    }
}

impl Occupancy {
    fn add(&mut self, claimant: &Claimant) {
        if claimant.hold == Hold::Monitor {
            return;
        }
        // A waiter has the first claim to all the room that there is.
        self.weight += if claimant.is_waiting() { WHOLE } else { claimant.weight };
        self.is_shared_whole |= shares_whole(claimant);
    }

    fn admits(&self, request: &Claimant) -> bool {
        let has_room = self.weight + request.weight <= WHOLE;
        has_room || request.hold == Hold::Monitor || (self.is_shared_whole && shares_whole(request))
    }
}

fn shares_whole(claimant: &Claimant) -> bool {
    claimant.hold == Hold::Shared && claimant.share.is_none()
}
