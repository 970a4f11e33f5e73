//! `decide`, by example and over random histories.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::config::{Order, WHOLE};
use crate::gpu::{Device, Gpu, Mig};
use crate::request::Hold::{self, Exclusive, Monitor, Shared};
use crate::request::Token;
use crate::share::lease::{Basis, Owner};

const GIB: u64 = 1 << 30;

/// Three whole GPUs of 80 GiB, and a fourth with two MIG devices of 40.
fn gpus() -> Vec<Gpu> {
    let mig = |slot: u32| Mig {
        slot,
        uuid: format!("MIG-{slot}"),
        ids: [slot + 1, 0],
        memory: Some(40 * GIB),
        ..Mig::default()
    };
    let mut gpus = Vec::from([0, 1, 2, 3].map(Gpu::sample));
    gpus[3].migs = Some(vec![mig(0), mig(1)]);
    gpus
}

fn devices(gpus: &[Gpu]) -> Vec<Device<'_>> {
    gpus.iter().flat_map(|gpu| [gpu.whole()].into_iter().chain(gpu.slices())).collect()
}

#[derive(Clone, Debug)]
struct Ask {
    owner: &'static str,
    hold: Hold,
    among: Vec<usize>,
    count: Option<usize>,
    /// In GiB.
    share: Option<u64>,
}

fn ask(owner: &'static str, hold: Hold, among: &[usize], count: Option<usize>) -> Ask {
    Ask { owner, hold, among: among.into(), count, share: None }
}

fn share(owner: &'static str, size: u64) -> Ask {
    Ask { share: Some(size), ..ask(owner, Shared, &[0, 1], Some(1)) }
}

/// A ledger in memory.
struct Server<'a> {
    devices: Vec<Device<'a>>,
    constraints: Constraints,
    holders: Vec<Claimant>,
    queue: Vec<(Ask, u64)>,
    passes: BTreeMap<Token, u32>,
    clock: u64,
}

impl<'a> Server<'a> {
    fn new(gpus: &'a [Gpu], constraints: Constraints) -> Self {
        Self {
            devices: devices(gpus),
            constraints,
            holders: Vec::new(),
            queue: Vec::new(),
            passes: BTreeMap::new(),
            clock: 0,
        }
    }

    fn want(&self, ask: &Ask) -> Want<'a> {
        Want {
            hold: ask.hold,
            candidates: ask.among.iter().map(|&index| self.devices[index]).collect(),
            count: ask.count,
            share: ask.share.map(|size| size * GIB),
            time: None,
            is_all: false,
            max_time: None,
            only_watches: ask.hold == Monitor,
            outside: Vec::new(),
            unasked: Vec::new(),
            owner: Owner { name: ask.owner.into(), basis: Basis::User },
        }
    }

    fn claimant(&self, (ask, arrival): &(Ask, u64)) -> Claimant {
        let token = Token((*arrival).into());
        let is_overdue = self.passes.get(&token).is_some_and(|passes| *passes >= 8);
        Claimant {
            is_overdue,
            ..self
                .want(ask)
                .claimant(&self.constraints, Arrival { time: Duration::from_secs(*arrival), token })
        }
    }

    fn arrive(&mut self, ask: Ask, waited: u64) -> String {
        self.clock += 1;
        self.queue.push((ask, self.clock));
        self.look(self.queue.len() - 1, waited)
    }

    /// Lets the waiter at `place` decide.
    fn look(&mut self, place: usize, waited: u64) -> String {
        let (me, want) = (self.claimant(&self.queue[place]), self.want(&self.queue[place].0));
        let waiters = self
            .queue
            .iter()
            .map(|waiter| self.claimant(waiter))
            .filter(|other| other.grant != me.grant);
        let others = self.holders.iter().cloned().chain(waiters).collect();
        let snapshot = Snapshot {
            others,
            arrival: me.arrival,
            is_overdue: me.is_overdue,
            waited: Duration::from_secs(waited),
        };
        let answer = match decide(&snapshot, &want, &self.constraints) {
            Decision::Wait(obstacle) => {
                return if obstacle.cause == Cause::Taken { "wait" } else { "held back" }.into();
            }
            Decision::Refuse(_) => "refuse".into(),
            Decision::Grant { devices, overtaken } => {
                overtaken.into_iter().for_each(|token| *self.passes.entry(token).or_default() += 1);
                let (units, weight) =
                    (devices.iter().map(Unit::of).collect(), want.weight(&devices));
                self.holders.push(Claimant { units, weight, stage: Stage::Holding, ..me });
                Device::list(&devices)
            }
        };
        self.queue.remove(place);
        answer
    }

    fn serve_all(&mut self) {
        while (0..self.queue.len())
            .any(|place| !["wait", "held back"].contains(&&*self.look(place, 0)))
        {}
    }

    /// This knows nothing of the rules under test. A unit is some of five cells of memory.
    fn check(&self) {
        let cells = |unit: &Unit| match unit.mig {
            Some([instance, _]) => 4 << instance,
            None => [1, 2, 4, 24][unit.minor as usize],
        };
        let users = Vec::from_iter(self.holders.iter().filter(|holder| holder.hold != Monitor));
        for cell in [1, 2, 4, 8, 16] {
            let here = Vec::from_iter(
                users.iter().filter(|user| user.units.iter().any(|unit| cells(unit) & cell != 0)),
            );
            let shares = Vec::from_iter(here.iter().filter_map(|user| user.share));
            assert!(
                here.len() < 2 || here.iter().all(|user| user.hold == Shared),
                "granted twice: {here:?}"
            );
            assert!(
                shares.is_empty() || shares.len() == here.len(),
                "a share has company: {here:?}"
            );
            assert!(
                shares.iter().sum::<u64>() <= if cell < 8 { 80 } else { 40 } * GIB,
                "overbooked: {here:?}"
            );
        }
        for owner in ["ann", "bob", "cy"] {
            let on = |device: &Device| {
                let theirs = users
                    .iter()
                    .filter(|user| user.owner == owner && user.units.contains(&Unit::of(device)));
                theirs
                    .map(|user| {
                        user.share
                            .map_or(1.0, |share| share as f64 / device.memory().unwrap() as f64)
                    })
                    .sum::<f64>()
                    .min(1.0)
            };
            let held: f64 = self.devices.iter().map(on).sum();
            assert!(
                self.constraints
                    .max_gpus
                    .is_none_or(|max| held <= max as f64 / WHOLE as f64 + 1e-4),
                "{owner} holds {held}"
            );
        }
    }
}

