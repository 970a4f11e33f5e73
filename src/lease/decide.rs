//! Who gets which GPUs. No I/O: [`decide`] sees only the values that it is given.

use std::time::Duration;

use super::choice::{self, Free};
use super::closures::Closures;
use super::owner::Owner;
use super::party::{self, Party, Standing, Unit};
use super::queue::{self, Turn, Usage};
use crate::config::{Order, WHOLE};
use crate::gpu::Device;
use crate::request::{Hold, Token};

/// Long enough for an engine to notice that the previous job has ended.
const DEFAULT_WAIT: Duration = Duration::from_secs(3);
/// A holder that has been ending for this long is stuck, and nobody waits for it unasked.
pub const STUCK_AFTER: Duration = Duration::from_secs(60);

/// What a request wants of the allocator.
#[derive(Clone)]
pub struct Want<'a> {
    pub hold: Hold,
    pub candidates: Vec<Device<'a>>,
    /// How many of the candidates, unless it is all of them.
    pub count: Option<usize>,
    /// The bytes that it wants of each.
    pub share: Option<u64>,
    /// Whether it asked for `all`.
    pub is_all: bool,
    /// Whether it is a monitor that cannot compute, which no quota counts.
    pub only_watches: bool,
    /// The GPUs on which some process is computing.
    pub busy: Vec<Device<'a>>,
    pub owner: Owner,
}

/// What a request finds when it looks at the ledger.
pub struct Snapshot {
    /// Holders and waiters, in any order.
    pub others: Vec<Party>,
    /// The request's own place among the arrivals.
    pub arrival: (u64, Token),
    pub is_overdue: bool,
    pub waited: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// How long the request asked to wait, if it said so.
    pub wait: Option<Duration>,
    /// The longest that it may, if there is a limit.
    pub max_wait: Option<Duration>,
    pub order: Order,
    /// The quota of its owner, in parts of [`WHOLE`].
    pub max_gpus: Option<u64>,
    pub closures: Closures,
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    /// A grant is all or nothing.
    Grant {
        devices: Vec<Device<'a>>,
        /// The first waiter of each owner that this grant has overtaken.
        passed: Vec<Token>,
    },
    Wait(Obstacle),
    Refuse(Obstacle),
}

#[derive(Debug, PartialEq)]
pub struct Obstacle {
    pub cause: Cause,
    /// The jobs that are in the way: holders, and then waiters in their order.
    pub jobs: Vec<Token>,
    /// How many of its GPUs are free.
    pub free: usize,
    /// Its place in the queue, from 1.
    pub place: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Taken,
    /// Its GPUs are drained, or reserved for someone else.
    Closed,
    /// Its owner holds this much, in parts of [`WHOLE`], and may not have that much more.
    Quota {
        held: u64,
    },
    /// It would be over the quota even if its owner held nothing.
    TooLarge,
}

pub fn decide<'a>(snapshot: &Snapshot, want: &Want<'a>, policy: &Policy) -> Decision<'a> {
    let me = Party { is_overdue: snapshot.is_overdue, ..want.party(policy, snapshot.arrival) };
    let memory = |unit: &Unit| {
        let device = want.candidates.iter().find(|device| Unit::of(device) == *unit);
        device.and_then(Device::memory).unwrap_or(0)
    };
    let everyone = Vec::from_iter(snapshot.others.iter().chain([&me]));
    let (turn, ahead, behind) = standing_of(&me, &everyone, policy.order);
    let available = me.available(&ahead, &memory);
    if turn == Turn::Due && me.is_met_by(&available) {
        let devices = want.choose(&available, &ahead, policy);
        return Decision::Grant { passed: overtaken(&me, &behind), devices };
    }

    let own = snapshot.others.iter().filter(|party| party.owner == me.owner);
    let (own_holders, mut own_waiters): (Vec<_>, Vec<_>) = own.partition(|it| it.wants().is_none());
    own_waiters.retain(|party| party.arrival < me.arrival);
    own_waiters.sort_by_key(|party| party.arrival);
    let (cause, jobs) = match turn {
        _ if me.max_gpus.is_some_and(|max| want.number(policy) as u64 * me.weight > max) => {
            (Cause::TooLarge, Vec::new())
        }
        Turn::Closed => (Cause::Closed, Vec::new()),
        Turn::OverQuota => (
            Cause::Quota { held: Usage::of(&own_holders).total(&me.owner) },
            [own_holders, own_waiters].concat(),
        ),
        Turn::Due => (
            Cause::Taken,
            ahead.iter().copied().filter(|party| party.is_in_the_way_of(&me)).collect(),
        ),
    };
    let place = everyone.iter().filter(|party| party.wants().is_some()).count() - behind.len();
    let jobs = jobs.iter().map(|party| party.job).collect();
    let obstacle = Obstacle { cause, jobs, free: available.len(), place };
    // `docker restart` must not fail only because the old container is slow to end.
    let has_grace = || {
        policy.wait.is_none()
            && snapshot.waited < STUCK_AFTER.min(policy.max_wait.unwrap_or(Duration::MAX))
            && is_nearly_met(&me, &everyone, policy.order, &memory)
    };
    let is_hopeless = cause == Cause::TooLarge || cause == Cause::Closed && policy.wait.is_none();
    match !is_hopeless && (snapshot.waited < policy.patience() || has_grace()) {
        true => Decision::Wait(obstacle),
        false => Decision::Refuse(obstacle),
    }
}

