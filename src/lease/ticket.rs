//! Taking a lease, and waiting for one.
//!
//! A request writes its record and then lists the ledger once more. If a conflicting record has
//! appeared that it did not know when it decided, it withdraws and tries again. Of two requests
//! that overlap in time, at least one sees the other. So a GPU is never granted twice, even if
//! someone's turn with the lock outlasts the patience of the rest.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, getppid};

use super::decide::{Cause, Decision, Obstacle, Policy, Snapshot, Want, decide};
use super::ledger::{DIR, Ledger};
use super::life::State;
use super::name::{self, Name, Phase};
use super::party::{Party, Unit};
use super::record::Record;
use super::refusal::{self, Refusal};
use super::sleep::{self, Bell};
use super::survey::{self, Depth, Entry};
use super::{Holder, Lease, history};
use crate::config::Order;
use crate::gpu::Device;
use crate::linux::sys::since_boot;
use crate::logging;
use crate::request::{Hold, Token};
use crate::text::OneLine;

/// How often the first waiter for some GPUs looks at the ledger, the host and the config, even if
/// nothing has woken it.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// One that is behind another waiter looks less often the longer the queue is, so that the work of
/// all of them together grows no faster than the queue.
const LOOK_PER_RECORD: Duration = Duration::from_millis(300);
/// The time between a shim and its hook is the runtime's: a fraction of a second.
const BUNDLE_WAIT: Duration = Duration::from_secs(30);

/// How a caller waits.
#[derive(Clone, Copy)]
pub struct Waiting {
    /// Whether `max-wait` applies, because an engine is waiting for us.
    pub is_capped: bool,
    /// Whether there is no point in waiting once our parent is gone.
    pub ends_with_parent: bool,
    /// How its user asks for a longer wait.
    pub option: &'static str,
    /// Shows its user a line that says what we are waiting for.
    pub tell: fn(&str),
}

/// A request's place in the queue. Dropping it gives the place up.
pub struct Ticket {
    ledger: Ledger,
    holder: Holder,
    waiting: Waiting,
    token: Token,
    /// Since boot.
    arrival: Duration,
    parent: Option<Pid>,
    /// Its record as a waiter, once it has had to wait.
    queued: Option<(Name, Party)>,
    bell: Option<Bell>,
    was_rung: bool,
    last_told: String,
}

/// The devices, and their lease unless we may not write one and can do without.
type Granted<'a> = (Vec<Device<'a>>, Option<Lease>);

impl Ticket {
    pub fn new(ledger: Ledger, holder: Holder, want: &Want, waiting: Waiting) -> Result<Self> {
        Ok(Self {
            ledger,
            holder,
            waiting,
            token: name::new_token(&want.owner, want.share.is_some())?,
            arrival: since_boot(),
            parent: getppid(),
            queued: None,
            bell: None,
            was_rung: false,
            last_told: String::new(),
        })
    }

