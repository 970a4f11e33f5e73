//! Taking GPUs out of use, for everybody or for all but some owners, and putting them back.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rungpu_linux::{clock, user};
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::request::DeviceList;
use rungpu_runtime::share::lease::job;
use rungpu_runtime::share::lease::ledger::Ledger;
use rungpu_runtime::share::lease::ledger::restrictions::{
    self, Stored, StoredBooking, StoredRestriction,
};
use rungpu_runtime::share::lease::limits::Limiter;
use rungpu_runtime::share::lease::rules::{Booking, Restriction, Restrictions};
use rungpu_runtime::share::misspelt;
use rungpu_runtime::text::Quoted;
use rungpu_runtime::typed::Owners;
use rungpu_runtime::{makes, select};

/// A GPU that an admin has named.
#[derive(Clone)]
pub struct Gpu {
    /// Its index, or its UUID if the driver does not describe it.
    pub name: String,
    uuid: String,
    /// The UUIDs of itself, of the GPU that it is a part of, and of its own parts.
    overlaps: Vec<String>,
}

/// What a command has undone on one GPU, and what it has left there.
pub struct Change {
    pub gpu: Gpu,
    /// The drain or the reservation that was in force.
    pub lifted: Option<Restriction>,
    pub cancelled: Vec<Booking>,
    pub kept: Vec<Booking>,
    /// The drain or the reservation that stays in force.
    pub stays: Option<Restriction>,
}

pub struct Reservation {
    pub owners: Owners,
    /// In seconds since 1970. `None` for now.
    pub from: Option<u64>,
    pub time: Duration,
    pub reason: Option<String>,
}

/// The error for a reservation that overlaps another.
#[derive(Debug)]
pub struct Overlap {
    pub gpu: String,
    pub owner: String,
    pub from: u64,
    pub until: u64,
}

impl std::fmt::Display for Overlap {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "GPU {} is already reserved for {}", self.gpu, self.owner)
    }
}

/// A running job that will still be on a GPU when its reservation begins.
pub struct InTheWay {
    pub name: String,
    pub owner: String,
    pub time_left: Option<Duration>,
}

pub fn drain(list: &DeviceList, reason: Option<String>, config: &Config) -> Result<Vec<Change>> {
    let gpus = find(list, &[], config)?;
    restrictions::change(|stored| {
        let mut changes = Vec::new();
        for gpu in gpus {
            let old =
                stored.gpus.insert(gpu.uuid.clone(), StoredRestriction::drain(reason.clone()));
            changes
                .push(Change { lifted: old.and_then(|old| old.in_force()), ..Change::none(gpu) });
        }
        Ok(changes)
    })
}

pub fn reserve(list: &DeviceList, new: &Reservation, config: &Config) -> Result<Vec<Change>> {
    let gpus = find(list, &[], config)?;
    // Without that key an owner can be any name that containers declare.
    if config.allocator.find_owner {
        new.owners.names().for_each(|name| misspelt::warn_if_nobody(name, config));
    }
    for group in new.owners.groups() {
        ensure!(user::group_id(group).is_some(), "this host has no group {}", Quoted(group));
    }
    restrictions::change(|stored| {
        let reserve_one = |gpu| match new.from {
            Some(from) => book(stored, gpu, from, new),
            None => reserve_now(stored, gpu, new),
        };
        gpus.into_iter().map(reserve_one).collect()
    })
}

/// It takes the place of the reservation that is in force.
fn reserve_now(stored: &mut Stored, gpu: Gpu, new: &Reservation) -> Result<Change> {
    let before = stored.in_force();
    let lifted = before.current.get(&gpu.uuid).cloned();
    // When the reservation ran out, the GPU would be back in use.
    if lifted.as_ref().is_some_and(Restriction::is_drain) {
        bail!("GPU {} is drained; resume it before you reserve it", gpu.name);
    }
    let mut later = before.bookings.iter().filter(|booking| !booking.has_begun());
    if let Some(other) = later.find(|it| gpu.overlaps.contains(&it.gpu) && it.starts_in < new.time)
    {
        bail!(Overlap::with(&gpu, other));
    }
    cancel(stored, &gpu, Booking::has_begun);
    let reservation =
        StoredRestriction::reservation(new.owners.to_string(), new.time, new.reason.clone());
    stored.gpus.insert(gpu.uuid.clone(), reservation);
    Ok(Change { lifted, ..Change::none(gpu) })
}

