//! `rivals.rs` reads only some records. On any ledger it must come to what the rules make of all.

use std::time::Duration;

use proptest::prelude::*;

use super::rivals::LedgerView;
use crate::config::{Order, WHOLE};
use crate::driver::Host;
use crate::gpu::{Gpu, Vendor};
use crate::request::Hold;
use crate::share::lease::ledger::{
    Draft, Entry, Name, Phase, Record, Role, State, Terms, new_token,
};
use crate::share::lease::rules::{
    self, Arrival, Claimant, Constraints, Decision, Snapshot, Unit, Want,
};
use crate::share::lease::samples;
use crate::version::Version;

const GPUS: u32 = 4;
const OWNERS: [&str; 3] = ["ann", "bob", "cy"];

#[derive(Clone, Debug)]
struct Asked {
    owner: usize,
    hold: Hold,
    gpus: Vec<u32>,
    count: Option<usize>,
    /// In quarters of a GPU.
    share: Option<u64>,
    is_overdue: bool,
}

#[derive(Debug)]
struct Case {
    order: Order,
    /// In whole GPUs, for each of [`OWNERS`].
    quotas: [Option<u64>; 3],
    /// In the order of their arrival.
    requests: Vec<Asked>,
}

fn asked() -> impl Strategy<Value = Asked> {
    let holds = prop::sample::select(&[Hold::Exclusive, Hold::Exclusive, Hold::Shared][..]);
    let gpus = prop::sample::subsequence(Vec::from_iter(0..GPUS), 1..=GPUS as usize);
    let count = prop::option::of(1..3usize);
    let share = prop::option::weighted(0.2, 1..4u64);
    (0..OWNERS.len(), holds, gpus, count, share, prop::bool::weighted(0.1)).prop_map(
        |(owner, hold, gpus, count, share, is_overdue)| Asked {
            owner,
            hold: if share.is_some() { Hold::Shared } else { hold },
            count: count.map(|count| count.min(gpus.len())),
            gpus,
            share,
            is_overdue,
        },
    )
}

fn case() -> impl Strategy<Value = Case> {
    let order = prop::sample::select(&[Order::Arrival, Order::Fair][..]);
    let quotas = prop::array::uniform3(prop::option::of(1..4u64));
    (order, quotas, prop::collection::vec(asked(), 1..14))
        .prop_map(|(order, quotas, requests)| Case { order, quotas, requests })
}

/// A request, with all that it would have as it looks at the ledger.
struct Party<'a> {
    want: Want<'a>,
    constraints: Constraints,
    draft: Draft,
    me: Claimant,
    name: Name,
}

impl<'a> Party<'a> {
    fn new(number: u32, asked: &Asked, case: &Case, host: &'a Host) -> Self {
        let owner = samples::owner(OWNERS[asked.owner]);
        let want = Want {
            hold: asked.hold,
            candidates: asked.gpus.iter().map(|gpu| host.gpus[*gpu as usize].whole()).collect(),
            count: asked.count,
            share: asked.share.map(|quarters| quarters * (20 << 30)),
            time: None,
            max_time: None,
            is_all: false,
            only_watches: false,
            outside: Vec::new(),
            unasked: Vec::new(),
            owner: owner.clone(),
        };
        let constraints = Constraints {
            wait: Some(Duration::MAX),
            order: case.order,
            max_gpus: case.quotas[asked.owner].map(|gpus| gpus * WHOLE),
            ..Constraints::default()
        };
        let token = new_token(&owner, want.share.is_some()).unwrap();
        let arrival = Arrival { time: Duration::from_secs(number.into()), token };
        let is_overdue = asked.is_overdue && case.order == Order::Fair;
        let me = Claimant { is_overdue, ..want.claimant(&constraints, arrival) };
        let mut name = Name::new(token, want.hold, Phase::waiting(arrival), &me.units);
        name.is_overdue = is_overdue;
        let draft = Draft {
            label: number.to_string(),
            id: None,
            job: None,
            role: Role::Run,
            life: samples::life(number),
            terms: Terms::new(Vendor::Nvidia, owner),
            phase: Some(Phase::FIRST),
        };
        Self { want, constraints, draft, me, name }
    }

