//! What a request wants of the allocator, and the rules that it is under.

use std::time::Duration;

use super::choice::{self, Load};
use super::claimant::{self, Arrival, Claimant, Stage, Unit};
use super::restrictions::{Closure, Reserved, Restrictions};
use crate::config::{Order, WHOLE};
use crate::gpu::Device;
use crate::request::{Hold, Token};
use crate::share::lease::owner::Owner;

/// Long enough for an engine to notice that the previous job has ended.
const DEFAULT_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Want<'a> {
    pub hold: Hold,
    pub candidates: Vec<Device<'a>>,
    /// How many of the candidates, unless it is all of them.
    pub count: Option<usize>,
    /// The bytes that it wants of each.
    pub share: Option<u64>,
    /// The time limit that it has set itself.
    pub time: Option<Duration>,
    /// The one that its quota sets.
    pub max_time: Option<Duration>,
    /// Whether it asked for `all`.
    pub is_all: bool,
    /// Whether it is a monitor that cannot compute, which no quota counts.
    pub only_watches: bool,
    /// The candidates on which somebody computes without a lease.
    pub outside: Vec<Outside<'a>>,
    /// The candidates that it must not be granted before the driver has been asked about them.
    pub unasked: Vec<Device<'a>>,
    pub owner: Owner,
}

/// The processes that compute on one device without a lease.
#[derive(Clone)]
pub struct Outside<'a> {
    pub device: Device<'a>,
    /// The bytes that they have.
    pub memory: u64,
    /// If not, they only make it the last choice.
    pub is_in_the_way: bool,
    /// As a message names them.
    pub who: String,
}

#[derive(Clone, Debug, Default)]
pub struct Constraints {
    /// How long the request asked to wait, if it said so.
    pub wait: Option<Duration>,
    /// The longest that it may, if there is a limit.
    pub max_wait: Option<Duration>,
    pub order: Order,
    /// The quota of its owner, in parts of [`WHOLE`].
    pub max_gpus: Option<u64>,
    pub restrictions: Restrictions,
    /// The same reservations, by unit.
    pub reserved: Reserved,
}

impl Constraints {
    /// How long a request waits for running holders.
    pub fn patience(&self) -> Duration {
        self.within_max_wait(self.wait.unwrap_or(DEFAULT_WAIT))
    }

    pub(super) fn within_max_wait(&self, wait: Duration) -> Duration {
        self.max_wait.map_or(wait, |max| wait.min(max))
    }
}