fn book(stored: &mut Stored, gpu: Gpu, from: u64, new: &Reservation) -> Result<Change> {
    let until = from.saturating_add(new.time.as_secs());
    let before = stored.in_force();
    let overlaps =
        |it: &&Booking| gpu.overlaps.contains(&it.gpu) && it.from < until && from < it.until;
    if let Some(other) = before.bookings.iter().find(overlaps) {
        bail!(Overlap::with(&gpu, other));
    }
    for current in gpu.overlaps.iter().filter_map(|uuid| stored.gpus.get(uuid)?.in_force()) {
        if let Restriction { owner: Some(owner), time_left: Some(left), since, .. } = current
            && from < clock::date_in(left)
        {
            bail!(Overlap { gpu: gpu.name, owner, from: since, until: clock::date_in(left) });
        }
    }
    stored.bookings.push(StoredBooking::new(&Booking {
        gpu: gpu.uuid.clone(),
        overlaps: gpu.overlaps.clone(),
        owner: new.owners.to_string(),
        reason: new.reason.clone(),
        from,
        until,
        starts_in: clock::until(from),
        ends_in: clock::until(until),
        age: Duration::ZERO,
    }));
    Ok(Change::none(gpu))
}

/// With owners, it cancels the reservations and bookings that are for nobody else. Without any,
/// it lifts what is in force now.
pub fn resume(list: &DeviceList, owner: Option<&Owners>, config: &Config) -> Result<Vec<Change>> {
    let is_meant = |name: Option<&str>| match owner {
        Some(owner) => name.is_some_and(|name| owner.cover(&Owners::stored(name))),
        None => true,
    };
    restrictions::change(|stored| {
        let mut changes = Vec::new();
        for gpu in find(list, &stored.uuids(), config)? {
            let current = stored.gpus.get(&gpu.uuid).and_then(StoredRestriction::in_force);
            let lifted = current.filter(|current| is_meant(current.owner.as_deref()));
            if lifted.is_some() || owner.is_none() {
                stored.gpus.remove(&gpu.uuid);
            }
            let cancelled = cancel(stored, &gpu, |booking| {
                is_meant(Some(&booking.owner)) && (owner.is_some() || booking.has_begun())
            });
            let mut kept = stored.in_force().bookings;
            kept.retain(|booking| booking.gpu == gpu.uuid);
            let stays = stored.gpus.get(&gpu.uuid).and_then(StoredRestriction::in_force);
            changes.push(Change { gpu, lifted, cancelled, kept, stays });
        }
        Ok(changes)
    })
}

/// Removes those of the GPU's bookings that pass the test, and returns them.
fn cancel(stored: &mut Stored, gpu: &Gpu, is_meant: impl Fn(&Booking) -> bool) -> Vec<Booking> {
    let mut cancelled = Vec::new();
    stored.bookings.retain(|stored| match stored.unless_over() {
        Some(booking) if booking.gpu == gpu.uuid && is_meant(&booking) => {
            cancelled.push(booking);
            false
        }
        _ => true,
    });
    cancelled
}

/// The jobs of other owners that are on these GPUs, and whose limits let them stay until the
/// reservation has begun.
pub fn in_the_way(changes: &[Change], new: &Reservation, config: &Config) -> Result<Vec<InTheWay>> {
    let starts_in = new.from.map(clock::until).unwrap_or_default();
    let restrictions: Restrictions = restrictions::read()?;
    let limiter = Limiter::new(config, &restrictions);
    let entries = Ledger::open()?.everyone()?;
    let mut found = Vec::new();
    for job in job::jobs(entries.iter().filter(|entry| !entry.is_waiting())) {
        let on_them = job.leases().find(|lease| {
            !lease.is_monitor()
                && !new.owners.include(&lease.owner.name)
                && touch(changes, lease.devices())
        });
        let Some(lease) = on_them else { continue };
        let time_left = limiter.limits_of(&job).time_of(lease).map(|limit| limit.left);
        if time_left.is_none_or(|left| left > starts_in) {
            found.push(InTheWay {
                name: job.label().into(),
                owner: lease.owner.name.clone(),
                time_left,
            });
        }
    }
    Ok(found)
}

/// The names and the owners of the outside jobs on these GPUs. Nothing has told them of the change.
pub fn outside_jobs_on(changes: &[Change]) -> Result<Vec<(String, String)>> {
    let entries = Ledger::open()?.holders()?;
    let mut jobs = job::jobs(&entries);
    jobs.retain(|job| job.is_outside() && touch(changes, &job.devices()));
    Ok(jobs.iter().map(|job| (job.label().into(), job.owner().name.clone())).collect())
}

