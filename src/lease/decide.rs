//! Who gets which GPUs. No I/O: [`decide`] sees only the values that it is given.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::choice::{self, Free};
use crate::gpu::Device;
use crate::request::Hold;

/// Long enough for an engine to notice that the previous job has ended.
const DEFAULT_WAIT: Duration = Duration::from_secs(3);
/// A holder that has been ending for this long is stuck, and nobody waits for it unasked.
pub const STUCK_AFTER: Duration = Duration::from_secs(60);
/// In a choice, one process from outside the ledger outweighs any number of shared holders.
const BUSY_LOAD: u64 = 1 << 32;

/// What a request wants of the allocator.
pub struct Want<'a> {
    pub hold: Hold,
    pub candidates: Vec<Device<'a>>,
    /// How many of the candidates, unless it is all of them.
    pub count: Option<usize>,
    /// Whether it asked for `all`.
    pub is_all: bool,
    /// The candidates on which some process is computing.
    pub busy: Vec<Device<'a>>,
}

/// What a request finds when it looks at the ledger.
pub struct Snapshot {
    /// The holders, and then the waiters that are ahead of it, in their order.
    pub others: Vec<Party>,
    pub waited: Duration,
}

pub struct Policy {
    /// How long the request asked to wait, if it said so.
    pub wait: Option<Duration>,
    pub max_wait: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    /// A grant is all or nothing.
    Grant(Vec<Device<'a>>),
    Wait,
    Refuse,
}

pub fn decide<'a>(snapshot: &Snapshot, want: &Want<'a>, policy: &Policy) -> Decision<'a> {
    let (party, others) = (want.party(), &snapshot.others);
    let available = party.available(others);
    if party.is_met_by(&available) {
        return Decision::Grant(want.choose(&available, others));
    }
    // `docker restart` must not fail only because the old container is slow to end.
    let has_grace = || {
        policy.wait.is_none()
            && snapshot.waited < STUCK_AFTER.min(policy.max_wait)
            && party.is_nearly_met(others)
    };
    if snapshot.waited < policy.patience() || has_grace() {
        Decision::Wait
    } else {
        Decision::Refuse
    }
}

impl Policy {
    /// How long a request waits for running holders.
    pub fn patience(&self) -> Duration {
        self.wait.unwrap_or(DEFAULT_WAIT).min(self.max_wait)
    }
}

impl<'a> Want<'a> {
    pub fn party(&self) -> Party {
        let standing = Standing::Wants(self.count.unwrap_or(self.candidates.len()));
        Party { hold: self.hold, units: self.candidates.iter().map(Unit::of).collect(), standing }
    }