#[test]
fn decisions() {
    let (gpus, all) = (gpus(), &[0, 1, 2]);
    let count = |owner, count| ask(owner, Exclusive, all, Some(count));
    let named = |owner, hold, among: &[usize]| ask(owner, hold, among, None);
    // The quota; those who came earlier; the request; how long it has waited; the answer.
    #[rustfmt::skip]
    let table = [
        (None, vec![], count("ann", 2), 0, "0-1"),
        (None, vec![named("bob", Shared, &[0])], count("ann", 2), 0, "1-2"),
        (None, vec![named("bob", Shared, &[0])], named("ann", Shared, &[0]), 0, "0"),
        (None, vec![named("bob", Shared, &[0])], ask("ann", Shared, all, Some(1)), 0, "1"),
        (None, vec![count("bob", 3)], named("ann", Monitor, all), 0, "0-2"),
        (None, vec![count("bob", 1)], named("ann", Shared, all), 2, "wait"),
        (None, vec![count("bob", 1)], named("ann", Shared, all), 3, "refuse"),
        (None, vec![count("bob", 2), count("cy", 2)], named("ann", Shared, &[2]), 3, "refuse"),
        (None, vec![named("bob", Exclusive, &[4])], named("ann", Exclusive, &[5]), 0, "3:1"),
        (None, vec![named("bob", Exclusive, &[4])], named("ann", Exclusive, &[3]), 0, "wait"),
        (None, vec![share("bob", 50), share("bob", 60)], share("ann", 20), 0, "1"),
        (None, vec![share("bob", 50), share("bob", 60)], share("ann", 31), 0, "wait"),
        (None, vec![share("bob", 10)], named("ann", Shared, &[0]), 0, "wait"),
        (None, vec![named("bob", Shared, &[0])], share("ann", 10), 0, "1"),
        (Some(2), vec![], count("ann", 3), 0, "refuse"),
        (Some(2), vec![count("ann", 2)], count("ann", 1), 0, "held back"),
        (Some(2), vec![count("ann", 2), count("ann", 2)], count("bob", 1), 0, "2"),
        (Some(2), vec![count("ann", 1), count("ann", 2)], count("ann", 1), 0, "held back"),
        (Some(1), vec![named("ann", Shared, &[0])], named("ann", Shared, &[0]), 0, "0"),
        (Some(1), vec![count("ann", 1), named("ann", Shared, &[2])], named("ann", Shared, &[2]), 0, "held back"),
        (Some(1), vec![share("ann", 40)], share("ann", 40), 0, "0"),
        (Some(1), vec![count("ann", 1)], named("ann", Monitor, all), 0, "0-2"),
    ];
    for (row, (quota, earlier, request, waited, expected)) in table.into_iter().enumerate() {
        let mut server = Server::new(
            &gpus,
            Constraints { max_gpus: quota.map(|gpus: u64| gpus * WHOLE), ..Constraints::default() },
        );
        earlier.into_iter().for_each(|ask| drop(server.arrive(ask, 0)));
        assert_eq!(server.arrive(request, waited), expected, "row {row}");
    }
}

