//! Holders and waiters as plain data, and which of them stand in each other's way.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::gpu::Device;
use crate::request::{Hold, Token};

/// A GPU, or one MIG device of it, as the ledger records it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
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
        let are_siblings = self.mig.zip(other.mig).is_some_and(|(ours, theirs)| ours != theirs);
        self.minor == other.minor && !are_siblings
    }
}

/// When a request joined the queue. The token settles a tie.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Arrival {
    /// On the boot clock. A holder has zero.
    pub time: Duration,
    pub token: Token,
}

/// A holder or a waiter, as far as a decision depends on it.
#[derive(Clone, Debug)]
pub struct Claimant {
    pub hold: Hold,
    /// What it holds, or could use.
    pub units: Vec<Unit>,
    /// Those of them that are reserved for its owner, and so outside the quota.
    pub reserved: Vec<Unit>,
    pub stage: Stage,
    /// The bytes that it books on each unit, if it has a share.
    pub share: Option<u64>,
    /// The key of its owner.
    pub owner: String,
    /// What each of its units counts as in a quota, in parts of a whole GPU.
    pub weight: u64,
    /// Its owner's quota, in the same parts.
    pub max_gpus: Option<u64>,
    /// The token under which its GPUs were granted. A container that has joined a `rungpuctl run`
    /// has that run's, and so books nothing more.
    pub grant: Token,
    pub arrival: Arrival,
    /// Whether so many later requests have been served first that it is now served by arrival.
    pub is_overdue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It waits for this many of its units.
    Waiting(usize),
    Holding,
    /// It holds, but is about to be gone.
    Ending,
}

impl Claimant {
    /// How many units it waits for.
    pub fn waits_for(&self) -> Option<usize> {
        match self.stage {
            Stage::Waiting(count) => Some(count),
            Stage::Holding | Stage::Ending => None,
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.waits_for().is_some()
    }

    /// Whether it waits for only some of its units, so that it is not yet known which it gets.
    pub fn has_a_choice(&self) -> bool {
        self.waits_for().is_some_and(|count| count < self.units.len())
    }

    /// What a waiter would count as in its quota, if it got this many reserved units.
    pub fn charge(&self, reserved: usize) -> u64 {
        self.waits_for().unwrap_or(0).saturating_sub(reserved) as u64 * self.weight
    }

    /// Whether it keeps `unit` from `request`, however much room is left on it.
    pub fn blocks(&self, request: &Self, unit: &Unit) -> bool {
        if self.hold == Hold::Monitor || request.hold == Hold::Monitor {
            return false;
        }
        let mut overlapping = self.units.iter().filter(|held| held.overlaps(unit));
        match (self.share, request.share) {
            // An earlier waiter has the first claim to all the room that there is.
            (Some(_), Some(_)) => overlapping.any(|held| held != unit || self.is_waiting()),
            (None, None) if !self.hold.conflicts_with(request.hold) => false,
            _ => overlapping.next().is_some(),
        }
    }

    /// Whether it keeps from `request` all that it could use.
    pub fn blocks_all_of(&self, request: &Self) -> bool {
        request.units.iter().all(|unit| self.blocks(request, unit))
    }

    /// Whether it has anything that `request` could use.
    pub fn is_in_the_way_of(&self, request: &Self) -> bool {
        request.units.iter().any(|unit| self.is_in_the_way_on(request, unit))
    }

    /// Whether it keeps `unit` from `request`, or takes up room on it.
    pub fn is_in_the_way_on(&self, request: &Self, unit: &Unit) -> bool {
        let both_are_shares = self.share.is_some() && request.share.is_some();
        self.blocks(request, unit) || both_are_shares && self.units.contains(unit)
    }

    /// What this request may take. `others` are the holders, and the waiters that go before it.
    /// `memory` gives the size of a unit.
    ///
    /// All that such a waiter could use is kept for it, even what it would not need in the end.
    /// That is why a large request is never starved by small ones.
    pub fn available(&self, others: &[&Self], memory: &impl Fn(&Unit) -> u64) -> Vec<Unit> {
        let has_room = |unit: &Unit| match self.share {
            Some(share) => booked(others, unit).saturating_add(share) <= memory(unit),
            None => true,
        };
        let is_free = |unit: &Unit| !others.iter().any(|other| other.blocks(self, unit));
        self.units.iter().copied().filter(|unit| is_free(unit) && has_room(unit)).collect()
    }

    pub fn is_met_by(&self, available: &[Unit]) -> bool {
        self.waits_for().is_some_and(|count| available.len() >= count)
    }

    /// Whether it waits for more units than admit it at all.
    pub fn is_shut_out(&self) -> bool {
        self.waits_for().is_some_and(|count| count > self.units.len())
    }
}

/// The bytes that the holders among `claimants` have booked on `unit`.
pub fn booked(claimants: &[&Claimant], unit: &Unit) -> u64 {
    let mut counted = BTreeSet::new();
    let mut bytes = 0u64;
    for holder in claimants.iter().filter(|it| !it.is_waiting() && it.units.contains(unit)) {
        if let Some(share) = holder.share
            && counted.insert((holder.grant, &holder.owner, share))
        {
            bytes = bytes.saturating_add(share);
        }
    }
    bytes
}