impl<'a> Want<'a> {
    /// The candidates that it may take, once they are free.
    pub fn admitted(&self, constraints: &Constraints) -> Vec<Device<'a>> {
        let mut admitted = self.candidates.clone();
        admitted.retain(|device| self.closure(device, constraints).is_none());
        // Of GPUs of different sizes, a share may fit the quota only on the larger.
        let Some(max_gpus) = constraints.max_gpus.filter(|_| self.share.is_some()) else {
            return admitted;
        };
        let count = self.count.unwrap_or(admitted.len());
        let mut fitting = admitted.clone();
        fitting.retain(|device| {
            let is_reserved = constraints.restrictions.of(device).is_some();
            is_reserved || count as u64 * self.weight(&[*device]) <= max_gpus
        });
        if fitting.len() >= count { fitting } else { admitted }
    }

    /// The candidates that a drain, a reservation or a booking keeps it from.
    pub fn kept_from(&self, constraints: &Constraints) -> Vec<Device<'a>> {
        let mut closed = self.candidates.clone();
        closed.retain(|device| self.closure(device, constraints).is_some());
        closed
    }

    /// Why a drain, a reservation or a booking keeps it from the device, if one does.
    pub fn closure<'c>(
        &self,
        device: &Device,
        constraints: &'c Constraints,
    ) -> Option<Closure<'c>> {
        if self.hold == Hold::Monitor {
            return None;
        }
        constraints.restrictions.closure(device, &self.owner, self.time)
    }

    /// How many devices it needs. `all` leaves out those that do not admit it.
    pub fn needed(&self, constraints: &Constraints) -> usize {
        match self.count {
            Some(count) => count,
            None if self.is_all => self.admitted(constraints).len().max(1),
            None => self.candidates.len(),
        }
    }

    /// What each of these devices would count as, in parts of [`WHOLE`].
    pub fn weight(&self, devices: &[Device]) -> u64 {
        if self.only_watches {
            return 0;
        }
        let smallest = devices.iter().filter_map(Device::memory).min();
        match (self.share, smallest) {
            (Some(share), Some(size)) if size > 0 => share.min(size).saturating_mul(WHOLE) / size,
            _ => WHOLE,
        }
    }

    /// The request as a waiter.
    pub fn claimant(&self, constraints: &Constraints, arrival: Arrival) -> Claimant {
        let admitted = self.admitted(constraints);
        constraints.reserved.mark(Claimant {
            hold: self.hold,
            reserved: Vec::new(),
            units: admitted.iter().map(Unit::of).collect(),
            stage: Stage::Waiting(self.needed(constraints)),
            share: self.share,
            owner: self.owner.key(),
            weight: self.weight(&admitted),
            max_gpus: constraints.max_gpus,
            grant: arrival.token,
            arrival,
            is_overdue: false,
        })
    }

    /// The outside processes that are in its way, as holders. To a share they are another share.
    pub fn outside_holders(&self) -> Vec<Claimant> {
        let holder = |outside: &Outside| Claimant {
            hold: if self.share.is_some() { Hold::Shared } else { Hold::Exclusive },
            units: vec![Unit::of(&outside.device)],
            reserved: Vec::new(),
            stage: Stage::Holding,
            share: self.share.map(|_| outside.memory),
            owner: String::new(),
            weight: 0,
            max_gpus: None,
            grant: Token(0),
            arrival: Arrival { time: Duration::ZERO, token: Token(0) },
            is_overdue: false,
        };
        self.outside.iter().filter(|outside| outside.is_in_the_way).map(holder).collect()
    }

    /// The devices that it takes out of those that are available.
    pub fn choose(
        &self,
        available: &[Unit],
        others: &[&Claimant],
        constraints: &Constraints,
    ) -> Vec<Device<'a>> {
        let mut free = self.candidates.clone();
        free.retain(|device| available.contains(&Unit::of(device)));
        let Some(count) = self.count else { return free };
        let closeness_of = |device: &Device| free.iter().map(|it| device.closeness(it)).collect();
        let described = choice::Free {
            load: free.iter().map(|device| self.load(device, others, constraints)).collect(),
            closeness: free.iter().map(closeness_of).collect(),
        };
        let chosen = choice::choose(&described, count);
        chosen.into_iter().filter_map(|index| free.get(index).copied()).collect()
    }

    fn load(&self, device: &Device, others: &[&Claimant], constraints: &Constraints) -> Load {
        let unit = Unit::of(device);
        let uses_it = |other: &Claimant| {
            !other.is_waiting()
                && other.hold != Hold::Monitor
                && other.units.iter().any(|held| held.overlaps(&unit))
        };
        let sharers = others.iter().filter(|other| uses_it(other)).count() as u64;
        let mut load = Load {
            with_outsider: u32::from(self.outside.iter().any(|it| it.device == *device)),
            // If it is reserved and we may take it, it is reserved for us.
            not_reserved: u32::from(constraints.restrictions.of(device).is_none()),
            booked: u32::from(constraints.restrictions.next_booking(device, &self.owner).is_some()),
            ..Load::default()
        };
        // Shares are packed, so that whole GPUs stay free. Others are spread.
        if self.share.is_some() {
            let booked = claimant::booked(others, &unit);
            load.broken_into = u32::from(sharers == 0);
            load.crowding = device.memory().unwrap_or(0).saturating_sub(booked) >> 20;
        } else {
            load.crowding = sharers;
        }
        load
    }
}
