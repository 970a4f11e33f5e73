//! The locks that only root takes. Each is an empty file that is never renamed or removed.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rungpu_linux::{file, user};

use super::places::{LASTING_DIR, RUN_DIR};

#[derive(Clone, Copy)]
pub enum Lock {
    /// For changing the GPUs of a running container. It is not held while waiting for GPUs.
    Attach,
    /// For warning jobs and beginning to end them. It is not held during a grace.
    Enforce,
    /// For changing the filters of jobs and logins.
    Fence,
    /// For writing to [`LASTING_DIR`]. Readers need no lock.
    Lasting,
}

impl Lock {
    /// Waits for the lock, which lasts until the file is closed.
    pub fn take(self) -> Result<File> {
        let (dir, name) = match self {
            Self::Attach => (RUN_DIR, "attach.lock"),
            Self::Enforce => (RUN_DIR, "enforce.lock"),
            Self::Fence => (RUN_DIR, "fence.lock"),
            Self::Lasting => (LASTING_DIR, "lock"),
        };
        ensure!(user::is_admin(), "only root can change what is in {dir}; use sudo");
        file::create_dir(Path::new(dir), 0o755)
            .and_then(|()| file::lock(&Path::new(dir).join(name)))
            .with_context(|| format!("cannot write to {dir}"))
    }
}