    fn look<T>(&self, ledger: &[Entry], host: &Host, then: impl FnOnce(&LedgerView) -> T) -> T {
        let read = |name: &Name| {
            let entry = ledger.iter().find(|entry| entry.name == *name)?;
            Some(self::entry(name.clone(), entry.record()?.clone()))
        };
        let names = Vec::from_iter(ledger.iter().map(|entry| entry.name.clone()));
        let Self { constraints, draft, me, name, .. } = self;
        then(&LedgerView { read: &read, names: &names, own: name, me, draft, constraints, host })
    }

    fn decide(&self, ledger_view: &LedgerView, seen: &[Entry]) -> Decision<'a> {
        let Claimant { arrival, is_overdue, .. } = self.me;
        let snapshot = Snapshot {
            others: ledger_view.claimants(seen),
            arrival,
            is_overdue,
            waited: Duration::ZERO,
        };
        rules::decide(&snapshot, &self.want, &self.constraints)
    }

    /// The record that it writes, unless it is refused.
    fn arrive(&self, ledger: &[Entry], host: &Host) -> Option<Entry> {
        let token = self.name.token;
        match self
            .look(ledger, host, |ledger_view| self.decide(ledger_view, &ledger_view.everyone()))
        {
            Decision::Grant { devices, .. } => {
                let record = Record::new(token, &self.draft, &self.want, &devices);
                Some(entry(Name::new(token, self.want.hold, Phase::FIRST, &record.units), record))
            }
            Decision::Wait(_) => {
                let admitted = self.want.admitted(&self.constraints);
                let mut record = Record::new(token, &self.draft, &self.want, &admitted);
                record.terms.max_gpus = self.constraints.max_gpus;
                Some(entry(self.name.clone(), record))
            }
            Decision::Refuse(_) => None,
        }
    }
}

fn entry(name: Name, record: Record) -> Entry {
    let owner = record.terms.owner.clone();
    Entry { name, uid: 0, owner, record: Ok(record), state: State::Running }
}

fn granted(decision: Decision) -> Option<Vec<Unit>> {
    match decision {
        Decision::Grant { devices, .. } => Some(devices.iter().map(Unit::of).collect()),
        Decision::Wait(_) | Decision::Refuse(_) => None,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::seeded() })]

    #[test]
    fn the_rivals_lead_to_the_same_grant_and_place_as_everyone(case in case(), ended: [bool; 14]) {
        let gpus = (0..GPUS).map(Gpu::sample).collect();
        let host = Host { gpus, ..Host::new(Vendor::Nvidia, Version::default()) };
        let party = |(number, asked)| Party::new(number, asked, &case, &host);
        let parties = Vec::from_iter((1..).zip(&case.requests).map(party));
        let mut ledger = Vec::new();
        for party in &parties {
            ledger.extend(party.arrive(&ledger, &host));
        }
        let mut has_ended = ended.into_iter();
        ledger.retain(|entry| entry.is_waiting() || has_ended.next() == Some(false));

        // The others come as newcomers do, with no record yet.
        let holds = |party: &Party| ledger.iter().any(|it| !it.is_waiting() && it.token() == party.name.token);
        for party in parties.iter().filter(|party| !holds(party)) {
            party.look(&ledger, &host, |ledger_view| {
                let (rivals, everyone) = (ledger_view.rivals(), ledger_view.everyone());
                let grant = granted(party.decide(ledger_view, &everyone));
                prop_assert_eq!(granted(party.decide(ledger_view, &rivals)), grant, "{}", party.draft.label);

                let claimants = ledger_view.claimants(&everyone);
                let all = Vec::from_iter(claimants.iter().chain([&party.me]));
                let places = rules::line_up(&all, case.order);
                let place = places.iter().position(|it| it.waiter.arrival == party.me.arrival);
                prop_assert_eq!(Some(ledger_view.ahead(&rivals).len()), place, "{}", party.draft.label);
                Ok(())
            })?;
        }
    }
}
