//! The two clocks. A span of time is measured on the boot clock, which all processes share and
//! nobody can set. The wall clock can jump, and is only for dates.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::boot_id;

/// The boot clock. It goes on while the machine is suspended.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The wall clock, in seconds since 1970.
pub fn unix_time() -> u64 {
    wall_clock().as_secs()
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The date of a moment on the boot clock, by the wall clock as it goes now.
pub fn date_of(moment: Duration) -> u64 {
    date_ago(since_boot().saturating_sub(moment))
}

pub fn date_ago(ago: Duration) -> u64 {
    wall_clock().saturating_sub(ago).as_secs()
}

pub fn date_in(time: Duration) -> u64 {
    wall_clock().saturating_add(time).as_secs()
}

/// The time since a date, for when nothing but the date is known.
pub fn since(date: i64) -> Duration {
    wall_clock().saturating_sub(Duration::from_secs(date.try_into().unwrap_or(0)))
}

/// The time until a date, which is zero once that has come.
pub fn until(date: u64) -> Duration {
    Duration::from_secs(date).saturating_sub(wall_clock())
}

/// A moment that is stored on a disk. Until the next reboot it goes by the boot clock, and after
/// that by its date.
#[derive(Clone, Deserialize, Serialize)]
pub struct Moment {
    /// In seconds since 1970.
    date: u64,
    boot: String,
    since_boot: Duration,
}

impl Moment {
    pub fn after(time: Duration) -> Self {
        let since_boot = since_boot().saturating_add(time);
        Self { date: date_in(time), boot: boot_id().into(), since_boot }
    }

    /// A date that is not in the past.
    pub fn at(date: u64) -> Self {
        Self { date, ..Self::after(until(date)) }
    }

    pub fn date(&self) -> u64 {
        self.date
    }

    /// Zero once it has come.
    pub fn time_until(&self) -> Duration {
        if self.boot == boot_id() {
            self.since_boot.saturating_sub(since_boot())
        } else {
            until(self.date)
        }
    }

    /// Zero until it has come.
    pub fn time_since(&self) -> Duration {
        if self.boot == boot_id() {
            since_boot().saturating_sub(self.since_boot)
        } else {
            wall_clock().saturating_sub(Duration::from_secs(self.date))
        }
    }
}
