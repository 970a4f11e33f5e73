//! Taking a lease, and waiting for one.
//!
//! A request writes its record and then lists the ledger once more. If a conflicting record has
//! appeared that it did not know when it decided, it withdraws and tries again. Of two requests
//! that overlap in time, at least one sees the other. So a GPU is never granted twice, even if
//! someone's turn with the lock outlasts the patience of the rest.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::getppid;

use super::choice::{self, Free};
use super::decide::{Party, Standing, Unit};
use super::ledger::{Ledger, Record};
use super::life::{Life, State};
use super::name::{Name, Phase};
use super::survey::{self, Entry, STUCK_AFTER, Seeker};
use super::{Lease, refusal};
use crate::gpu::Device;
use crate::linux::sys::since_boot;
use crate::request::{Hold, Wait};

/// Long enough for an engine to notice that the previous job has ended.
const DEFAULT_WAIT: Duration = Duration::from_secs(3);
/// A waiter is to start within 100 ms of a release, and to cost under 1% of a core.
const POLL: Duration = Duration::from_millis(80);
const NOTICE_EVERY: Duration = Duration::from_secs(2);
/// The time between a shim and its hook is the runtime's: a fraction of a second.
const BUNDLE_WAIT: Duration = Duration::from_secs(30);
/// In a choice, one process from outside the ledger outweighs any number of shared holders.
const BUSY_LOAD: u64 = 1 << 32;

pub struct Ask<'a> {
    pub hold: Hold,
    pub candidates: Vec<Device<'a>>,
    /// How many of the candidates, unless it is all of them.
    pub count: Option<usize>,
    /// The candidates on which some process is computing.
    pub busy: Vec<Device<'a>>,
    pub wants_all: bool,
    pub label: String,
    /// The container's id. `rungpuctl run` has none.
    pub id: Option<&'a str>,
    pub life: Life,
    /// For the shim, a hash that identifies the bundle.
    pub bundle: Option<u64>,
    /// Whether it only wants to know what it would get.
    pub is_preview: bool,
}

pub struct Patience<'a> {
    pub wait: Option<Wait>,
    /// The most, for a caller that an engine is waiting for.
    pub cap: Option<Duration>,
    /// Whether there is no point in waiting once our parent is gone.
    pub serves_parent: bool,
    /// How to ask for a longer wait.
    pub option: &'a str,
    /// Told what we are waiting for, whenever that changes.
    pub notify: &'a dyn Fn(&str),
}

impl Ask<'_> {
    pub(super) fn phase(&self) -> Phase {
        self.bundle.map_or(Phase::Held { generation: 0 }, |bundle| Phase::Reserved { bundle })
    }

    /// Whether it wants GPUs to itself, or has some chosen for it.
    fn competes(&self) -> bool {
        self.hold == Hold::Exclusive || self.count.is_some()
    }

    fn record(&self, devices: &[Device]) -> Record {
        let uuids = devices.iter().map(|device| device.uuid().to_owned()).collect();
        Record::new(self, uuids, devices.iter().map(Unit::of).collect())
    }
}

/// The devices, and their lease unless we may not write one and can do without.
pub fn acquire<'a>(ask: &Ask<'a>, patience: &Patience) -> Result<(Vec<Device<'a>>, Option<Lease>)> {
    let (began, parent) = (Instant::now(), getppid());
    let ledger = if ask.is_preview { Ledger::open_to_read() } else { Ledger::open() }?;
    if !ask.is_preview && ask.competes() {
        ledger.require_access()?;
    }
    let arrival = u64::try_from(since_boot().as_nanos())?;
    let name = Name::new(ask.hold, Phase::Waiting { arrival }, minors(&ask.candidates))?;
    let party = Party {
        hold: ask.hold,
        units: ask.candidates.iter().map(Unit::of).collect(),
        standing: Standing::Wants(ask.count.unwrap_or(ask.candidates.len())),
    };
    let seeker = Seeker { name: &name, party: &party, life: &ask.life };
    let mut waiter =
        Waiter { ask, patience, ledger: &ledger, seeker, began, queued: false, notice: None };

    let granted = loop {
        if let Some(granted) = waiter.attempt()? {
            break granted;
        }
        while !waiter.pause()? {
            let orphaned = patience.serves_parent && getppid() != parent;
            ensure!(!orphaned, "gave up waiting for GPUs: the caller is gone");
            let ended = matches!(ask.life.state(), None | Some(State::Ending));
            ensure!(!ended, "gave up waiting for GPUs: the container is gone");
        }
    };
    drop(waiter);
    log::debug!("granted in {} us", began.elapsed().as_micros());
    let Granted { devices, recorded } = granted;
    Ok((devices, recorded.map(|(name, record)| Lease { ledger, name, record })))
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

struct Granted<'a> {
    devices: Vec<Device<'a>>,
    recorded: Option<(Name, Record)>,
}

struct Waiter<'w, 'a> {
    ask: &'w Ask<'a>,
    patience: &'w Patience<'w>,
    ledger: &'w Ledger,
    seeker: Seeker<'w>,
    began: Instant,
    queued: bool,
    /// What was last said, and when that was last found to be true.
    notice: Option<(String, Instant)>,
}

