//! Who has had which GPUs.
//!
//! ```text
//! /var/lib/rungpu/
//!     history                      one line of JSON for each stretch of a job that has ended
//!     history.<n>.<first>-<last>   the lines before those, with the times that they cover
//!     open                         the same for the jobs that were running when root last looked
//! ```
//!
//! Whoever finds that a lease has ended moves its record to `/run/rungpu/ended`, and root collects
//! those. A job that was open, and is then neither running nor among them, was ended by a reboot.

pub mod files;
mod line;
mod overlaps;
pub mod unwritten;

use std::fs;

use anyhow::Result;
use rungpu_linux::user;

use super::lease::ledger::{Ledger, ended};
use crate::request::Token;
use crate::state::{self, Lock};
use unwritten::Unwritten;

pub use line::Line;

/// One start in this many counts the records that wait to be collected.
const STARTS_PER_COUNT: u64 = 256;
const MAX_WAITING: usize = 4096;
/// How many of those stay if they cannot be collected.
const KEPT_WAITING: usize = 3072;

/// The history must never keep anything else from working.
pub fn collect_if_root(ledger: &Ledger) {
    if user::is_admin()
        && let Err(error) = collect(ledger)
    {
        log::warn!("the history is not being kept: {error:#}");
    }
}

/// Without the timer nothing else would keep `/run` from filling up. `token` is of a new lease.
pub fn collect_if_overdue(ledger: &Ledger, token: Token) {
    let is_our_turn = token.random_part().is_multiple_of(STARTS_PER_COUNT) && user::is_admin();
    if is_our_turn
        && ended::are_more_than(MAX_WAITING)
        && let Err(error) = collect(ledger)
    {
        log::warn!("dropping the oldest records of jobs that have ended: {error:#}");
        ended::drop_all_but_newest(KEPT_WAITING);
    }
}

/// Adds the jobs that have ended to the history, and notes those that are running. If it fails,
/// their records stay where they are until the next time.
fn collect(ledger: &Ledger) -> Result<()> {
    let _lock = Lock::Lasting.take()?;
    let unwritten = Unwritten::find(ledger)?;
    state::remember_user_names(&unwritten.users);
    files::append(&unwritten.ended)?;
    files::save_open(&unwritten.open)?;
    for file in unwritten.sources {
        let _ = fs::remove_file(file);
    }
    files::close_if_full()
}
