//! The running containers that have the driver but no GPU, and so no lease by which `attach` could
//! find them. Root keeps a record for each in `/run/rungpu/containers`, named by its pid.

use crate::state::CONTAINERS;
use std::fs;
use std::path::Path;

use rustix::fs::CWD;

use super::entry::{Entry, State};
use super::name::{Name, Phase};
use super::record::Record;
use crate::linux::life::Liveness;
use crate::linux::tree::Node;
use crate::linux::{file, user};
use crate::request::{Hold, Token};
use crate::text;

/// Each new record has this many others checked, to remove the dead.
const SWEPT_PER_RECORD: usize = 3;

/// `job` is what the container's later leases will belong to.
pub fn remember(record: &Record, job: Token) {
    let Some(pid) = record.life.pid().filter(|_| !user::is_rootless()) else { return };
    let mut record = record.with_devices(|_| false);
    record.terms_mut().job = Some(job.to_string());
    let write = || {
        file::create_dir(Path::new(CONTAINERS), 0o755)?;
        file::replace(
            &Path::new(CONTAINERS).join(pid.to_string()),
            &serde_json::to_vec(&record)?,
            None,
        )
    };
    if let Err(error) = write() {
        log::debug!("cannot record the container in {CONTAINERS}: {error}");
    }
    // Pids go round, so the nearest after ours are the oldest.
    let names = file::names(CONTAINERS);
    let mut others = Vec::from_iter(names.iter().filter_map(|name| text::number::<u32>(name)));
    others.sort_by_key(|other| other.wrapping_sub(pid).wrapping_sub(1));
    for other in others.iter().take(SWEPT_PER_RECORD) {
        living(&other.to_string());
    }
}

/// Each as if it had a lease on nothing.
pub fn remembered() -> Vec<Entry> {
    let records = file::names(CONTAINERS).into_iter().filter_map(|name| living(&name));
    let entry = |record: Record| {
        // Earlier releases noted no job. Any number will do that is this container's alone.
        let token = record.added_to().unwrap_or_else(|| Token(record.life.fingerprint()));
        Entry {
            name: Name::new(token, Hold::Monitor, Phase::FIRST, &[]),
            uid: 0,
            owner: record.terms().owner.clone().unwrap_or_default(),
            record: Ok(record),
            state: State::Running,
        }
    };
    records.map(entry).collect()
}

/// The record of that name, which is removed if its container has ended.
fn living(name: &str) -> Option<Record> {
    let file = Node::child_of(Node::at(CWD, CONTAINERS).ok()?, name).ok()??;
    let record = Record::read(&file).ok()?;
    if record.life.liveness() == Liveness::Ended {
        let _ = fs::remove_file(Path::new(CONTAINERS).join(name));
        return None;
    }
    Some(record)
}
