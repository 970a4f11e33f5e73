//! The records of leases and waiters, and the other files of the allocator.

pub mod containers;
mod dir;
pub mod ended;
mod entry;
pub mod extensions;
mod lease;
mod name;
pub mod notes;
mod record;
pub mod restrictions;
mod role;
mod stored;
pub mod watch;

pub use dir::{GROUP, Ledger};
pub use entry::{Entry, State};
pub use lease::Lease;
pub use name::{Name, OwnerTag, Phase, new_token};
pub use record::{Draft, Origin, Record, Terms};
pub use role::Role;
