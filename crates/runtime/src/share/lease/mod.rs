//! Who holds which GPU.
//!
//! A lease is a file that lists its holder's processes, and perhaps their cgroup. We call that list
//! the holder's life. The lease has ended when all of them are gone, whether or not the file is. So
//! nothing needs to run when a container stops, and nothing leaks when a start is killed.
//!
//! Each of these modules uses only those above it:
//!
//! ```text
//! owner     whom a lease is charged to
//! rules     who gets which GPUs, without any I/O
//! ledger    the records, and reading and changing them
//! naming    which job a person means
//! job       which leases belong together
//! limits    how long a job may run
//! line_up   the queue, with its forecast
//! wait      taking a lease, and queueing for one
//! ```

pub mod job;
pub mod ledger;
pub mod limits;
pub mod line_up;
pub mod naming;
mod owner;
pub mod rules;
#[cfg(test)]
mod samples;
pub mod wait;

pub use owner::{Basis, Owner, SELFTEST, behind_sudo, who_asks};
