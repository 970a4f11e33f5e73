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

use super::decide::{Decision, Policy, Snapshot, Unit, Want, decide};
use super::ledger::{DIR, Ledger, Record};
use super::life::State;
use super::name::{Name, Phase};
use super::refusal::{self, Refusal};
use super::survey::{self, Depth, Entry};
use super::{Holder, Lease};
use crate::gpu::Device;
use crate::linux::file;
use crate::linux::sys::since_boot;
use crate::logging;
use crate::request::{Hold, Token};
use crate::text::OneLine;

/// A waiter is to start within 100 ms of a release, and to cost under 1% of a core.
const POLL: Duration = Duration::from_millis(80);
/// How often a waiter looks at the whole picture, even if those in its way have not changed.
const LOOK_EVERY: Duration = Duration::from_secs(2);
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
    queued: Option<(Name, Vec<Unit>)>,
    last_told: String,
}

/// The devices, and their lease unless we may not write one and can do without.
type Granted<'a> = (Vec<Device<'a>>, Option<Lease>);

impl Ticket {
    pub fn new(ledger: Ledger, holder: Holder, waiting: Waiting) -> Result<Self> {
        let (token, arrival, parent) = (Token(file::random()?), since_boot(), getppid());
        Ok(Self {
            ledger,
            holder,
            waiting,
            token,
            arrival,
            parent,
            queued: None,
            last_told: String::new(),
        })
    }

    /// Takes the GPUs. If they are not free, it waits until that may have changed, and returns
    /// `None`.
    pub fn attempt<'a>(&mut self, want: &Want<'a>, policy: &Policy) -> Result<Option<Granted<'a>>> {
        let party = want.party();
        let phase = Phase::Waiting { arrival: self.arrival.as_nanos().try_into()? };
        let own = Name { token: self.token, ..Name::new(want.hold, phase, &party.units)? };
        // Those who share by name seldom meet a rival, and would only slow each other down.
        let competes =
            self.holder.phase.is_some() && (want.hold == Hold::Exclusive || want.count.is_some());
        if competes {
            self.ledger.require_access()?;
        }
        loop {
            let lock = competes.then(|| self.ledger.lock()).flatten();
            let (names, waited) = (self.ledger.list()?, since_boot().saturating_sub(self.arrival));
            let look = |depth| {
                survey::others(&self.ledger, &names, &own, &party, &self.holder.life, depth)
            };
            let others = look(match want.count {
                _ if waited >= policy.patience() => Depth::Everything,
                Some(_) if want.hold != Hold::Exclusive => Depth::Holders,
                _ => Depth::Enough,
            });
            let snapshot = Snapshot { others: others.iter().map(Entry::party).collect(), waited };
            match decide(&snapshot, want, policy) {
                Decision::Grant(devices) => match self.record(want, devices, names, lock)? {
                    Some(granted) => return Ok(Some(granted)),
                    None => continue,
                },
                Decision::Refuse => {
                    bail!(Refusal::new(want, &others, waited, policy, self.waiting.option))
                }
                Decision::Wait => {
                    let notice = refusal::notice(want, &look(Depth::Holders));
                    self.enqueue(own, want)?;
                    drop(lock);
                    self.tell(notice);
                    let left = policy.patience().checked_sub(waited).unwrap_or(POLL);
                    return self.sleep(&others, left.min(LOOK_EVERY)).map(|()| None);
                }
            }
        }
    }

    /// Writes the lease. `None` if a request that is not among those `known` got in between.
    fn record<'a>(
        &self,
        want: &Want,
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
        let record = Record::new(&self.holder, want, &devices);
        let name = Name::new(want.hold, phase, &record.units)?;
        if rival_for_bundle(ledger, &known, &name).is_some() {
            drop(lock);
            return wait_for_bundle(ledger, &name).map(|()| None);
        }
        ledger.write(&name, &record)?;
        let is_rival = |other: &Name| {
            let conflicts = !other.is_waiting() && other.may_conflict(&name)
                || other.reserves_same_bundle(&name);
            conflicts && *other != name && !known.contains(other)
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

    /// Joins the queue, or keeps the place and changes the GPUs that it waits for.
    fn enqueue(&mut self, name: Name, want: &Want) -> Result<()> {
        let record = Record::new(&self.holder, want, &want.candidates);
        let place = (name, record.units.clone());
        if self.ledger.is_writable() && self.queued.as_ref() != Some(&place) {
            self.leave_queue();
            self.ledger.write(&place.0, &record)?;
            self.queued = Some(place);
        }
        Ok(())
    }

    fn leave_queue(&mut self) {
        self.queued.take().inspect(|(name, _)| self.ledger.remove(name));
    }

    fn tell(&mut self, notice: String) {
        if notice != self.last_told {
            (self.waiting.tell)(&format!("rungpu: {}\n", OneLine(&notice)));
            self.last_told = notice;
        }
    }

    /// Sleeps until one of those in our way has changed, or for `limit`.
    fn sleep(&self, in_the_way: &[Entry], limit: Duration) -> Result<()> {
        let began = Instant::now();
        let is_unchanged = |then: &Entry| {
            survey::examine(&self.ledger, then.name.clone())
                .is_some_and(|now| now.state == then.state)
        };
        loop {
            std::thread::sleep(POLL);
            let is_orphan = self.waiting.ends_with_parent && getppid() != self.parent;
            ensure!(!is_orphan, "gave up waiting for GPUs: the caller is gone");
            let has_ended = matches!(self.holder.life.state(), None | Some(State::Ending));
            ensure!(!has_ended, "gave up waiting for GPUs: the container is gone");
            if began.elapsed() >= limit || !in_the_way.iter().all(is_unchanged) {
                return Ok(());
            }
        }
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
        std::thread::sleep(POLL / 10);
    }
    Ok(())
}

fn rival_for_bundle(ledger: &Ledger, names: &[Name], name: &Name) -> Option<Entry> {
    let rivals = names.iter().filter(|other| other.reserves_same_bundle(name));
    rivals.filter_map(|other| survey::examine(ledger, other.clone())).next()
}
