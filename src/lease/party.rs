//! Holders and waiters as plain data, and which of them stand in each other's way.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::config::WHOLE;
use crate::gpu::Device;
use crate::request::{Hold, Token};

/// A GPU, or one MIG device of it, as the ledger records it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Unit {
    pub minor: u32,
    /// Its GPU instance and compute instance.
    pub mig: Option<[u32; 2]>,
}

impl Unit {
    pub fn of(device: &Device) -> Self {
        Self { minor: device.gpu.minor.0, mig: device.mig.map(|mig| mig.ids) }
    }

    /// A MIG device overlaps its parent, but not its siblings.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.minor == other.minor && self.mig.zip(other.mig).is_none_or(|(a, b)| a == b)
    }
}

/// A holder or a waiter, as far as a decision depends on it.
#[derive(Clone, Debug)]
pub struct Party {
    pub hold: Hold,
    /// What it holds, or could use.
    pub units: Vec<Unit>,
    pub standing: Standing,
    /// The bytes that it books on each unit, if it has a share.
    pub share: Option<u64>,
    /// The key of its owner.
    pub owner: String,
    /// What each of its units counts as in a quota, in parts of [`WHOLE`].
    pub weight: u64,
    /// Its owner's quota, in the same parts.
    pub max_gpus: Option<u64>,
    /// A container that has joined a `rungpuctl run` is the same job, and books nothing more.
    pub job: Token,
    /// When it joined the queue. Only the order matters.
    pub arrival: (u64, Token),
    /// Whether so many later requests have been served first that it is now served by arrival.
    pub is_overdue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Holds,
    /// It holds, but is about to be gone.
    Ends,
    /// It wants this many of its units.
    Wants(usize),
}

impl Party {
    /// One without a share or a quota.
    pub fn new(hold: Hold, units: Vec<Unit>, standing: Standing, token: Token) -> Self {
        let (owner, arrival) = (String::new(), (0, token));
        Self {
            hold,
            units,
            standing,
            share: None,
            owner,
            weight: WHOLE,
            max_gpus: None,
            job: token,
            arrival,
            is_overdue: false,
        }
    }

    /// How many units it waits for.
    pub fn wants(&self) -> Option<usize> {
        match self.standing {
            Standing::Wants(count) => Some(count),
            _ => None,
        }
    }

    /// Whether it keeps `unit` from `request`, however much room is left on it.
    pub fn blocks(&self, request: &Self, unit: &Unit) -> bool {
        let mut overlapping = self.units.iter().filter(|held| held.overlaps(unit));
        match (self.share, request.share) {
            _ if [self.hold, request.hold].contains(&Hold::Monitor) => false,
            // An earlier waiter has the first claim to all the room that there is.
            (Some(_), Some(_)) => overlapping.any(|held| held != unit || self.wants().is_some()),
            (None, None) if !self.hold.conflicts_with(request.hold) => false,
            _ => overlapping.next().is_some(),
        }
    }

    /// Whether it has anything that `request` could use.
    pub fn is_in_the_way_of(&self, request: &Self) -> bool {
        let books = |unit| self.share.and(request.share).is_some() && self.units.contains(unit);
        request.units.iter().any(|unit| self.blocks(request, unit) || books(unit))
    }

    /// What this request may take. `others` are the holders, and the waiters that go before it.
    /// `memory` gives the size of a unit.
    ///
    /// All that such a waiter could use is kept for it, even what it would not need in the end.
    /// That is why a large request is never starved by small ones.
    pub fn available(&self, others: &[&Self], memory: &impl Fn(&Unit) -> u64) -> Vec<Unit> {
        let has_room = |unit: &Unit| {
            self.share
                .is_none_or(|share| booked(others, unit).saturating_add(share) <= memory(unit))
        };
        let is_free = |unit: &Unit| !others.iter().any(|other| other.blocks(self, unit));
        self.units.iter().copied().filter(|unit| is_free(unit) && has_room(unit)).collect()
    }

    pub fn is_met_by(&self, available: &[Unit]) -> bool {
        self.wants().is_some_and(|count| available.len() >= count)
    }
}

/// The bytes that the holders among `parties` have booked on `unit`.
pub fn booked(parties: &[&Party], unit: &Unit) -> u64 {
    let holders =
        parties.iter().filter(|party| party.wants().is_none() && party.units.contains(unit));
    let shares = BTreeSet::from_iter(
        holders.filter_map(|party| Some((party.job, &party.owner, party.share?))),
    );
    shares.into_iter().fold(0, |sum, (.., share)| sum.saturating_add(share))
}
