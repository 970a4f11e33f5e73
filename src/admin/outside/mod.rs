//! What `enforce` does about those who compute without a lease: it makes jobs of them, and tells
//! those that are where they should not be.

mod groups;
mod recording;
mod trespass;

use anyhow::Result;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::Ledger;

use super::ending::Enforcer;
use super::outbox::Outbox;

pub use groups::Sample;

/// `jobs` are all that run, and must have been read after the sample was taken.
pub fn take_in(
    sample: &Sample,
    jobs: &[Job],
    ledger: &Ledger,
    enforcer: &Enforcer,
    outbox: &mut Outbox,
) -> Result<()> {
    let groups = groups::find(sample, jobs);
    trespass::tell(&groups, jobs, enforcer, outbox);
    recording::update(&groups, jobs, ledger)
}

/// The same, but nobody is told.
pub fn record(sample: &Sample, ledger: &Ledger) -> Result<()> {
    let entries = ledger.entries(|name| !name.is_waiting())?;
    let jobs = job::jobs(&entries);
    recording::update(&groups::find(sample, &jobs), &jobs, ledger)
}
