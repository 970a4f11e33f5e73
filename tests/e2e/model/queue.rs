//! The model's rules for who may have which GPUs: holds, quotas, drains and the queue. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::operation::{Asker, Gpus, Limit, Name, OUTSIDERS_MEMORY, WHOLE, Wanted, Way, all_gpus};
use super::rules::{Hold, Model, Waiter};

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Grant(Choice),
    Wait,
    Refuse,
}

/// Any `count` of the GPUs in `among`.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub count: usize,
    pub among: Gpus,
}

/// A waiter's place in the queue.
pub struct Place<'a> {
    pub waiter: &'a Waiter,
    /// What it could use, were nobody in its way.
    pub choice: Choice,
    pub waits_for: WaitsFor,
}

/// Only one that waits for GPUs holds up others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitsFor {
    Gpus,
    Quota,
    Drain,
}

/// How much of each GPU an owner has, in parts of [`WHOLE`].
pub type Usage = BTreeMap<usize, u32>;

impl Choice {
    fn all_of(among: Gpus) -> Self {
        Self { count: among.len(), among }
    }

    fn is_possible(&self) -> bool {
        self.count <= self.among.len()
    }

    pub fn allows(&self, gpus: &Gpus) -> bool {
        gpus.len() == self.count && gpus.is_subset(&self.among)
    }
}

impl Place<'_> {
    /// Whether a later request must leave this GPU to it.
    pub fn keeps(&self, gpu: usize, from: Hold) -> bool {
        let can_share = self.waiter.request.hold() == Hold::Shared && from == Hold::Shared;
        self.waits_for == WaitsFor::Gpus && self.choice.among.contains(&gpu) && !can_share
    }
}

impl Model {
    pub fn waiter(&self, name: Name) -> &Waiter {
        self.queue.iter().find(|waiter| waiter.request.name == name).unwrap()
    }

    /// The answer to a request that has just arrived.
    pub fn first_verdict(&self, name: Name) -> Verdict {
        let waiter = self.waiter(name);
        match self.verdict(name) {
            Verdict::Wait if !waiter.request.waits => Verdict::Refuse,
            verdict => verdict,
        }
    }

    pub fn verdict(&self, name: Name) -> Verdict {
        let waiter = self.waiter(name);
        let max_time = self.config.quota(&waiter.owner).max_time;
        if max_time.is_some() && waiter.request.time > max_time {
            return Verdict::Refuse;
        }
        let Some(mut choice) = self.unheld_choice(waiter) else { return Verdict::Refuse };
        if choice.count == 0 || matches!(waiter.request.asker, Asker::Joiner { .. }) {
            return Verdict::Grant(choice);
        }
        for place in self.line_up() {
            if place.waiter.request.name == name {
                let is_served = place.waits_for == WaitsFor::Gpus && choice.is_possible();
                return if is_served { Verdict::Grant(choice) } else { Verdict::Wait };
            }
            choice.among.retain(|gpu| !place.keeps(*gpu, waiter.request.hold()));
        }
        unreachable!("{name} is in the queue")
    }

    /// What it could get if nobody else were waiting. `None` if it can never be met.
    pub fn unheld_choice(&self, waiter: &Waiter) -> Option<Choice> {
        if let Asker::Joiner { run, way } = waiter.request.asker {
            return self.choice_within(run, way, &waiter.request.wanted);
        }
        let mut choice = self.open_choice(waiter)?;
        let hold = waiter.request.hold();
        choice
            .among
            .retain(|gpu| self.has_room(*gpu, hold) && self.fits_beside_outsider(*gpu, hold));
        Some(choice)
    }

