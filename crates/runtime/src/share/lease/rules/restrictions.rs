//! Drains, reservations and bookings, and whom they admit.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rungpu_linux::user::Lookup;

use super::claimant::{Claimant, Unit};
use crate::driver::Host;
use crate::gpu::Device;
use crate::share::lease::owner::{self, Owner};
use crate::text::Span;
use crate::typed::Owners;

#[derive(Clone, Debug, Default)]
pub struct Restrictions {
    /// What is in force now, by the UUID of the GPU or MIG device. A booking that has begun is a
    /// reservation here.
    pub current: BTreeMap<String, Restriction>,
    /// Those that are not over, the earliest first.
    pub bookings: Vec<Booking>,
}

/// A drain, or a reservation.
#[derive(Clone, Debug)]
pub struct Restriction {
    /// In seconds since 1970.
    pub since: u64,
    pub reason: Option<String>,
    /// The owners that it still admits, with commas between them. A drained GPU has none.
    pub owner: Option<String>,
    /// `None` if it lasts until someone lifts it.
    pub time_left: Option<Duration>,
}

/// A reservation of one GPU that was made for a later time.
#[derive(Clone, Debug)]
pub struct Booking {
    /// Its UUID.
    pub gpu: String,
    /// The UUIDs of that GPU, of the one that it is a part of, and of its own parts.
    pub overlaps: Vec<String>,
    pub owner: String,
    pub reason: Option<String>,
    /// In seconds since 1970, as is `until`. These are only shown.
    pub from: u64,
    pub until: u64,
    pub starts_in: Duration,
    pub ends_in: Duration,
    /// How long ago it was made.
    pub age: Duration,
}

/// The units that are reserved now, each with its owners.
#[derive(Clone, Debug, Default)]
pub struct Reserved(Vec<(Unit, String)>);

/// Why a GPU is closed to a job.
pub enum Closure<'a> {
    Now(&'a Restriction),
    /// The booking begins before the time that the job has asked for is over.
    TooSoon {
        booking: &'a Booking,
        asked: Duration,
    },
}

impl Restrictions {
    /// That of the device, of the GPU that it is a part of, or of one of its own parts. A drain
    /// comes before a reservation.
    pub fn of(&self, device: &Device) -> Option<&Restriction> {
        if self.current.is_empty() {
            return None;
        }
        let related = device.overlapping().into_iter();
        let found = related.filter_map(|related| self.current.get(related.uuid()));
        found.min_by_key(|restriction| !restriction.is_drain())
    }

    /// The bookings on the device that are yet to begin, the earliest first.
    pub fn future_bookings(&self, device: &Device) -> impl Iterator<Item = &Booking> {
        let is_on_it =
            |booking: &Booking| device.overlapping().iter().any(|it| it.uuid() == booking.gpu);
        self.bookings.iter().filter(move |booking| !booking.has_begun() && is_on_it(booking))
    }

    /// The first time that someone else has booked the device for.
    pub fn next_booking(&self, device: &Device, owner: &Owner) -> Option<&Booking> {
        self.future_bookings(device).find(|booking| !booking.is_for(owner))
    }

    /// Whether a job of this owner may take the device. `time` is how long the job says that it needs.
    pub fn admits(&self, device: &Device, owner: &Owner, time: Option<Duration>) -> bool {
        self.closure(device, owner, time).is_none()
    }

    /// Why it may not.
    pub fn closure(
        &self,
        device: &Device,
        owner: &Owner,
        time: Option<Duration>,
    ) -> Option<Closure<'_>> {
        if let Some(restriction) = self.of(device).filter(|it| !it.is_for(owner)) {
            return Some(Closure::Now(restriction));
        }
        let booking = self.next_booking(device, owner)?;
        let asked = time.filter(|time| *time > booking.starts_in)?;
        Some(Closure::TooSoon { booking, asked })
    }

    pub fn reserved(&self, host: &Host) -> Reserved {
        let present = host.devices().map(|device| (Unit::of(&device), self.of(&device)));
        // A job can still hold a GPU that is lost, and is not charged for it all of a sudden.
        let lost = host.missing.iter().filter_map(|gpu| {
            Some((Unit { minor: gpu.minor?.0, mig: None }, self.current.get(gpu.uuid.as_ref()?)))
        });
        let with_owner = |(unit, restriction): (Unit, Option<&Restriction>)| {
            Some((unit, restriction?.owner.clone()?))
        };
        Reserved(present.chain(lost).filter_map(with_owner).collect())
    }
}

impl Reserved {
    /// The claimant, knowing which of its units are reserved for its owner.
    pub fn mark(&self, mut claimant: Claimant) -> Claimant {
        for (unit, owners) in &self.0 {
            if claimant.units.contains(unit) && owner::is_listed(&claimant.owner, owners) {
                claimant.reserved.push(*unit);
            }
        }
        claimant
    }
}

impl Restriction {
    pub fn is_drain(&self) -> bool {
        self.owner.is_none()
    }

    pub fn is_for(&self, owner: &Owner) -> bool {
        self.owner.as_ref().is_some_and(|owners| owner.is_among(owners))
    }

    pub fn state(&self) -> &'static str {
        if self.is_drain() { "drained" } else { "reserved" }
    }

    /// `drained (fan is broken)`, or `reserved for alice for another 3h`.
    pub fn describe(&self) -> String {
        let mut text = self.state().to_owned();
        if let Some(owner) = &self.owner {
            text += &format!(" for {owner}");
        }
        if let Some(left) = self.time_left {
            text += &format!(" for another {}", Span(left));
        }
        if let Some(reason) = &self.reason {
            text += &format!(" ({reason})");
        }
        text
    }
}

impl Booking {
    pub fn has_begun(&self) -> bool {
        self.starts_in.is_zero()
    }

    pub fn is_for(&self, owner: &Owner) -> bool {
        owner.is_among(&self.owner)
    }

    /// Whether it could be for this owner, for all that we can look up now.
    pub fn may_be_for(&self, owner: &Owner) -> bool {
        let lookups = Owners::stored(&self.owner).lookups_for(&owner.name);
        // `reserve` has found each group, so one that is missing now is out of reach.
        lookups.iter().any(|(name, lookup)| match lookup {
            Lookup::Found => false,
            Lookup::Missing => owner.is_a_user() || name.starts_with('@'),
            Lookup::Failed => true,
        })
    }

    pub fn as_reservation(&self) -> Restriction {
        Restriction {
            since: self.from,
            reason: self.reason.clone(),
            owner: Some(self.owner.clone()),
            time_left: Some(self.ends_in),
        }
    }
}

/// What follows "the GPU is".
impl fmt::Display for Closure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Now(restriction) => f.write_str(&restriction.describe()),
            Self::TooSoon { booking, asked } => write!(
                f,
                "booked for {} in {}, which is sooner than the {} asked for",
                booking.owner,
                Span(booking.starts_in),
                Span(*asked)
            ),
        }
    }
}