    /// Takes the GPUs. If they are not free, it waits until that may have changed, and returns
    /// `None`.
    pub fn attempt<'a>(&mut self, want: &Want<'a>, policy: &Policy) -> Result<Option<Granted<'a>>> {
        let arrival = (self.arrival.as_nanos().try_into()?, self.token);
        let party = want.party(policy, arrival);
        // A name needs at least one GPU, even if none is open.
        let units = Vec::from_iter(want.candidates.iter().map(Unit::of));
        let own = Name::new(self.token, want.hold, Phase::Waiting { arrival: arrival.0 }, &units);
        let has_quota = policy.max_gpus.is_some() && party.weight > 0;
        // Those who share by name seldom meet a rival, and would only slow each other down.
        let competes = self.holder.phase.is_some()
            && (want.hold == Hold::Exclusive || want.count.is_some() || has_quota);
        if competes {
            self.ledger.require_access()?;
        }
        loop {
            let lock = competes.then(|| self.ledger.lock()).flatten();
            let (names, waited) = (self.ledger.list()?, since_boot().saturating_sub(self.arrival));
            let is_reordered = policy.order == Order::Fair && names.iter().any(Name::is_waiting);
            let depth = match want.count {
                _ if waited >= policy.patience() || is_reordered => Depth::Everything,
                Some(_) if want.hold != Hold::Exclusive => Depth::Holders,
                _ => Depth::Enough,
            };
            let others = survey::others(&self.ledger, &names, &own, &party, &self.holder, depth);
            let snapshot = Snapshot {
                others: others
                    .iter()
                    .map(|entry| entry.party_in(&self.ledger, policy.order))
                    .collect(),
                is_overdue: is_reordered && self.ledger.is_overdue(self.token),
                arrival,
                waited,
            };
            let obstacle = match decide(&snapshot, want, policy) {
                Decision::Grant { devices, passed } => {
                    let Some(granted) = self.record(want, has_quota, devices, names, lock)? else {
                        continue;
                    };
                    passed
                        .into_iter()
                        .filter(|_| granted.1.is_some())
                        .for_each(|waiter| self.ledger.note_passed(waiter));
                    return Ok(Some(granted));
                }
                Decision::Refuse(obstacle) => {
                    bail!(Refusal::new(
                        want,
                        &obstacle,
                        &others,
                        waited,
                        policy,
                        self.waiting.option
                    ))
                }
                Decision::Wait(obstacle) => obstacle,
            };
            self.enqueue(&own, party.clone(), want, policy)?;
            drop(lock);
            self.tell(want, policy, &obstacle, &others, &names, &own)?;
            let left = policy.patience().checked_sub(waited).unwrap_or(LOOK_EVERY / 8);
            return self.sleep(&obstacle, &others, is_reordered, names.len(), left).map(|()| None);
        }
    }

    /// Writes the lease. `None` if a request that is not among those `known` got in between.
    fn record<'a>(
        &self,
        want: &Want,
        has_quota: bool,
        devices: Vec<Device<'a>>,
        known: Vec<Name>,
        lock: Option<File>,
    ) -> Result<Option<Granted<'a>>> {
        let ledger = &self.ledger;
        let Some(phase) = self.holder.phase.filter(|_| ledger.is_writable()) else {
            if ledger.is_on_read_only_mount() {
                log::warn!(target: logging::TO_USER, "{DIR} is read-only, so this container has no lease, and a count may take its GPUs");
            }
            log::debug!("not recording a lease for {}", self.holder.label);
            return Ok(Some((devices, None)));
        };
        let mut record = Record::new(&self.holder, want, &devices);
        record.terms_mut().waited = since_boot().saturating_sub(self.arrival).as_secs();
        let name = Name::new(
            name::new_token(&want.owner, want.share.is_some())?,
            want.hold,
            phase,
            &record.units,
        );
        if rival_for_bundle(ledger, &known, &name).is_some() {
            drop(lock);
            return wait_for_bundle(ledger, &name).map(|()| None);
        }
        ledger.write(&name, &record)?;
        let is_rival = |other: &Name| {
            let conflicts = other.may_conflict(&name) || has_quota && other.may_share_owner(&name);
            (conflicts && !other.is_waiting() || other.reserves_same_bundle(&name))
                && *other != name
                && !known.contains(other)
        };
        let has_rival = ledger.list()?.iter().any(is_rival);
        drop(lock);
        if has_rival {
            ledger.remove(&name);
            // The token is random, so two that have seen each other come back at different times.
            std::thread::sleep(Duration::from_micros((name.token.0 % 4000) as u64));
            return Ok(None);
        }
        survey::sweep(ledger, known, name.token);
        history::collect_if_overdue(ledger, name.token);
        log::debug!("{} gets GPUs {}, {}", record.label, Device::list(&devices), want.hold);
        log::debug!("granted in {} us", since_boot().saturating_sub(self.arrival).as_micros());
        for device in devices
            .iter()
            .filter(|device| want.busy.contains(device) && want.hold == Hold::Exclusive)
        {
            log::warn!(
                "GPU {device} was busy with a process that holds no lease, but no other is free"
            );
        }
        Ok(Some((devices, Some(Lease { ledger: ledger.clone(), name, record }))))
    }

    /// Joins the queue, or keeps the place and changes what it waits for.
    fn enqueue(&mut self, name: &Name, party: Party, want: &Want, policy: &Policy) -> Result<()> {
        let is_current = |(old, then): &(Name, Party)| {
            old == name
                && (&then.units, then.standing, then.max_gpus)
                    == (&party.units, party.standing, party.max_gpus)
        };
        if !self.ledger.is_writable() || self.queued.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let mut record = Record::new(&self.holder, want, &want.open(policy));
        record.since -= since_boot().saturating_sub(self.arrival).as_secs();
        (record.count, record.terms_mut().max_gpus) = (want.number(policy), policy.max_gpus);
        self.leave_queue();
        self.ledger.write(name, &record)?;
        (self.queued, self.bell) = (Some((name.clone(), party)), Bell::hang(self.token));
        Ok(())
    }

    fn leave_queue(&mut self) {
        // The record goes first, so that those whom the bell wakes no longer find it.
        self.queued.take().inspect(|(name, _)| self.ledger.remove(name));
        self.bell = None;
    }

    /// Says what we wait for, whenever that has changed.
    fn tell(
        &mut self,
        want: &Want,
        policy: &Policy,
        obstacle: &Obstacle,
        seen: &[Entry],
        names: &[Name],
        own: &Name,
    ) -> Result<()> {
        // The decision needed only some of the holders and waiters, and a person wants them all.
        let party = want.party(policy, (0, self.token));
        let unseen = names.iter().filter(|name| {
            !name.is_waiting()
                && name.may_conflict(own)
                && seen.iter().all(|entry| entry.name != **name)
        });
        let unseen =
            Vec::from_iter(unseen.filter_map(|name| survey::examine(&self.ledger, name.clone())));
        let named = seen.iter().filter(|entry| obstacle.jobs.contains(&entry.job()));
        let more = unseen.iter().filter(|entry| {
            obstacle.cause == Cause::Taken && entry.party().is_in_the_way_of(&party)
        });
        let earlier = names
            .iter()
            .filter(|name| name.is_waiting() && survey::place(name) < survey::place(own));
        let place = if policy.order == Order::Fair { obstacle.place } else { earlier.count() + 1 };
        let notice = refusal::notice(
            want,
            policy,
            obstacle.cause,
            &Vec::from_iter(more.chain(named)),
            place,
        );
        if notice != self.last_told {
            (self.waiting.tell)(&format!("rungpu: {}\n", OneLine(&notice)));
            self.last_told = notice;
        }
        Ok(())
    }

    fn sleep(
        &mut self,
        obstacle: &Obstacle,
        others: &[Entry],
        is_reordered: bool,
        records: usize,
        limit: Duration,
    ) -> Result<()> {
        let in_the_way =
            |job: &Token| Vec::from_iter(others.iter().filter(|entry| entry.job() == *job));
        let in_the_way = Vec::from_iter(obstacle.jobs.iter().flat_map(in_the_way));
        let waiters = Vec::from_iter(in_the_way.iter().copied().filter(|entry| entry.is_waiting()));
        // A holder's end can move a waiter to the front without its knowing.
        if let Some(first) = waiters.first().filter(|_| is_reordered && !self.was_rung) {
            Bell::ring(first.token());
        }
        let own = self.queued.as_ref().map(|(_, party)| party);
        let keeps_everything = |entry: &&&Entry| {
            let other = entry.party();
            obstacle.cause != Cause::Taken
                || own.is_some_and(|own| own.units.iter().all(|unit| other.blocks(own, unit)))
        };
        let (watched, period) = match waiters.iter().rfind(keeps_everything) {
            Some(&ahead) => (vec![ahead], LOOK_EVERY.max(LOOK_PER_RECORD * records as u32)),
            None => (in_the_way, LOOK_EVERY),
        };
        let parent = self
            .parent
            .filter(|_| self.waiting.ends_with_parent)
            .map(|pid| pid.as_raw_pid().unsigned_abs());
        let pids = Vec::from_iter(parent.into_iter().chain(self.holder.life.pid()));
        let is_someone_else = self.holder.life.pid() != Some(std::process::id());
        let go_on = || {
            let is_orphan = self.waiting.ends_with_parent && getppid() != self.parent;
            ensure!(!is_orphan, "gave up waiting for GPUs: the caller is gone");
            let has_ended =
                is_someone_else && matches!(self.holder.life.state(), None | Some(State::Ending));
            ensure!(!has_ended, "gave up waiting for GPUs: the container is gone");
            Ok(())
        };
        self.was_rung = sleep::sleep(
            &self.ledger,
            &watched,
            self.bell.as_ref(),
            &pids,
            limit.min(period),
            go_on,
        )?;
        Ok(())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.leave_queue();
    }
}

/// Waits until no other shim has reserved the bundle of `name`. The runtime reads `config.json`
/// only after the shim has gone, so until its hook has run the file must stay as it is.
pub(super) fn wait_for_bundle(ledger: &Ledger, name: &Name) -> Result<()> {
    let began = Instant::now();
    while let Some(other) = rival_for_bundle(ledger, &ledger.list()?, name) {
        ensure!(
            began.elapsed() < BUNDLE_WAIT,
            "{} is being created from the same bundle, and has not finished; give each container \
             a bundle of its own",
            other.label()
        );
        std::thread::sleep(Duration::from_millis(8));
    }
    Ok(())
}

fn rival_for_bundle(ledger: &Ledger, names: &[Name], name: &Name) -> Option<Entry> {
    let rivals = names.iter().filter(|other| other.reserves_same_bundle(name));
    rivals.filter_map(|other| survey::examine(ledger, other.clone())).next()
}