    fn choice_within(&self, run: Name, way: Way, wanted: &Wanted) -> Option<Choice> {
        let mut gpus = self.holders[&run].gpus();
        match wanted {
            Wanted::Named(named) if way.has_nodes() && named.is_superset(&gpus) => {
                Some(Choice::all_of(gpus))
            }
            // That is how a confined job knows its GPUs.
            Wanted::Named(named) if !way.has_nodes() && *named == (0..gpus.len()).collect() => {
                Some(Choice::all_of(gpus))
            }
            Wanted::Named(named) => named.is_subset(&gpus).then(|| Choice::all_of(named.clone())),
            Wanted::Count(count) if *count != gpus.len() => {
                for (_, part) in self.parts(run) {
                    gpus.retain(|gpu| part.leases.get(gpu).is_none_or(|lease| !lease.is_counted));
                }
                Some(Choice { count: *count, among: gpus }).filter(Choice::is_possible)
            }
            _ => Some(Choice::all_of(gpus)),
        }
    }

    /// What it could get on an empty server. `None` if it can never be met.
    fn open_choice(&self, Waiter { request, owner, .. }: &Waiter) -> Option<Choice> {
        let mut sound = all_gpus();
        sound.retain(|gpu| !self.gpus[*gpu].is_lost);
        let its_own = self.gpus_of(request.holder());
        let pool = &(&self.config.pool & &sound) - &its_own;
        let mut choice = match &request.wanted {
            Wanted::Named(gpus) | Wanted::Exclusive(gpus) if !gpus.is_subset(&sound) => {
                return None;
            }
            Wanted::Named(gpus) | Wanted::Exclusive(gpus) => Choice::all_of(gpus - &its_own),
            Wanted::Count(count) => Choice { count: *count, among: pool },
            Wanted::Share(_) => Choice { count: 1, among: pool },
            Wanted::Nothing | Wanted::WholeRun => Choice::all_of(Gpus::new()),
        };
        if !choice.is_possible() {
            return None;
        }
        choice.among.retain(|gpu| self.is_open(*gpu, owner, request.time));
        let reserved = &choice.among & &self.reserved_for(owner);
        let size = charge(choice.count.saturating_sub(reserved.len()), request.hold());
        (!self.is_over_quota(owner, size)).then_some(choice)
    }

    /// Whether no drain, reservation or booking keeps a request for that long off the GPU.
    fn is_open(&self, gpu: usize, owner: &str, time: Option<Limit>) -> bool {
        let would_run_into_slot =
            time > Some(Limit::UntilSlot) && self.booking_against(gpu, owner).is_some();
        let gpu = &self.gpus[gpu];
        let is_anothers = gpu.reserved_for.as_ref().is_some_and(|its| its != owner);
        !gpu.is_drained && !is_anothers && !would_run_into_slot
    }

    /// The lower is taken first: what is reserved for the owner, and last what another has booked.
    pub fn rank(&self, gpu: usize, owner: &str) -> (bool, bool) {
        (!self.reserved_for(owner).contains(&gpu), self.booking_against(gpu, owner).is_some())
    }

    /// Whether the holders of a GPU admit one more.
    fn has_room(&self, gpu: usize, hold: Hold) -> bool {
        let mut booked = BTreeMap::new();
        for holder in self.holders.values() {
            match (holder.leases.get(&gpu).map(|lease| lease.hold), hold) {
                (None, _) | (Some(Hold::Shared), Hold::Shared) => {}
                (Some(Hold::Share(size)), Hold::Share(_)) => drop(booked.insert(holder.job, size)),
                _ => return false,
            }
        }
        booked.values().sum::<u32>() + hold.weight() <= WHOLE
    }

    fn fits_beside_outsider(&self, gpu: usize, hold: Hold) -> bool {
        match hold {
            _ if !self.is_occupied(gpu) => true,
            Hold::Exclusive => false,
            Hold::Shared => true,
            Hold::Share(size) => self.has_room(gpu, Hold::Share(size + OUTSIDERS_MEMORY)),
        }
    }

