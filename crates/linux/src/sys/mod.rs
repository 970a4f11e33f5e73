//! System calls that no crate wraps safely.

#![allow(unsafe_code)]

pub mod bpf;
pub mod child;
pub mod mount;
pub mod signals;
pub mod start;

use std::io;

/// The result of a raw system call.
fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}
