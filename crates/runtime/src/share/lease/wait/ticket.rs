//! Taking a lease.
//!
//! A request writes its record and then lists the ledger once more. If a conflicting record has
//! appeared that it did not know when it decided, it withdraws and tries again. Of two requests
//! that overlap in time, at least one sees the other. So a GPU is never granted twice, even if
//! someone's turn with the lock outlasts the patience of the rest.

use std::fs::File;
use std::time::Duration;

use anyhow::{Result, bail};
use rungpu_linux::clock::since_boot;

use super::queueing::{LOOK_EVERY, Queued};
use super::refusal::Refusal;
use super::rivals::LedgerView;
use super::view::View;
use super::{bundle, sleep};
use crate::config::Order;
use crate::gpu::Device;
use crate::logging::TO_USER;
use crate::request::{Hold, Token};
use crate::share::lease::ledger::{
    Draft, Lease, Ledger, Name, Phase, Record, new_token, restrictions,
};
use crate::share::lease::rules::{Arrival, Constraints, Decision, Snapshot, Unit, Want, decide};
use crate::state::LEASES;

/// Each grant checks this many records that are no concern of its own, to remove the dead.
const SWEPT_PER_GRANT: usize = 3;

/// How a caller waits.
#[derive(Clone, Copy)]
pub struct Waiting {
    /// Whether `max-wait` applies, because an engine is waiting for us.
    pub is_capped: bool,
    /// Whether there is no point in waiting once our parent is gone.
    pub ends_with_parent: bool,
    /// Shows its user a line that says what we are waiting for.
    pub tell: fn(&str),
}

pub struct Granted<'a> {
    pub devices: Vec<Device<'a>>,
    /// `None` if we may not write one, and can do without.
    pub lease: Option<Lease>,
}