#[test]
fn a_holder_that_is_ending_is_waited_for_a_minute_even_at_the_quota() {
    for (waited, expected) in [(59, "held back"), (60, "refuse")] {
        let gpus = gpus();
        let mut server =
            Server::new(&gpus, Constraints { max_gpus: Some(WHOLE), ..Constraints::default() });
        server.arrive(ask("ann", Exclusive, &[0, 1], Some(1)), 0);
        server.holders[0].stage = Stage::Ending;
        assert_eq!(server.arrive(ask("ann", Exclusive, &[0, 1], Some(1)), waited), expected);
    }
}

fn any_ask() -> impl Strategy<Value = Ask> {
    let owner = prop::sample::select(vec!["ann", "bob", "cy"]);
    let hold = prop::sample::select(vec![Exclusive, Exclusive, Shared, Shared, Monitor]);
    // A request never names a GPU together with its parts.
    let among = prop_oneof![
        prop::sample::subsequence(vec![0, 1, 2, 3], 1..=4),
        prop::sample::subsequence(vec![0, 1, 2, 4, 5], 1..=5)
    ];
    let share = prop::option::of(prop::sample::select(vec![10, 20, 30, 40]));
    (owner, hold, among, any::<prop::sample::Index>(), share).prop_map(
        |(owner, hold, among, count, share)| {
            let share = share.filter(|_| hold == Shared && !among.contains(&3));
            Ask { owner, hold, count: Some(1 + count.index(among.len())), among, share }
        },
    )
}

fn any_policy() -> impl Strategy<Value = Constraints> {
    let order = prop::sample::select(vec![Order::Arrival, Order::Fair]);
    (order, prop::option::of(1..8u64)).prop_map(|(order, halves)| Constraints {
        order,
        max_gpus: halves.map(|halves| halves * WHOLE / 2),
        wait: Some(Duration::MAX),
        ..Constraints::default()
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_history_grants_twice_overbooks_or_exceeds_a_quota(
        constraints in any_policy(),
        events in prop::collection::vec((0..4u8, any_ask(), any::<prop::sample::Index>()), 0..50),
    ) {
        let gpus = gpus();
        let mut server = Server::new(&gpus, constraints);
        for (event, ask, which) in events {
            match event {
                0 | 1 => drop(server.arrive(ask, 0)),
                2 if !server.holders.is_empty() => drop(server.holders.remove(which.index(server.holders.len()))),
                _ if !server.queue.is_empty() => drop(server.look(which.index(server.queue.len()), 0)),
                _ => {}
            }
            server.check();
        }
    }

    /// Others keep coming and always look first, and each job ends after a few rounds.
    #[test]
    fn no_waiter_starves(
        constraints in any_policy(),
        earlier in prop::collection::vec(any_ask(), 0..4),
        patient in any_ask(),
        stream in prop::collection::vec(any_ask(), 1..4),
    ) {
        let gpus = gpus();
        let mut server = Server::new(&gpus, constraints);
        earlier.into_iter().chain([patient]).for_each(|ask| drop(server.arrive(ask, 0)));
        let arrival = server.clock;
        for (round, ask) in stream.iter().cycle().enumerate() {
            if server.queue.iter().all(|waiter| waiter.1 > arrival) {
                break;
            }
            prop_assert!(round < 200, "{:?} still wait", server.queue);
            if server.queue.len() < 12 {
                server.arrive(ask.clone(), 0);
            }
            if round % 2 == 1 && !server.holders.is_empty() {
                server.holders.remove(0);
            }
            server.queue.reverse();
            server.serve_all();
            server.check();
        }
    }
}