/// Its turn; the holders and the waiters that it must yield to; and the waiters after it.
fn standing_of<'p>(
    me: &Party,
    everyone: &[&'p Party],
    order: Order,
) -> (Turn, Vec<&'p Party>, Vec<&'p Party>) {
    let mut places = queue::line_up(everyone, order).into_iter();
    let mut ahead =
        Vec::from_iter(everyone.iter().copied().filter(|party| party.wants().is_none()));
    while let Some(place) = places.next() {
        if place.party.arrival == me.arrival {
            return (place.turn, ahead, places.map(|place| place.party).collect());
        }
        ahead.extend((place.turn == Turn::Due).then_some(place.party));
    }
    (Turn::Closed, ahead, Vec::new())
}

fn overtaken(me: &Party, behind: &[&Party]) -> Vec<Token> {
    let mut passed = Vec::from_iter(
        behind.iter().filter(|party| party.arrival < me.arrival && party.is_in_the_way_of(me)),
    );
    passed.sort_by_key(|party| (&party.owner, party.arrival));
    passed.dedup_by_key(|party| &party.owner);
    passed.into_iter().map(|party| party.job).collect()
}

/// Whether the request will be met without any running holder having to end: once those that are
/// ending are gone, and the waiters before it have taken what they can then.
fn is_nearly_met(
    me: &Party,
    everyone: &[&Party],
    order: Order,
    memory: &impl Fn(&Unit) -> u64,
) -> bool {
    let staying =
        Vec::from_iter(everyone.iter().copied().filter(|party| party.standing != Standing::Ends));
    let (turn, ahead, _) = standing_of(me, &staying, order);
    let mut then: Vec<Party> = Vec::new();
    for &other in &ahead {
        let mut party = other.clone();
        if let Some(count) = other.wants() {
            let mut units = other.available(&Vec::from_iter(&then), memory);
            if other.is_met_by(&units) {
                units.truncate(count);
                (party.units, party.standing) = (units, Standing::Holds);
            }
        }
        then.push(party);
    }
    turn == Turn::Due && me.is_met_by(&me.available(&Vec::from_iter(&then), memory))
}

impl Policy {
    /// How long a request waits for running holders.
    pub fn patience(&self) -> Duration {
        self.wait.unwrap_or(DEFAULT_WAIT).min(self.max_wait.unwrap_or(Duration::MAX))
    }
}

impl<'a> Want<'a> {
    /// The candidates that admit it. Of GPUs of different sizes, a share may fit the quota only
    /// on the larger.
    pub fn open(&self, policy: &Policy) -> Vec<Device<'a>> {
        let mut open = self.candidates.clone();
        open.retain(|device| {
            self.hold == Hold::Monitor || policy.closures.admit(device, &self.owner)
        });
        let count = self.count.unwrap_or(open.len());
        let fits = |device: &Device| {
            policy.max_gpus.is_none_or(|max| count as u64 * self.weight(&[*device]) <= max)
        };
        let fitting = Vec::from_iter(open.iter().copied().filter(fits));
        if fitting.len() >= count { fitting } else { open }
    }

    /// How many devices it needs. `all` leaves out those that are closed.
    pub fn number(&self, policy: &Policy) -> usize {
        let named =
            || if self.is_all { self.open(policy).len().max(1) } else { self.candidates.len() };
        self.count.unwrap_or_else(named)
    }

    /// What each of these devices would count as, in parts of [`WHOLE`].
    pub fn weight(&self, devices: &[Device]) -> u64 {
        let smallest = devices.iter().filter_map(Device::memory).min().filter(|size| *size > 0);
        match self.share.zip(smallest) {
            _ if self.only_watches => 0,
            Some((share, size)) => share.min(size).saturating_mul(WHOLE) / size,
            None => WHOLE,
        }
    }

    pub fn party(&self, policy: &Policy, arrival: (u64, Token)) -> Party {
        let open = self.open(policy);
        let (units, wants) =
            (open.iter().map(Unit::of).collect(), Standing::Wants(self.number(policy)));
        Party {
            share: self.share,
            owner: self.owner.key(),
            weight: self.weight(&open),
            max_gpus: policy.max_gpus,
            arrival,
            ..Party::new(self.hold, units, wants, arrival.1)
        }
    }

    fn choose(&self, available: &[Unit], others: &[&Party], policy: &Policy) -> Vec<Device<'a>> {
        let mut free = self.candidates.clone();
        free.retain(|device| available.contains(&Unit::of(device)));
        let Some(count) = self.count else { return free };
        // The lower the better. Each reason outweighs all of those after it.
        let load = |device: &Device| {
            let unit = Unit::of(device);
            let shares_it = |other: &&&Party| {
                other.wants().is_none()
                    && other.hold != Hold::Monitor
                    && other.units.iter().any(|its| its.overlaps(&unit))
            };
            let sharers = others.iter().filter(shares_it).count() as u64;
            let room = device.memory().unwrap_or(0).saturating_sub(party::booked(others, &unit));
            let has_outsider = sharers == 0 && self.busy.contains(device);
            let is_not_reserved = policy.closures.of(device).is_none();
            // Shares are packed, so that whole GPUs stay free. Others are spread.
            let crowding = if self.share.is_some() {
                (u64::from(sharers == 0) << 31) + (room >> 20)
            } else {
                sharers
            };
            (u64::from(has_outsider) << 52) + (u64::from(is_not_reserved) << 42) + crowding
        };
        let closeness =
            free.iter().map(|a| free.iter().map(|b| a.closeness(b)).collect()).collect();
        let chosen =
            choice::choose(&Free { load: free.iter().map(load).collect(), closeness }, count);
        chosen.into_iter().filter_map(|index| free.get(index).copied()).collect()
    }
}
