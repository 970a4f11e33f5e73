//! The leases that have ended, and wait for root to add them to the history.
//!
//! ```text
//! /run/rungpu/ended/         root:rungpu, sticky
//!     <name>@<time>          the lease's record, and when it ended, in nanoseconds since boot
//!     ...                    see `notes.rs`
//! ```
//!
//! Any member of the group can put anything here, so all of it is untrusted input.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rungpu_linux::clock::{self, since_boot};
use rungpu_linux::file;
use rungpu_linux::tree::Node;
use rustix::fs::{CWD, Stat};
use serde::{Deserialize, Serialize};

use super::dir::{ENDED_AT, owned_file};
use super::name::{Name, Phase};
use super::notes::Note;
use super::record::Record;
use super::stored;
use crate::request::Token;
use crate::share::lease::owner::Owner;
use crate::state::ENDED;
use crate::text;

/// How long a file that is no record may stay, such as the note of a job that refused to end.
const STRAY_AGE: Duration = Duration::from_secs(24 * 3600);

/// The history stores these words. Where the leases of a job differ, the later one here counts.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    FailedToStart,
    Exited,
    Detached,
    Evicted,
    MaxTime,
    MaxIdle,
    /// Another owner's booking began.
    Booked,
    Reboot,
    Running,
}

impl Ending {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

pub struct Ended {
    pub token: Token,
    pub record: Record,
    pub owner: Owner,
    pub ending: Ending,
    pub reason: Option<String>,
    /// How long ago it ended.
    pub ago: Duration,
    /// Its record and its notes, to be removed once the history has it.
    pub files: Vec<PathBuf>,
}

/// How a lease is about to end.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub how: Ending,
    pub reason: Option<&'a str>,
}

impl End<'_> {
    pub const DETACHED: Self = Self { how: Ending::Detached, reason: None };

    /// `uid` is the user whose lease it is, who can take the notes back.
    pub fn note_for(self, token: Token, uid: u32) {
        Note::Ending(token).write_for(uid, &self.how.name());
        if let Some(reason) = self.reason {
            Note::Reason(token).write_for(uid, reason);
        }
    }
}

/// The leases that have ended, and the stray files that can go.
pub fn read_all() -> (Vec<Ended>, Vec<PathBuf>) {
    let mut ended = Vec::new();
    let mut strays = Vec::new();
    for name in file::names(ENDED) {
        let path = Path::new(ENDED).join(&name);
        match read(&name) {
            Some(lease) => ended.push(lease),
            None if is_stale(&path) => strays.push(path),
            None => {}
        }
    }
    (ended, strays)
}

pub fn are_more_than(count: usize) -> bool {
    fs::read_dir(ENDED).is_ok_and(|mut dir| dir.nth(count).is_some())
}

pub fn drop_all_but_newest(count: usize) {
    let mut files = Vec::from_iter(fs::read_dir(ENDED).into_iter().flatten().flatten());
    files.sort_by_cached_key(|file| file.metadata().map(|file| file.ctime()).ok());
    for file in files.iter().rev().skip(count) {
        let _ = fs::remove_file(file.path());
    }
}

fn read(file_name: &str) -> Option<Ended> {
    let (name, ended_at) = file_name.split_once(ENDED_AT).unwrap_or((file_name, ""));
    let name = Name::parse(name)?;
    let file = owned_file(Node::at(CWD, ENDED).ok()?, file_name).ok()??;
    let record = stored::read(&file, Some(name.token)).ok()?;
    let uid = file.stat.st_uid;
    let usual = match name.phase {
        Phase::Starting { .. } => Ending::FailedToStart,
        _ => Ending::Exited,
    };
    let ago = match text::number(ended_at) {
        Some(nanos) => since_boot().saturating_sub(Duration::from_nanos(nanos)),
        None => age_by_its_times(&file.stat),
    };
    let token = name.token;
    let notes =
        [Note::Ending(token), Note::Reason(token), Note::Warning(token), Note::Ender(token)];
    let mut files = vec![Path::new(ENDED).join(file_name)];
    files.extend(notes.map(Note::path));
    Some(Ended {
        token,
        reason: Note::Reason(token).read(uid),
        owner: Owner::of_file(uid, Some(&record.terms.owner)),
        ending: noted_ending(token, uid).unwrap_or(usual),
        record,
        ago,
        files,
    })
}

fn noted_ending(token: Token, uid: u32) -> Option<Ending> {
    let ending = serde_json::from_value(Note::Ending(token).read(uid)?.into()).ok()?;
    (!matches!(ending, Ending::Reboot | Ending::Running)).then_some(ending)
}

fn is_stale(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| clock::since(file.ctime()) > STRAY_AGE)
}

/// For a record whose name does not say when it ended. One release set its time of change to the boot
/// clock's. Before that there was only the date at which it was moved.
fn age_by_its_times(file: &Stat) -> Duration {
    let stamp =
        Duration::new(file.st_mtime.unsigned_abs(), file.st_mtime_nsec.try_into().unwrap_or(0));
    since_boot().checked_sub(stamp).unwrap_or_else(|| clock::since(file.st_ctime))
}
