//! The running containers that have the driver but no GPU, and so no lease by which `attach` could
//! find them. Root keeps a record for each in `/run/rungpu/containers`, named by its pid.

use std::fs;
use std::path::Path;

use rungpu_linux::life::Liveness;
use rungpu_linux::tree::Node;
use rungpu_linux::{file, user};
use rustix::fs::CWD;

use super::entry::{Entry, State};
use super::name::{Name, Phase};
use super::record::Record;
use super::stored;
use crate::request::Hold;
use crate::state::CONTAINERS;
use crate::text;

/// Each new record has this many others checked, to remove the dead.
const SWEPT_PER_RECORD: usize = 3;

pub fn remember(record: &Record) {
    let Some(pid) = record.life.pid().filter(|_| !user::is_rootless()) else { return };
    let record = record.with_devices(|_| false);
    let write = || {
        file::create_dir(Path::new(CONTAINERS), 0o755)?;
        file::replace(
            &Path::new(CONTAINERS).join(pid.to_string()),
            &stored::to_bytes(&record)?,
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
        read_or_retire(&other.to_string());
    }
}

/// Each as if it had a lease on nothing. Like the ledger, it retires the dead as it reads.
pub fn read_all() -> Vec<Entry> {
    let records = file::names(CONTAINERS).into_iter().filter_map(|name| read_or_retire(&name));
    let entry = |record: Record| Entry {
        name: Name::new(record.job, Hold::Monitor, Phase::FIRST, &[]),
        uid: 0,
        owner: record.terms.owner.clone(),
        record: Ok(record),
        state: State::Running,
    };
    records.map(entry).collect()
}

/// The record of that name, which is removed if its container has ended.
fn read_or_retire(name: &str) -> Option<Record> {
    let file = Node::child_of(Node::at(CWD, CONTAINERS).ok()?, name).ok()??;
    let record = stored::read(&file, None).ok()?;
    if record.life.liveness() == Liveness::Ended {
        let _ = fs::remove_file(Path::new(CONTAINERS).join(name));
        return None;
    }
    Some(record)
}
