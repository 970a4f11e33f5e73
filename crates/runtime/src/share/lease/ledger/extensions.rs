//! The time that jobs have been given by `rungpuctl extend`.
//!
//! ```text
//! /run/rungpu/extensions/<job>               root's, where only root writes
//! /run/rungpu/leases/extended.<job>.<uid>    a user's, which is untrusted input
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rungpu_linux::clock::since_boot;
use rungpu_linux::{file, user};
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

use super::dir::owned_file;
use crate::request::Token;
use crate::state::json::{self, Format};
use crate::state::{EXTENSIONS, LEASES, note};

const USERS_PREFIX: &str = "extended.";

#[derive(Deserialize, Serialize)]
struct Stored {
    /// On the boot clock, as is `until`.
    granted: Duration,
    until: Duration,
    /// Whether the job keeps a later end that it has. Otherwise this replaces its other limits.
    #[serde(default)]
    only_lengthens: bool,
}

impl Format for Stored {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4096;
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
        file::create_dir(Path::new(EXTENSIONS), 0o755)?;
        Path::new(EXTENSIONS).join(job.to_string())
    } else {
        Path::new(LEASES).join(format!("{USERS_PREFIX}{job}.{}", user::host_uid()))
    };
    let stored = Stored { granted: since_boot(), until, only_lengthens: !may_shorten };
    json::write(path, &stored)
}

pub fn read_all() -> Vec<Extension> {
    let mut extensions = Vec::new();
    for name in file::names(EXTENSIONS) {
        let read = read(Path::new(EXTENSIONS).join(&name), &name);
        extensions.extend(read.map(|extension| Extension { user: None, ..extension }));
    }
    for name in file::names(LEASES) {
        if let Some((job, _uid)) = name.strip_prefix(USERS_PREFIX).and_then(|it| it.split_once('.'))
        {
            extensions.extend(read(Path::new(LEASES).join(&name), job));
        }
    }
    extensions
}

fn read(path: PathBuf, job: &str) -> Option<Extension> {
    let file = owned_file(CWD, &path).ok()??;
    let bytes = match note::read(&path) {
        // The first release with extensions stored the same JSON as the target of a link.
        Some((_, target)) => target.into_bytes(),
        None => file.read(Stored::MAX_SIZE).ok()?,
    };
    // One from the future would keep a job from ever being idle.
    let stored = json::parse::<Stored>(&bytes).ok().filter(|it| it.granted <= since_boot())?;
    Some(Extension { job: Token::parse(job)?, user: Some(file.stat.st_uid), stored, path })
}

/// Removes those of jobs that have ended. `running` are the jobs that were found after `known` had
/// been read.
pub fn tidy(known: &[Extension], running: &[Token]) {
    for extension in known.iter().filter(|extension| !running.contains(&extension.job)) {
        let _ = fs::remove_file(&extension.path);
    }
}

#[cfg(test)]
impl Extension {
    pub fn roots(job: Token, granted: Duration, until: Duration, may_shorten: bool) -> Self {
        let stored = Stored { granted, until, only_lengthens: !may_shorten };
        Self { job, user: None, stored, path: PathBuf::new() }
    }
}
