//! What the admin of a server does with it: watching jobs, limiting and ending them, and taking
//! GPUs out of use.

mod activity;
mod choosing;
pub mod drains;
pub mod ending;
pub mod enforce;
pub mod epilog;
pub mod evict;
pub mod extend;
pub mod history;
mod looking;
mod notices;
mod outbox;
mod outside;
mod outside_time;
#[cfg(test)]
mod samples;
mod signals;
pub mod status;
pub mod timeline;
pub mod warm;
pub mod wording;