pub enum Attempt<'a> {
    Granted(Box<Granted<'a>>),
    /// It would get these devices, but the driver has to be asked about them first.
    MustAsk(Vec<Device<'a>>),
    /// It has waited until something may have changed.
    Waited,
}

/// A request's place in the queue. Dropping it gives the place up.
pub struct Ticket {
    ledger: Ledger,
    draft: Draft,
    arrival: Arrival,
    queued: Queued,
}

impl Ticket {
    pub fn new(ledger: Ledger, draft: Draft, want: &Want, waiting: Waiting) -> Result<Self> {
        let token = new_token(&want.owner, want.share.is_some())?;
        let arrival = Arrival { time: since_boot(), token };
        let queued = Queued::new(&ledger, waiting.ends_with_parent, waiting.tell);
        Ok(Self { ledger, draft, arrival, queued })
    }

    /// Takes the GPUs. If they are not free, it waits until that may have changed. It brings
    /// the restrictions in `constraints` up to date.
    pub fn attempt<'a>(
        &mut self,
        want: &Want<'a>,
        constraints: &mut Constraints,
        view: View,
    ) -> Result<Attempt<'a>> {
        self.queued.ensure_not_dismissed()?;
        // A name needs at least one GPU, even if none admits the request.
        let units = Vec::from_iter(want.candidates.iter().map(Unit::of));
        let own = Name::new(self.arrival.token, want.hold, Phase::waiting(self.arrival), &units);
        let has_quota = constraints.max_gpus.is_some() && !want.only_watches;
        // Those who share by name seldom meet a rival, and would only slow each other down.
        let competes = self.draft.phase.is_some()
            && (want.hold == Hold::Exclusive || want.count.is_some() || has_quota);
        if competes {
            self.ledger.require_access()?;
        }
        loop {
            let lock = if competes { self.ledger.lock() } else { None };
            let names = self.ledger.list()?;
            // After the listing: a GPU that was drained and then freed must not look free and open.
            constraints.restrictions = restrictions::read()?;
            constraints.reserved = constraints.restrictions.reserved(view.host);
            let mut me = want.claimant(constraints, self.arrival);
            me.is_overdue = names.iter().any(|name| name.token == own.token && name.is_overdue);
            let ledger_view = LedgerView {
                read: &|name| self.ledger.examine(name.clone()),
                names: &names,
                own: &own,
                me: &me,
                draft: &self.draft,
                constraints,
                host: view.host,
            };
            let waited = self.waited();
            let time_left =
                constraints.patience().checked_sub(waited).filter(|left| !left.is_zero());
            let others =
                if time_left.is_some() { ledger_view.rivals() } else { ledger_view.everyone() };
            let snapshot = Snapshot {
                others: ledger_view.claimants(&others),
                arrival: self.arrival,
                is_overdue: me.is_overdue,
                waited,
            };
            match decide(&snapshot, want, constraints) {
                Decision::Grant { devices, .. }
                    if devices.iter().any(|it| want.unasked.contains(it)) =>
                {
                    return Ok(Attempt::MustAsk(devices));
                }
                Decision::Grant { devices, overtaken } => {
                    let Some(phase) = self.phase_to_record() else {
                        return Ok(Attempt::Granted(Box::new(Granted { devices, lease: None })));
                    };

                    let Some(lease) = self.take(&devices, want, phase, has_quota, &names, lock)?
                    else {
                        continue;
                    };
                    for waiter in overtaken {
                        self.ledger.note_overtaken(waiter);
                    }
                    // As ranks change, it can happen that nobody sleeps on us any more.
                    if constraints.order == Order::Fair
                        && let Some(next) = ledger_view.next_in_line(&others)
                    {
                        self.queued.leave();
                        sleep::wake(next);
                    }
                    self.log_grant(want, &devices);
                    return Ok(Attempt::Granted(Box::new(Granted { devices, lease: Some(lease) })));
                }
                Decision::Refuse(obstacle) => {
                    bail!(Refusal::new(want, &me, &obstacle, &others, waited, constraints))
                }
                Decision::Wait(obstacle) => {
                    self.queued.enter(&ledger_view, want)?;
                    drop(lock);
                    self.queued.tell(&ledger_view, want, &obstacle, &others, view);
                    // Past its patience, it waits only for holders that are ending.
                    let limit = time_left.unwrap_or(LOOK_EVERY / 8);
                    self.queued.sleep(&ledger_view, want, &obstacle, &others, limit)?;
                    return Ok(Attempt::Waited);
                }
            }
        }
    }

    /// For a waiter that cannot look at the host, as while the driver is upgraded. It keeps its
    /// place and sleeps a while, unless it has waited for as long as it may.
    pub fn wait_out(&mut self, fault: anyhow::Error, constraints: &Constraints) -> Result<()> {
        self.queued.ensure_not_dismissed()?;
        match constraints.patience().checked_sub(self.waited()) {
            Some(time_left) => self.queued.sleep_through(&fault, &self.draft, time_left),
            None => Err(fault),
        }
    }

    fn waited(&self) -> Duration {
        since_boot().saturating_sub(self.arrival.time)
    }

    /// `None` if no lease is to be written, or none can be.
    fn phase_to_record(&self) -> Option<Phase> {
        if self.ledger.is_on_read_only_mount() {
            log::warn!(
                target: TO_USER,
                "{LEASES} is read-only, so this container has no lease, and a count may take its GPUs"
            );
        }
        let phase = self.draft.phase.filter(|_| self.ledger.is_writable());
        if phase.is_none() {
            log::debug!("not recording a lease for {}", self.draft.label);
        }
        phase
    }

    /// Writes the lease. `None` if a request that is not among those `known` got in between.
    fn take(
        &self,
        devices: &[Device],
        want: &Want,
        phase: Phase,
        has_quota: bool,
        known: &[Name],
        lock: Option<File>,
    ) -> Result<Option<Lease>> {
        let ledger = &self.ledger;
        let token =
            new_token(&want.owner, want.share.is_some())?.with_short_id_of(self.arrival.token);
        let mut record = Record::new(token, &self.draft, want, devices);
        record.terms.waited = self.waited().as_secs();
        let name = Name::new(token, want.hold, phase, &record.units);
        if bundle::rival(ledger, known, &name).is_some() {
            drop(lock);
            bundle::wait_until_free(ledger, &name)?;
            return Ok(None);
        }
        ledger.write(&name, &record)?;
        let is_rival = |other: &Name| {
            let competes = other.may_conflict(&name) || has_quota && other.may_share_owner(&name);
            let is_in_the_way =
                competes && !other.is_waiting() || other.starts_from_same_bundle(&name);
            is_in_the_way && *other != name && !known.contains(other)
        };
        let has_rival = ledger.list()?.iter().any(is_rival);
        drop(lock);
        if has_rival {
            ledger.remove(&name);
            back_off(token);
            return Ok(None);
        }
        // Under a quota, each owner's grants have just removed their own dead records.
        if !has_quota {
            sweep(ledger, known, token);
        }
        Ok(Some(Lease::new(ledger, name, record)))
    }

    fn log_grant(&self, want: &Want, devices: &[Device]) {
        log::debug!("{} gets GPUs {}, {}", self.draft.label, Device::list(devices), want.hold);
        log::debug!("granted in {} us", self.waited().as_micros());
    }
}

/// A token is random, so two requests that have seen each other come back at different times.
pub(super) fn back_off(token: Token) {
    std::thread::sleep(Duration::from_micros(token.random_part() % 4000));
}

/// Removes a few dead records, since nobody else would ever look at those of shared holders.
/// Tokens are random, so the ones nearest to ours are a fair sample.
fn sweep(ledger: &Ledger, names: &[Name], own: Token) {
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| name.token.random_part().wrapping_sub(own.random_part()));
    for name in names.into_iter().take(SWEPT_PER_GRANT) {
        ledger.examine(name.clone());
    }
}
