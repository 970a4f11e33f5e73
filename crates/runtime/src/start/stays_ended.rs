//! Keeping a restart policy from undoing an ending.
//!
//! Whoever ends a container leaves the reason in `/run`. The policy restarts the container at once,
//! and that start copies the reason to `rungpu-ended` among the engine's files for the container.
//! There it lasts through reboots, and goes when the container does.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::logging::TO_USER;
use crate::oci::engine;
use crate::oci::engine::restarts::{self, Restarter};
use crate::request::Container;
use crate::share::lease::ledger::notes::Note;
use crate::state;
use crate::state::json::{self, Format};

#[derive(Deserialize, Serialize)]
struct Stored {
    reason: String,
}

impl Format for Stored {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4096;
}

/// The start of a container that `evict` or a limit has ended.
pub struct Comeback<'a> {
    note: Note<'a>,
    lasting_note: Option<PathBuf>,
    reason: String,
    /// `None` if a person starts it.
    restarter: Option<Restarter>,
}

impl<'a> Comeback<'a> {
    /// `None` if nobody has ended the container.
    pub fn of(container: &'a Container) -> Option<Self> {
        let note = Note::Stopped { container_id: container.id.as_ref()? };
        let lasting_note = engine::lasting_dir(container).map(|dir| dir.join(state::WHY_ENDED));
        let stored = || Some(json::read::<Stored>(lasting_note.as_ref()?).ok()?.reason);
        let reason = note.read(rustix::process::geteuid().as_raw()).or_else(stored)?;
        Some(Self { note, lasting_note, reason, restarter: restarts::automatic(container) })
    }

    /// A restart policy must not take the GPUs straight back, while a person who starts the container
    /// again has seen why it ended.
    pub fn gets_gpus(&self) -> bool {
        self.restarter.is_none()
    }

    /// For a person, forgets the ending. For a restart policy, makes the ending outlast a reboot, and
    /// refuses the start or says why it has no GPUs.
    pub fn settle(&self) -> Result<()> {
        let Some(restarter) = &self.restarter else {
            self.note.remove();
            if let Some(path) = &self.lasting_note {
                let _ = fs::remove_file(path);
            }
            return Ok(());
        };
        if let Some(path) = &self.lasting_note
            && let Err(error) = json::write(path, &Stored { reason: self.reason.clone() })
        {
            log::warn!("a reboot will undo the ending: {error:#}");
        }
        let why = format!(
            "this container was ended, and its restart policy gets it no GPUs: {}",
            self.reason
        );
        match restarter {
            Restarter::Docker => bail!("{why}; `docker start` gets them again"),
            // Podman answers a refusal with another restart at once, without end.
            Restarter::Podman => {
                log::warn!(target: TO_USER, "{why}; `podman restart` gets them again")
            }
        }
        Ok(())
    }
}