    fn choose(&self, available: &[Unit], others: &[Party]) -> Vec<Device<'a>> {
        let mut free = self.candidates.clone();
        free.retain(|device| available.contains(&Unit::of(device)));
        let Some(count) = self.count else { return free };
        let load = |device: &Device| {
            let holders =
                others.iter().filter(|other| !matches!(other.standing, Standing::Wants(_)));
            match holders.filter(|other| other.blocks(Hold::Exclusive, &Unit::of(device))).count() {
                0 if self.busy.contains(device) => BUSY_LOAD,
                sharers => sharers as u64,
            }
        };
        let closeness =
            free.iter().map(|a| free.iter().map(|b| a.closeness(b)).collect()).collect();
        let chosen =
            choice::choose(&Free { load: free.iter().map(load).collect(), closeness }, count);
        chosen.into_iter().filter_map(|index| free.get(index).copied()).collect()
    }
}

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
    pub fn blocks(&self, hold: Hold, unit: &Unit) -> bool {
        self.hold.conflicts_with(hold) && self.units.iter().any(|held| held.overlaps(unit))
    }

    /// What this request may take. `others` are the holders, and those who wait since before it.
    ///
    /// All that an earlier waiter could use is kept for it, even what it would not need in the
    /// end. That is why a large request is never starved by small ones.
    pub fn available(&self, others: &[Party]) -> Vec<Unit> {
        let is_free = |unit: &Unit| !others.iter().any(|other| other.blocks(self.hold, unit));
        self.units.iter().copied().filter(is_free).collect()
    }

    pub fn is_met_by(&self, available: &[Unit]) -> bool {
        matches!(self.standing, Standing::Wants(count) if available.len() >= count)
    }

    /// Whether this request will be met without any running holder having to end: once those that
    /// are ending are gone, and the waiters before it have taken what they can then.
    ///
    /// The waiters in `others` come after the holders, in their order of arrival.
    pub fn is_nearly_met(&self, others: &[Party]) -> bool {
        let mut then: Vec<Party> = Vec::new();
        for other in others {
            let mut available = other.available(&then);
            match other.standing {
                Standing::Ends => {}
                Standing::Wants(count) if other.is_met_by(&available) => {
                    available.truncate(count);
                    then.push(Party {
                        hold: other.hold,
                        units: available,
                        standing: Standing::Holds,
                    });
                }
                _ => then.push(other.clone()),
            }
        }
        self.is_met_by(&self.available(&then))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Three whole GPUs, and a fourth with two MIG devices.
    const UNITS: [Unit; 6] = {
        const fn unit(minor: u32, mig: Option<[u32; 2]>) -> Unit {
            Unit { minor, mig }
        }
        [
            unit(0, None),
            unit(1, None),
            unit(2, None),
            unit(3, None),
            unit(3, Some([1, 0])),
            unit(3, Some([2, 0])),
        ]
    };

    /// The model knows nothing of MIG: a unit is some of five cells, each a readers-writer lock.
    fn cells(units: &[Unit]) -> u8 {
        let of = |unit: &Unit| [1, 2, 4, 24, 8, 16][UNITS.iter().position(|u| u == unit).unwrap()];
        units.iter().fold(0, |cells, unit| cells | of(unit))
    }

    /// The cells that `parties` keep from a request with this hold.
    fn locked(parties: &[Party], hold: Hold) -> u8 {
        let held =
            |how| parties.iter().filter(|p| p.hold == how).fold(0, |all, p| all | cells(&p.units));
        match hold {
            Hold::Exclusive => held(Hold::Exclusive) | held(Hold::Shared),
            Hold::Shared => held(Hold::Exclusive),
            Hold::Monitor => 0,
        }
    }

    fn request() -> impl Strategy<Value = Party> {
        let hold = prop::sample::select(vec![
            Hold::Exclusive,
            Hold::Exclusive,
            Hold::Shared,
            Hold::Monitor,
        ]);
        (hold, prop::sample::subsequence(&UNITS[..], 1..=6), any::<prop::sample::Index>()).prop_map(
            |(hold, units, count)| Party {
                hold,
                standing: Standing::Wants(1 + count.index(units.len())),
                units,
            },
        )
    }

    /// Lets the waiter at `place` look at the ledger, and checks the answer against the model.
    fn poll(holders: &mut Vec<Party>, queue: &mut Vec<Party>, place: usize) {
        let (me, others) = (&queue[place], [&holders[..], &queue[..place]].concat());
        let Standing::Wants(count) = me.standing else { panic!("not a request") };
        let mut expected = me.units.clone();
        expected.retain(|unit| cells(&[*unit]) & locked(&others, me.hold) == 0);
        let available = me.available(&others);
        assert_eq!(available, expected);
        assert_eq!(me.is_met_by(&available), expected.len() >= count);
        if me.is_met_by(&available) {
            let units = available[..count].to_vec();
            holders.push(Party {
                hold: queue.remove(place).hold,
                units,
                standing: Standing::Holds,
            });
        }
    }

    #[test]
    fn decisions() {
        use Hold::{Exclusive, Monitor, Shared};
        use Standing::{Ends, Holds, Wants};
        let gpus = [0, 1, 2].map(crate::gpu::Gpu::sample);
        type Other = (Hold, &'static [usize], Standing);
        // The others; the request's hold, GPUs and count; how long it has waited; the answer.
        #[rustfmt::skip]
        let table: [(&[Other], Hold, &[usize], _, _, _); 11] = [
            (&[], Exclusive, &[0, 1, 2], Some(2), 0, "0-1"),
            (&[(Shared, &[0], Holds)], Exclusive, &[0, 1, 2], Some(2), 0, "1-2"),
            (&[(Shared, &[0], Holds)], Shared, &[0], None, 0, "0"),
            (&[(Shared, &[0], Holds)], Shared, &[0, 1], Some(1), 0, "1"),
            (&[(Exclusive, &[0], Holds)], Monitor, &[0, 1], None, 0, "0-1"),
            (&[(Exclusive, &[0], Holds)], Shared, &[0, 1], None, 2, "wait"),
            (&[(Exclusive, &[0], Holds)], Shared, &[0, 1], None, 3, "refuse"),
            (&[(Exclusive, &[0], Ends)], Shared, &[0], None, 59, "wait"),
            (&[(Exclusive, &[0], Ends)], Shared, &[0], None, 60, "refuse"),
            (&[(Exclusive, &[0, 1, 2], Wants(2))], Shared, &[2], None, 3, "wait"),
            (&[(Shared, &[0, 1], Holds), (Exclusive, &[0, 1, 2], Wants(2))], Shared, &[2], None, 3, "refuse"),
        ];
        for (row, (others, hold, among, count, waited, expected)) in table.into_iter().enumerate() {
            let party = |&(hold, units, standing): &Other| Party {
                hold,
                units: units.iter().map(|&gpu| UNITS[gpu]).collect(),
                standing,
            };
            let snapshot = Snapshot {
                others: others.iter().map(party).collect(),
                waited: Duration::from_secs(waited),
            };
            let candidates = among.iter().map(|&gpu| gpus[gpu].whole()).collect();
            let want = Want { hold, candidates, count, is_all: false, busy: Vec::new() };
            let answer =
                match decide(&snapshot, &want, &Policy { wait: None, max_wait: Duration::MAX }) {
                    Decision::Grant(devices) => Device::list(&devices),
                    Decision::Wait => "wait".into(),
                    Decision::Refuse => "refuse".into(),
                };
            assert_eq!(answer, expected, "row {row}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_history_agrees_with_a_lock_for_each_gpu(
            events in prop::collection::vec(
                (0..4u8, request(), any::<prop::sample::Index>()),
                0..60,
            ),
        ) {
            let (mut holders, mut queue) = (Vec::<Party>::new(), Vec::new());
            for (event, request, which) in events {
                match event {
                    0 => queue.push(request),
                    1 if !holders.is_empty() => drop(holders.remove(which.index(holders.len()))),
                    _ if !queue.is_empty() => {
                        let place = which.index(queue.len());
                        poll(&mut holders, &mut queue, place);
                    }
                    _ => {}
                }
                for (n, holder) in holders.iter().enumerate() {
                    prop_assert_eq!(cells(&holder.units) & locked(&holders[..n], holder.hold), 0);
                }
            }
        }

        #[test]
        fn the_first_waiter_is_served_when_those_before_it_end_whoever_comes_later(
            earlier in prop::collection::vec(request(), 0..5),
            first in request(),
            later in prop::collection::vec(request(), 0..20),
        ) {
            let mut holders = Vec::new();
            earlier.into_iter().for_each(|request| poll(&mut holders, &mut vec![request], 0));
            let (before, mut queue) = (holders.len(), vec![first]);
            for request in later {
                queue.push(request);
                let last = queue.len() - 1;
                poll(&mut holders, &mut queue, last);
            }
            holders.drain(..before);
            prop_assert!(queue[0].is_met_by(&queue[0].available(&holders)));
        }

        #[test]
        fn nearly_met_means_met_once_the_ending_are_gone_and_the_queue_has_moved(
            requests in prop::collection::vec((request(), any::<bool>()), 0..8),
            me in request(),
        ) {
            let (mut holders, mut queue) = (Vec::new(), Vec::new());
            for (request, ends) in requests {
                queue.push(request);
                let (last, held) = (queue.len() - 1, holders.len());
                poll(&mut holders, &mut queue, last);
                if ends && holders.len() > held {
                    holders[held].standing = Standing::Ends;
                }
            }
            let foreseen = me.is_nearly_met(&[&holders[..], &queue[..]].concat());
            holders.retain(|holder| holder.standing == Standing::Holds);
            let mut place = 0;
            while place < queue.len() {
                let waiting = queue.len();
                poll(&mut holders, &mut queue, place);
                place += usize::from(queue.len() == waiting);
            }
            prop_assert_eq!(me.is_met_by(&me.available(&[holders, queue].concat())), foreseen);
        }
    }
}
