//! What `enforce` does about those who compute without a lease: it makes jobs of them, and tells
//! those that are where they should not be.

mod groups;
mod recording;
mod trespass;

use anyhow::Result;
use rungpu_runtime::config::Config;
use rungpu_runtime::makes;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::ledger::{Entry, Ledger, State};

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
    recording::update(sample, &groups, jobs, ledger)
}

/// The same, but nobody is told.
pub fn record(sample: &Sample, ledger: &Ledger) -> Result<()> {
    let entries = ledger.holders()?;
    let jobs = job::jobs(&entries);
    recording::update(sample, &groups::find(sample, &jobs), &jobs, ledger)
}

/// The entries that [`record`] would add.
pub fn unrecorded(sample: &Sample, ledger: &Ledger) -> Result<Vec<Entry>> {
    let running = ledger.holders()?;
    let jobs = job::jobs(&running);
    let mut entries = Vec::new();
    let groups = groups::find(sample, &jobs);
    for group in &groups {
        for (name, record) in recording::new_records(group, &groups)? {
            let owner = record.terms.owner.clone();
            entries.push(Entry { name, uid: 0, owner, record: Ok(record), state: State::Running });
        }
    }
    Ok(entries)
}

/// Whether asking the driver could change anything for outside jobs.
pub fn may_have_news(entries: &[Entry], config: &Config) -> bool {
    config.allocator.scheduler.is_none()
        && (entries.iter().any(Entry::is_outside) || makes::may_be_in_use(config))
}
