//! The file of drains, reservations and bookings. Only root writes
//! it, and every start reads it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rungpu_linux::clock::{self, Moment};
use rungpu_linux::file;
use serde::{Deserialize, Serialize};

use crate::driver::Host;
use crate::gpu::Gpu;
use crate::share::lease::rules::{Booking, Restriction, Restrictions};
use crate::state::json::{self, Format};
use crate::state::{Lock, RESTRICTIONS};

/// Bookings may fill the file only this far, so that there is always room for drains.
const MAX_SIZE_FOR_BOOKINGS: usize = 1 << 20;
/// How long a booking stays in the file once it is over.
const KEPT_AFTER_END: Duration = Duration::from_secs(30 * 24 * 3600);

/// The file. What has run out stays in it, since the clock may only be wrong.
#[derive(Default, Deserialize, Serialize)]
pub struct Stored {
    /// By UUID.
    pub gpus: BTreeMap<String, StoredRestriction>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bookings: Vec<StoredBooking>,
}

impl Format for Stored {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 2 << 20;
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct StoredRestriction {
    /// In seconds since 1970.
    since: u64,
    reason: Option<String>,
    owner: Option<String>,
    end: Option<Moment>,
    /// The date that stood in the place of `end`, before there were bookings.
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<u64>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct StoredBooking {
    /// Its UUID.
    gpu: String,
    /// The UUIDs of that GPU, of the one that it is a part of, and of its own parts.
    overlaps: Vec<String>,
    owner: String,
    reason: Option<String>,
    made: Moment,
    from: Moment,
    until: Moment,
}

/// Those that are in force now, or are yet to begin.
pub fn read() -> Result<Restrictions> {
    Ok(Stored::read()?.in_force())
}

/// Nothing is written unless the file was read whole and `edit` succeeds.
pub fn change<T>(edit: impl FnOnce(&mut Stored) -> Result<T>) -> Result<T> {
    let _lock = Lock::Lasting.take()?;
    let mut stored = Stored::read()?;
    stored.bookings.retain(|booking| booking.until.time_since() < KEPT_AFTER_END);
    let bookings_before = stored.bookings.len();
    let outcome = edit(&mut stored)?;
    let has_new_booking = stored.bookings.len() > bookings_before;
    let mut bytes = serde_json::to_vec_pretty(&json::versioned(&stored))?;
    if bytes.len() > MAX_SIZE_FOR_BOOKINGS {
        stored.bookings.retain(|booking| booking.unless_over().is_some());
        bytes = serde_json::to_vec_pretty(&json::versioned(&stored))?;
    }
    ensure!(
        bytes.len() <= if has_new_booking { MAX_SIZE_FOR_BOOKINGS } else { Stored::MAX_SIZE },
        "there would be too many bookings; cancel some with `rungpuctl resume GPUS --for OWNER`"
    );
    file::replace_durably(Path::new(RESTRICTIONS), &bytes)
        .with_context(|| format!("cannot write {RESTRICTIONS}"))?;
    Ok(outcome)
}

/// Under Linux 6.18, e169e71 stored AMD's partitions by their own ids instead of their card's. This
/// converts those that the host has.
pub fn rename_partitions(host: &Host) -> Result<()> {
    let new_name = |old: &str| {
        let is_meant = |gpu: &&Gpu| gpu.second_uuid().is_some_and(|uuid| old.starts_with(uuid));
        host.gpus.iter().find(is_meant).map(|gpu| gpu.uuid.clone())
    };
    let has_second_uuids = host.gpus.iter().any(|gpu| gpu.second_uuid().is_some());
    if !has_second_uuids || Stored::read()?.uuids().iter().all(|old| new_name(old).is_none()) {
        return Ok(());
    }
    change(|stored| {
        for (old, restriction) in std::mem::take(&mut stored.gpus) {
            stored.gpus.insert(new_name(&old).unwrap_or(old), restriction);
        }
        for booking in &mut stored.bookings {
            for uuid in booking.overlaps.iter_mut().chain([&mut booking.gpu]) {
                *uuid = new_name(uuid).unwrap_or_else(|| uuid.clone());
            }
        }
        Ok(())
    })
}

impl Stored {
    fn read() -> Result<Self> {
        match file::read(RESTRICTIONS, Self::MAX_SIZE) {
            Ok(bytes) => json::parse(&bytes).with_context(|| {
                format!(
                    "{RESTRICTIONS} is damaged; remove it, and drain or reserve those GPUs again"
                )
            }),
            Err(error) if file::is_absent(&error) => Ok(Self::default()),
            Err(error) => Err(error).with_context(|| {
                format!("cannot read {RESTRICTIONS}, which says which GPUs are drained")
            }),
        }
    }

    pub fn in_force(&self) -> Restrictions {
        let mut restrictions = Restrictions::default();
        for (uuid, stored) in &self.gpus {
            if let Some(restriction) = stored.in_force() {
                restrictions.current.insert(uuid.clone(), restriction);
            }
        }
        for booking in self.bookings.iter().filter_map(StoredBooking::unless_over) {
            if booking.has_begun() {
                restrictions.current.entry(booking.gpu.clone()).or_insert(booking.as_reservation());
            }
            restrictions.bookings.push(booking);
        }
        restrictions.bookings.sort_by_key(|booking| booking.starts_in);
        restrictions
    }

    /// The UUIDs of all the GPUs that it names.
    pub fn uuids(&self) -> Vec<String> {
        self.gpus.keys().chain(self.bookings.iter().map(|booking| &booking.gpu)).cloned().collect()
    }
}

impl StoredRestriction {
    pub fn drain(reason: Option<String>) -> Self {
        Self { since: clock::unix_time(), reason, ..Self::default() }
    }

    pub fn reservation(owner: String, time: Duration, reason: Option<String>) -> Self {
        Self { owner: Some(owner), end: Some(Moment::after(time)), ..Self::drain(reason) }
    }

    /// `None` if its time is over.
    pub fn in_force(&self) -> Option<Restriction> {
        let time_left = self.end.as_ref().map(Moment::time_until).or(self.until.map(clock::until));
        if time_left == Some(Duration::ZERO) {
            return None;
        }
        Some(Restriction {
            since: self.since,
            reason: self.reason.clone(),
            owner: self.owner.clone(),
            time_left,
        })
    }
}

impl StoredBooking {
    pub fn new(booking: &Booking) -> Self {
        Self {
            gpu: booking.gpu.clone(),
            overlaps: booking.overlaps.clone(),
            owner: booking.owner.clone(),
            reason: booking.reason.clone(),
            made: Moment::after(Duration::ZERO),
            from: Moment::at(booking.from),
            until: Moment::at(booking.until),
        }
    }

    pub fn unless_over(&self) -> Option<Booking> {
        let ends_in = self.until.time_until();
        (!ends_in.is_zero()).then(|| Booking {
            gpu: self.gpu.clone(),
            overlaps: self.overlaps.clone(),
            owner: self.owner.clone(),
            reason: self.reason.clone(),
            from: self.from.date(),
            until: self.until.date(),
            starts_in: self.from.time_until(),
            ends_in,
            age: self.made.time_since(),
        })
    }
}
