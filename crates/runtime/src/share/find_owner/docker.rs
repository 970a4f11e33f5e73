//! Finding the containers that Docker's clients may be busy with.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rungpu_linux::file;

use crate::oci::engine::docker::{self, Created};
use crate::request::Container;

/// A client gets from creating its container to starting it in far less than this.
const TIME_TO_START: Duration = Duration::from_secs(60);

/// Where Docker keeps a container.
pub struct Files {
    /// `<data root>/containers/<id>`.
    pub dir: PathBuf,
    /// Only containers that are starting or running have a bundle beside this one.
    bundle: PathBuf,
}

impl Files {
    /// `None` if it is not Docker's.
    pub fn of(container: &Container) -> Option<Self> {
        Some(Self { dir: docker::dir_of(container)?, bundle: container.bundle.clone() })
    }

    pub fn data_root(&self) -> Result<&Path> {
        self.dir.ancestors().nth(2).context("Docker's files are in no data root")
    }

    pub fn read(&self) -> Result<Created> {
        Created::read(&self.dir)
    }

    /// The other containers that were created in that time, and whose clients are still with them.
    pub fn others_with_clients(&self, time: Range<SystemTime>) -> Result<Vec<Created>> {
        let active = BTreeSet::from_iter(file::names(self.bundle.join("..")));
        let mut others = Vec::new();
        for entry in fs::read_dir(self.data_root()?.join("containers"))?.flatten() {
            // Servers collect thousands of stopped containers, which would take too long to read.
            let is_active = entry.file_name().to_str().is_some_and(|id| active.contains(id));
            let is_new = || {
                let changed = entry.metadata().and_then(|dir| dir.modified());
                changed.is_ok_and(|changed| changed + TIME_TO_START > time.end)
            };
            if !(is_active || is_new()) || entry.path() == self.dir {
                continue;
            }
            // It may be only half made, or half removed.
            let Ok(other) = Created::read(&entry.path()) else { continue };
            if time.contains(&other.created) && has_client(&other) && !other.is_service() {
                others.push(other);
            }
        }
        Ok(others)
    }
}

fn has_client(container: &Created) -> bool {
    if container.has_run {
        container.state.running && container.is_attached()
    } else {
        container.state.error.is_empty()
    }
}
