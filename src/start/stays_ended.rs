//! Keeping a restart policy from undoing an ending.
//!
//! Whoever ends a container leaves the reason in `/run`. The policy restarts the container at once,
//! and that start copies the reason to `rungpu-ended` among the engine's files for the container.
//! There it lasts through reboots, and goes when the container does.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::lease::ledger::notes::Note;
use crate::linux::file;
use crate::logging::TO_USER;
use crate::oci::engine::{self, restarts, restarts::Restarter};
use crate::request::Container;

const NAME: &str = "rungpu-ended";
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    reason: String,
}

/// Says whether the container may have GPUs in this start. A restart policy must not take them
/// straight back, while a person who starts it again has seen why it ended.
pub fn admit(container: &Container) -> Result<bool> {
    let Some(container_id) = &container.id else { return Ok(true) };
    let note = Note::Stopped { container_id };
    let path = engine::lasting_dir(container).map(|dir| dir.join(NAME));
    let noted = note.read(rustix::process::geteuid().as_raw());
    let Some(reason) = noted.or_else(|| stored_reason(path.as_ref()?)) else { return Ok(true) };
    let Some(restarter) = restarts::automatic(container) else {
        note.remove();
        if let Some(path) = path {
            let _ = fs::remove_file(path);
        }
        return Ok(true);
    };

    let why = format!("this container was ended, and its restart policy gets it no GPUs: {reason}");
    if let Some(path) = path
        && let Err(error) =
            file::replace(&path, &serde_json::to_vec(&Stored { version: VERSION, reason })?, None)
    {
        log::warn!("cannot write {}, so a reboot will undo the ending: {error}", path.display());
    }
    match restarter {
        Restarter::Docker => bail!("{why}; `docker start` gets them again"),
        // Podman answers a refusal with another restart at once, without end.
        Restarter::Podman => {
            log::warn!(target: TO_USER, "{why}; `podman restart` gets them again");
            Ok(false)
        }
    }
}

fn stored_reason(path: &Path) -> Option<String> {
    let stored: Stored = serde_json::from_slice(&file::read(path, 4096).ok()?).ok()?;
    (stored.version == VERSION).then_some(stored.reason)
}
