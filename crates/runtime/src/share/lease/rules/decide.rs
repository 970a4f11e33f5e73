//! Whether a request is granted, waits or is refused.

use std::time::Duration;

use super::claimant::{Arrival, Claimant, Stage, Unit};
use super::queue::{self, Turn, Usage};
use super::want::{Constraints, Want};
use crate::config::Order;
use crate::gpu::Device;
use crate::request::Token;

/// A holder that has been ending for this long is stuck, and nobody waits for it unasked.
pub const STUCK_AFTER: Duration = Duration::from_secs(60);

/// What a request finds when it looks at the ledger.
pub struct Snapshot {
    /// Holders and waiters, in any order.
    pub others: Vec<Claimant>,
    /// The request's own.
    pub arrival: Arrival,
    pub is_overdue: bool,
    pub waited: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    /// A grant is all or nothing.
    Grant {
        devices: Vec<Device<'a>>,
        /// The first waiter of each owner that this grant has overtaken.
        overtaken: Vec<Token>,
    },
    Wait(Obstacle),
    Refuse(Obstacle),
}

#[derive(Debug, PartialEq)]
pub struct Obstacle {
    pub cause: Cause,
    /// The grants that are in the way: of holders, and then of waiters in their order.
    pub in_the_way: Vec<Token>,
    /// How many of its GPUs are free.
    pub free: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Taken,
    /// Its GPUs are drained, or reserved for someone else.
    ShutOut,
    /// Its owner holds this much, in parts of a whole GPU, and may not have that much more.
    Quota {
        held: u64,
    },
    /// It would be over the quota even if its owner held nothing.
    TooLarge,
}

/// Where a request stands among the others.
struct Position<'a> {
    turn: Turn,
    /// The holders, and the waiters that it must yield to.
    ahead: Vec<&'a Claimant>,
    /// The waiters that are served after it.
    behind: Vec<&'a Claimant>,
}

pub fn decide<'a>(snapshot: &Snapshot, want: &Want<'a>, constraints: &Constraints) -> Decision<'a> {
    let mut me = want.claimant(constraints, snapshot.arrival);
    me.is_overdue = snapshot.is_overdue;
    let memory = |unit: &Unit| {
        let device = want.candidates.iter().find(|device| Unit::of(device) == *unit);
        device.and_then(Device::memory).unwrap_or(0)
    };
    let outside = want.outside_holders();
    let others = Vec::from_iter(snapshot.others.iter().chain(&outside));
    let mut position = Position::of(&me, &others, constraints.order);
    let available = me.available(&position.ahead, &memory);
    if position.turn == Turn::Due && me.is_met_by(&available) {
        let devices = want.choose(&available, &position.ahead, constraints);
        if fits_quota(&me, &devices, &others) {
            return Decision::Grant { devices, overtaken: overtaken(&me, &position.behind) };
        }
        position.turn = Turn::OverQuota;
    }

    let (cause, in_the_way) = cause(&me, &others, &position);
    let in_the_way = in_the_way.iter().map(|other| other.grant).collect();
    let obstacle = Obstacle { cause, in_the_way, free: available.len() };
    let asked_to_wait = constraints.wait.is_some();
    let is_hopeless = cause == Cause::TooLarge || cause == Cause::ShutOut && !asked_to_wait;
    if is_hopeless {
        return Decision::Refuse(obstacle);
    }
    if snapshot.waited < constraints.patience() {
        return Decision::Wait(obstacle);
    }
    // `docker restart` must not fail only because the old container is slow to end.
    let has_grace = !asked_to_wait
        && snapshot.waited < constraints.within_max_wait(STUCK_AFTER)
        && is_nearly_met(&me, &others, constraints.order, &memory);
    if has_grace { Decision::Wait(obstacle) } else { Decision::Refuse(obstacle) }
}

impl<'a> Position<'a> {
    fn of(me: &'a Claimant, others: &[&'a Claimant], order: Order) -> Self {
        let mut ahead = others.to_vec();
        ahead.retain(|other| !other.is_waiting());
        let mut places = queue::line_up(&[others, &[me]].concat(), order).into_iter();
        let mut turn = Turn::ShutOut;
        for place in places.by_ref() {
            if place.waiter.arrival == me.arrival {
                turn = place.turn;
                break;
            }
            if place.turn == Turn::Due {
                ahead.push(place.waiter);
            }
        }
        Self { turn, ahead, behind: places.map(|place| place.waiter).collect() }
    }
}

/// The queue takes it that a request gets the GPUs that are reserved for its owner. If it has had
/// to choose others, those may be over the quota.
fn fits_quota(me: &Claimant, devices: &[Device], others: &[&Claimant]) -> bool {
    if me.reserved.is_empty() {
        return true;
    }
    let holders = others.iter().copied().filter(|other| !other.is_waiting());
    let chosen = Claimant { units: devices.iter().map(Unit::of).collect(), ..me.clone() };
    Usage::of(holders).promise(&chosen) == Turn::Due
}

/// Why a request cannot be granted now, and who is the reason.
fn cause<'a>(
    me: &Claimant,
    others: &[&'a Claimant],
    position: &Position<'a>,
) -> (Cause, Vec<&'a Claimant>) {
    if me.max_gpus.is_some_and(|max| me.charge(me.reserved.len()) > max) {
        return (Cause::TooLarge, Vec::new());
    }
    match position.turn {
        Turn::ShutOut => (Cause::ShutOut, Vec::new()),
        Turn::OverQuota => {
            // A holder's arrival is zero, so the holders are among these and sort first.
            let mut own = others.to_vec();
            own.retain(|other| other.owner == me.owner && other.arrival < me.arrival);
            own.sort_by_key(|other| (other.is_waiting(), other.arrival.time));
            let holders = own.iter().copied().filter(|other| !other.is_waiting());
            (Cause::Quota { held: Usage::of(holders).total(&me.owner) }, own)
        }
        Turn::Due => {
            let mut in_the_way = position.ahead.clone();
            in_the_way.retain(|other| other.is_in_the_way_of(me));
            (Cause::Taken, in_the_way)
        }
    }
}

fn overtaken(me: &Claimant, behind: &[&Claimant]) -> Vec<Token> {
    let mut earlier = behind.to_vec();
    earlier.retain(|waiter| waiter.arrival < me.arrival && waiter.is_in_the_way_of(me));
    earlier.sort_by_key(|waiter| (&waiter.owner, waiter.arrival));
    earlier.dedup_by_key(|waiter| &waiter.owner);
    earlier.into_iter().map(|waiter| waiter.grant).collect()
}

/// Whether the request will be met without any running holder having to end: once those that are
/// ending are gone, and the waiters before it have taken what they can then.
fn is_nearly_met(
    me: &Claimant,
    others: &[&Claimant],
    order: Order,
    memory: &impl Fn(&Unit) -> u64,
) -> bool {
    let mut staying = others.to_vec();
    staying.retain(|other| other.stage != Stage::Ending);
    let position = Position::of(me, &staying, order);
    let mut then: Vec<Claimant> = Vec::new();
    for other in position.ahead {
        let mut other = other.clone();
        if let Some(count) = other.waits_for() {
            let mut units = other.available(&Vec::from_iter(&then), memory);
            if other.is_met_by(&units) {
                units.truncate(count);
                other.units = units;
                other.stage = Stage::Holding;
            }
        }
        then.push(other);
    }
    position.turn == Turn::Due && me.is_met_by(&me.available(&Vec::from_iter(&then), memory))
}
