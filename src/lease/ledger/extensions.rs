//! The time that jobs have been given by `rungpuctl extend`. Each is a link whose target is JSON.
//!
//! ```text
//! /run/rungpu/extensions/<job>               root's, where only root writes
//! /run/rungpu/leases/extended.<job>.<uid>    a user's, which is untrusted input
//! ```

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::dir::DIR;
use super::notes::read_link;
use crate::linux::clock::since_boot;
use crate::linux::{file, user};
use crate::request::Token;

/// The format of [`Stored`]. A new field has a default; any other change needs a new version.
const VERSION: u32 = 1;
const ROOTS_DIR: &str = "/run/rungpu/extensions";
const USERS_PREFIX: &str = "extended.";

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    /// On the boot clock, as is `until`.
    granted: Duration,
    until: Duration,
    /// Whether the job keeps a later end that it has. Otherwise this replaces its other limits.
    #[serde(default)]
    only_lengthens: bool,
}

pub struct Extension {
    pub job: Token,
    /// The user who granted it. `None` for root.
    pub user: Option<u32>,
    stored: Stored,
    path: PathBuf,
}

impl Extension {
    pub fn granted(&self) -> Duration {
        self.stored.granted
    }

    pub fn until(&self) -> Duration {
        self.stored.until
    }

    pub fn may_shorten(&self) -> bool {
        self.user.is_none() && !self.stored.only_lengthens
    }
}

/// Lets a job run until that moment on the boot clock, in the name of whoever we are.
pub fn grant(job: Token, until: Duration, may_shorten: bool) -> Result<()> {
    let path = if user::is_admin() {
        file::create_dir(Path::new(ROOTS_DIR), 0o755)?;
        Path::new(ROOTS_DIR).join(job.to_string())
    } else {
        Path::new(DIR).join(format!("{USERS_PREFIX}{job}.{}", user::host_uid()))
    };
    let stored =
        Stored { version: VERSION, granted: since_boot(), until, only_lengthens: !may_shorten };
    let json = serde_json::to_string(&stored)?;
    file::create_by_rename(&path, |new| symlink(json, new))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn read_all() -> Vec<Extension> {
    let mut extensions = Vec::new();
    for name in file::names(ROOTS_DIR) {
        let read = read(Path::new(ROOTS_DIR).join(&name), &name);
        extensions.extend(read.map(|extension| Extension { user: None, ..extension }));
    }
    for name in file::names(DIR) {
        if let Some((job, _uid)) = name.strip_prefix(USERS_PREFIX).and_then(|it| it.split_once('.'))
        {
            extensions.extend(read(Path::new(DIR).join(&name), job));
        }
    }
    extensions
}

fn read(path: PathBuf, job: &str) -> Option<Extension> {
    let (writer, json) = read_link(&path)?;
    // One from the future would keep a job from ever being idle.
    let is_sound = |stored: &Stored| stored.version == VERSION && stored.granted <= since_boot();
    let stored = serde_json::from_str::<Stored>(&json).ok().filter(is_sound)?;
    Some(Extension { job: Token::parse(job)?, user: Some(writer), stored, path })
}

/// Removes those of jobs that have ended. `running` are the jobs that were found after `known` had
/// been read.
pub fn tidy(known: &[Extension], running: &[Token]) {
    for extension in known.iter().filter(|extension| !running.contains(&extension.job)) {
        let _ = fs::remove_file(&extension.path);
    }
}