    /// The waiters, the first to be served first.
    pub fn line_up(&self) -> Vec<Place<'_>> {
        let mut places = Vec::new();
        // An owner's earlier waiters use up their quota too.
        let mut claims = BTreeMap::new();
        for waiter in &self.queue {
            let Some(choice) = self.open_choice(waiter) else { continue };
            let owner = &waiter.owner;
            let claim = claims.entry(owner).or_insert_with(|| Claim::new(self, owner));
            let waits_for = if choice.is_possible() {
                let before = claim.clone();
                claim.add(self, &choice, waiter.request.hold());
                let added = claim.total() - before.total();
                if added > 0 && self.is_over_quota(owner, claim.total()) {
                    // It does not get its GPUs now, so they are not free to one that names them too.
                    claim.usage = before.usage;
                    claim.unplaced = before.unplaced + added;
                    WaitsFor::Quota
                } else {
                    WaitsFor::Gpus
                }
            } else {
                WaitsFor::Drain
            };
            places.push(Place { waiter, choice, waits_for });
        }
        if self.config.is_fair {
            places.sort_by_key(|place| self.charged(&place.waiter.owner).values().sum::<u32>());
        }
        places
    }

    pub fn is_over_quota(&self, owner: &str, amount: u32) -> bool {
        self.config.quota(owner).max_gpus.is_some_and(|max| amount > max * WHOLE)
    }

    fn reserved_for(&self, owner: &str) -> Gpus {
        let mut gpus = all_gpus();
        gpus.retain(|gpu| self.gpus[*gpu].reserved_for.as_deref() == Some(owner));
        gpus
    }

    /// What counts in an owner's quota: all that they hold, but the GPUs that are reserved for them.
    pub fn charged(&self, owner: &str) -> Usage {
        let reserved = self.reserved_for(owner);
        let mut usage = self.usage(owner);
        usage.retain(|gpu, _| !reserved.contains(gpu));
        usage
    }

    /// A GPU counts once in a job, and as no more than one in all.
    pub fn usage(&self, owner: &str) -> Usage {
        let mut usage = Usage::new();
        let mut seen = BTreeSet::new();
        for holder in self.holders.values().filter(|holder| holder.owner == owner) {
            for (gpu, lease) in &holder.leases {
                if seen.insert((holder.job, *gpu)) {
                    add_to(&mut usage, *gpu, lease.hold);
                }
            }
        }
        usage
    }
}

/// What an owner would have once their waiters were served.
#[derive(Clone)]
struct Claim {
    usage: Usage,
    /// For those whose GPUs are yet to be chosen.
    unplaced: u32,
    /// The GPUs that are reserved for the owner.
    reserved: Gpus,
    /// Those of them that no earlier waiter counts on.
    unpromised: Gpus,
}

impl Claim {
    fn new(model: &Model, owner: &str) -> Self {
        let reserved = model.reserved_for(owner);
        Self { usage: model.charged(owner), unplaced: 0, unpromised: reserved.clone(), reserved }
    }

    fn add(&mut self, model: &Model, choice: &Choice, hold: Hold) {
        if choice.count < choice.among.len() {
            let mut free = &choice.among & &self.unpromised;
            free.retain(|gpu| model.has_room(*gpu, hold));
            let promised = Gpus::from_iter(free.into_iter().take(choice.count));
            self.unplaced += charge(choice.count - promised.len(), hold);
            self.unpromised = &self.unpromised - &promised;
            return;
        }
        for gpu in &choice.among - &self.reserved {
            add_to(&mut self.usage, gpu, hold);
        }
        self.unpromised = &self.unpromised - &choice.among;
    }

    fn total(&self) -> u32 {
        self.usage.values().sum::<u32>() + self.unplaced
    }
}

/// What that many GPUs count as in a quota.
fn charge(count: usize, hold: Hold) -> u32 {
    u32::try_from(count).unwrap() * hold.weight()
}

fn add_to(usage: &mut Usage, gpu: usize, hold: Hold) {
    let part = usage.entry(gpu).or_default();
    *part = WHOLE.min(*part + hold.weight());
}