impl<'a> Waiter<'_, 'a> {
    /// Takes the GPUs, or else a place in the queue.
    fn attempt(&mut self) -> Result<Option<Granted<'a>>> {
        let (ask, ledger) = (self.ask, self.ledger);
        loop {
            // Those who share seldom meet a rival, and would only slow each other down.
            let lock = ask.competes().then(|| ledger.lock());
            let known = ledger.list()?;
            let Some(available) = self.available(&known) else {
                if ledger.is_writable() && !known.contains(self.seeker.name) {
                    ledger.write(self.seeker.name, &ask.record(&ask.candidates))?;
                    self.queued = true;
                }
                return Ok(None);
            };
            let devices = self.choose(&available)?;
            if !ledger.is_writable() {
                log::debug!("not recording the lease: this user may not write to the ledger");
                return Ok(Some(Granted { devices, recorded: None }));
            }
            let name = Name::new(ask.hold, ask.phase(), minors(&devices))?;
            if rival_for_bundle(ledger, &known, &name).is_some() {
                drop(lock);
                wait_for_bundle(ledger, &name)?;
                continue;
            }
            let record = ask.record(&devices);
            ledger.write(&name, &record)?;
            let now = ledger.list()?;
            let is_rival = |other: &Name| {
                let conflicts = !other.is_waiting() && other.may_conflict(&name)
                    || other.reserves_same_bundle(&name);
                conflicts && *other != name && !known.contains(other)
            };
            let has_rival = now.iter().any(is_rival);
            drop(lock);
            if !has_rival {
                self.seeker.sweep(ledger, known);
                return Ok(Some(Granted { devices, recorded: Some((name, record)) }));
            }
            ledger.remove(&name);
            // The token is random, so two that have seen each other come back at different times.
            std::thread::sleep(Duration::from_micros((name.token.0 % 4000) as u64));
        }
    }

    /// What we may take, if that is enough.
    fn available(&self, names: &[Name]) -> Option<Vec<Unit>> {
        let party = self.seeker.party;
        let available =
            party.available(&parties(&self.seeker.obstacles(self.ledger, names, false)));
        party.is_met_by(&available).then_some(available)
    }

    fn choose(&self, available: &[Unit]) -> Result<Vec<Device<'a>>> {
        let mut free = self.ask.candidates.clone();
        free.retain(|device| available.contains(&Unit::of(device)));
        let Some(count) = self.ask.count else {
            return Ok(free);
        };
        let mut sharers =
            if self.ask.hold == Hold::Shared { survey::everyone(self.ledger)? } else { Vec::new() };
        sharers.retain(|entry| entry.hold() == Hold::Shared && !entry.name.is_waiting());
        let load =
            |device: &Device| match sharers.iter().filter(|entry| entry.overlaps(device)).count() {
                0 if self.ask.busy.contains(device) => BUSY_LOAD,
                holders => holders as u64,
            };
        let closeness =
            free.iter().map(|a| free.iter().map(|b| a.closeness(b)).collect()).collect();
        let chosen =
            choice::choose(&Free { load: free.iter().map(load).collect(), closeness }, count);
        let chosen: Vec<Device> =
            chosen.into_iter().filter_map(|index| free.get(index).copied()).collect();
        for device in chosen.iter().filter(|device| load(device) == BUSY_LOAD) {
            log::warn!(
                "GPU {device} was busy with a process that holds no lease, but no other is free"
            );
        }
        Ok(chosen)
    }

    /// Sleeps a little, and says whether another attempt is worth the lock. Fails when our time is
    /// up.
    fn pause(&mut self) -> Result<bool> {
        let waited = self.began.elapsed();
        let asked = self.patience.wait.map_or(DEFAULT_WAIT, |wait| wait.0);
        let cap = self.patience.cap.unwrap_or(Duration::MAX);
        let is_due = waited >= asked.min(cap);
        let is_news_due =
            self.notice.as_ref().is_none_or(|notice| notice.1.elapsed() >= NOTICE_EVERY);
        if is_due || is_news_due {
            let obstacles = self.seeker.obstacles(self.ledger, &self.ledger.list()?, true);
            let (party, others) = (self.seeker.party, parties(&obstacles));
            let available = party.available(&others);
            if party.is_met_by(&available) {
                return Ok(true);
            }
            let grace = self.patience.wait.is_none()
                && waited < STUCK_AFTER.min(cap)
                && party.is_nearly_met(&others);
            if is_due && !grace {
                let capped = self.patience.cap.filter(|cap| asked > *cap);
                bail!(refusal::Refusal(refusal::refusal(
                    self.ask,
                    &obstacles,
                    available.len(),
                    waited,
                    capped,
                    self.patience.option
                )));
            }
            if is_news_due {
                let text = refusal::notice(self.ask, &obstacles);
                if self.notice.as_ref().is_none_or(|notice| notice.0 != text) {
                    (self.patience.notify)(&text);
                }
                self.notice = Some((text, Instant::now()));
            }
        }
        std::thread::sleep(POLL);
        Ok(self.available(&self.ledger.list()?).is_some())
    }
}

impl Drop for Waiter<'_, '_> {
    fn drop(&mut self) {
        if self.queued {
            self.ledger.remove(self.seeker.name);
        }
    }
}

fn parties(entries: &[Entry]) -> Vec<Party> {
    entries.iter().map(Entry::party).collect()
}

fn minors(devices: &[Device]) -> Vec<u32> {
    devices.iter().map(|device| device.gpu.minor.0).collect()
}