fn touch(changes: &[Change], uuids: &[String]) -> bool {
    uuids.iter().any(|uuid| changes.iter().any(|change| change.gpu.overlaps.contains(uuid)))
}

impl Change {
    fn none(gpu: Gpu) -> Self {
        Self { gpu, lifted: None, cancelled: Vec::new(), kept: Vec::new(), stays: None }
    }
}

impl Overlap {
    fn with(gpu: &Gpu, other: &Booking) -> Self {
        Self {
            gpu: gpu.name.clone(),
            owner: other.owner.clone(),
            from: other.from,
            until: other.until,
        }
    }
}

/// A GPU that needs repair may be lost, or be among those that were `restricted` and have since
/// been taken out of the machine.
fn find(list: &DeviceList, restricted: &[String], config: &Config) -> Result<Vec<Gpu>> {
    let host = match makes::discover_all(config, Refresh::IfMigIsOn) {
        Ok(host) => host,
        Err(error) => {
            let known = makes::last_known(config);
            if known.gpus.is_empty() && restricted.is_empty() {
                return Err(error);
            }
            known
        }
    };
    let mut uuids = Vec::new();
    match list {
        DeviceList::All => {
            uuids.extend(host.gpus.iter().map(|gpu| gpu.uuid.clone()));
            uuids.extend(host.missing.iter().filter_map(|gpu| gpu.uuid.clone()));
            uuids.extend_from_slice(restricted);
        }
        DeviceList::These(selectors) => {
            for selector in selectors {
                let typed = selector.to_string();
                match restricted.iter().find(|uuid| uuid.eq_ignore_ascii_case(&typed)) {
                    Some(uuid) => uuids.push(uuid.clone()),
                    None => uuids
                        .extend(select::uuids_even_if_lost(std::slice::from_ref(selector), &host)?),
                }
            }
        }
    }
    let mut gpus: Vec<Gpu> = Vec::new();
    for uuid in uuids {
        if gpus.iter().all(|gpu| gpu.uuid != uuid) {
            gpus.push(match host.device(&uuid) {
                Some(device) => {
                    let overlaps = device.overlapping().iter().map(|it| it.uuid().into()).collect();
                    Gpu { name: device.to_string(), uuid, overlaps }
                }
                None => Gpu { name: uuid.clone(), overlaps: vec![uuid.clone()], uuid },
            });
        }
    }
    Ok(gpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3600;

    /// A whole GPU, or one of its two MIG devices.
    fn gpu(uuid: &str) -> Gpu {
        let overlaps =
            if uuid == "GPU" { vec!["GPU", "MIG-1", "MIG-2"] } else { vec![uuid, "GPU"] };
        Gpu {
            name: uuid.into(),
            uuid: uuid.into(),
            overlaps: overlaps.into_iter().map(String::from).collect(),
        }
    }

    fn lasting(hours: u64) -> Reservation {
        Reservation {
            owners: "ann".parse().unwrap(),
            from: None,
            time: Duration::from_secs(hours * HOUR),
            reason: None,
        }
    }

    #[test]
    fn bookings_may_touch_but_not_overlap() {
        let mut stored = Stored::default();
        let noon = clock::unix_time() + 10 * HOUR;
        let mut books = |uuid, from| book(&mut stored, gpu(uuid), from, &lasting(2)).is_ok();
        assert!(books("MIG-1", noon));
        assert!(!books("MIG-1", noon + HOUR));
        assert!(!books("GPU", noon - HOUR));
        assert!(books("MIG-2", noon));
        assert!(books("GPU", noon + 2 * HOUR));
    }

    #[test]
    fn a_reservation_must_be_over_when_a_booking_begins() {
        let mut stored = Stored::default();
        book(&mut stored, gpu("GPU"), clock::unix_time() + 2 * HOUR, &lasting(1)).unwrap();
        assert!(reserve_now(&mut stored, gpu("GPU"), &lasting(3)).err().unwrap().is::<Overlap>());
        assert!(reserve_now(&mut stored, gpu("GPU"), &lasting(1)).is_ok());
    }

    #[test]
    fn a_reservation_does_not_take_the_place_of_a_drain() {
        let mut stored = Stored::default();
        stored.gpus.insert("GPU".into(), StoredRestriction::drain(None));
        assert!(reserve_now(&mut stored, gpu("GPU"), &lasting(1)).is_err());
        assert!(stored.in_force().current["GPU"].is_drain());
    }
}
