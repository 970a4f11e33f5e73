//! System calls that no crate wraps safely.

#![allow(unsafe_code)]

pub mod bpf;
pub mod child;
pub mod mount;
pub mod signals;
pub mod start;

use std::io;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// A clock that all processes share and that nobody can set, which `Instant` does not promise.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The wall clock, in the seconds that records and file times count.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The result of a raw system call.
fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}
