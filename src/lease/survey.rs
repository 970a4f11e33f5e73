//! Reading the ledger: which records are alive, and what stands in the way of a request.

use std::time::Duration;

use anyhow::Result;

use super::decide::{Party, Standing, Unit};
use super::ledger::{DIR, Ledger, Record};
use super::life::{Life, State};
use super::name::{Name, Phase};
use crate::gpu::{Device, Minor};
use crate::request::Hold;

/// A holder that has been ending for this long is stuck, and nobody waits for it unasked.
pub const STUCK_AFTER: Duration = Duration::from_secs(60);
/// Each grant checks this many records that are no concern of its own, to remove the dead.
const SWEPT_PER_GRANT: usize = 3;

/// A holder or a waiter that is, or may be, alive.
pub struct Entry {
    pub(super) name: Name,
    pub owner: u32,
    /// Or why it cannot be read.
    pub record: Result<Record>,
    pub state: State,
}

impl Entry {
    pub fn hold(&self) -> Hold {
        self.name.hold
    }

    pub fn phase(&self) -> Phase {
        self.name.phase
    }

    pub fn label(&self) -> &str {
        self.record.as_ref().map_or("an unknown holder", |record| &record.label)
    }

    pub fn path(&self) -> String {
        format!("{DIR}/{}", self.name)
    }

    /// Whether it has or wants this very device, rather than its GPU or a part of it.
    pub fn names(&self, device: &Device) -> bool {
        self.party().units.contains(&Unit::of(device))
    }

    pub fn overlaps(&self, device: &Device) -> bool {
        self.party().units.iter().any(|unit| unit.overlaps(&Unit::of(device)))
    }

    pub fn has_part_of(&self, gpu: Minor) -> bool {
        self.name.minors.contains(&gpu.0)
    }

    pub(super) fn party(&self) -> Party {
        let record = self.record.as_ref().ok();
        let whole = || self.name.minors.iter().map(|&minor| Unit { minor, mig: None }).collect();
        Party {
            hold: self.name.hold,
            units: record.map_or_else(whole, |record| record.units.clone()),
            standing: match (record, self.state) {
                (Some(record), _) if self.name.is_waiting() => Standing::Wants(record.count),
                (_, State::Ending) => Standing::Ends,
                _ => Standing::Holds,
            },
        }
    }
}

/// `None` if the record is gone or its life has ended, in which case it is removed.
pub(super) fn examine(ledger: &Ledger, name: Name) -> Option<Entry> {
    let (owner, record) = ledger.read(&name)?;
    let state = match record.as_ref().map(|record| record.life.state()) {
        // A waiter holds nothing, so nothing is lost with its record.
        Ok(Some(State::Ending)) | Err(_) if name.is_waiting() => None,
        Ok(Some(State::Ending)) => match ledger.ending_for(&name) {
            long if long >= STUCK_AFTER => Some(State::Stuck(long)),
            _ => Some(State::Ending),
        },
        Ok(state) => state,
        Err(_) => Some(State::Damaged),
    };
    if state.is_none() {
        ledger.remove(&name);
    }
    Some(Entry { state: state?, name, owner, record })
}

/// All holders, and then the waiters in their order of arrival.
pub fn everyone(ledger: &Ledger) -> Result<Vec<Entry>> {
    let mut entries: Vec<Entry> =
        ledger.list()?.into_iter().filter_map(|name| examine(ledger, name)).collect();
    entries.sort_by_key(|entry| {
        (arrival(&entry.name), entry.record.as_ref().map(|r| r.since).ok(), entry.name.token)
    });
    // While a lease passes from one life to the next, it has two records.
    entries.dedup_by_key(|entry| entry.name.token);
    Ok(entries)
}

/// A request that is looking at the ledger.
pub(super) struct Seeker<'a> {
    /// Its name as a waiter, whether or not it is in the queue.
    pub name: &'a Name,
    pub party: &'a Party,
    pub life: &'a Life,
}

impl Seeker<'_> {
    /// Those among `names` that keep something from this request: holders, then earlier waiters.
    ///
    /// Unless `all` are wanted, a record is not even opened if it could not change the answer.
    /// So the cost of a decision follows the number of GPUs, not that of containers.
    pub fn obstacles(&self, ledger: &Ledger, names: &[Name], all: bool) -> Vec<Entry> {
        let is_ahead =
            |name: &&Name| (arrival(name), name.token) < (arrival(self.name), self.name.token);
        let mut names: Vec<&Name> =
            names.iter().filter(|name| name.may_conflict(self.name)).filter(is_ahead).collect();
        names.sort_by_key(|name| (arrival(name), name.token));

        let (mut open, mut obstacles) = (self.party.units.clone(), Vec::new());
        for name in names {
            let matters = self.party.is_met_by(&open)
                && open.iter().any(|unit| name.minors.contains(&unit.minor));
            if (all || matters)
                && let Some(entry) =
                    examine(ledger, name.clone()).filter(|entry| self.yields_to(entry))
            {
                let party = entry.party();
                open.retain(|unit| !party.blocks(self.party.hold, unit));
                obstacles.push(entry);
            }
        }
        obstacles
    }

    fn yields_to(&self, entry: &Entry) -> bool {
        // A stopped waiter cannot take its turn. It keeps its place, but holds up nobody.
        let asleep = entry.name.is_waiting() && entry.state == State::Stopped;
        // A hook that failed half-way can be run again for the same container.
        let ourselves = entry.record.as_ref().is_ok_and(|record| record.life.is_same_as(self.life));
        !asleep && !ourselves
    }

    /// Nobody else would ever look at the records of shared holders. Tokens are random, so those
    /// nearest to ours are a fair sample.
    pub fn sweep(&self, ledger: &Ledger, mut names: Vec<Name>) {
        names.sort_by_key(|name| name.token.0.wrapping_sub(self.name.token.0).wrapping_sub(1));
        names.into_iter().take(SWEPT_PER_GRANT).for_each(|name| drop(examine(ledger, name)));
    }
}

/// Holders sort before all waiters.
fn arrival(name: &Name) -> Option<u64> {
    match name.phase {
        Phase::Waiting { arrival } => Some(arrival),
        _ => None,
    }
}
