//! What is said of a lease beside its record.
//!
//! ```text
//! /run/rungpu/ended/
//!     why.<token>         the word for how the lease ends
//!     reason.<token>      the same as a sentence, which the history keeps and `run` prints
//!     warning.<token>     the latest warning, which `run` prints
//!     ender.<token>       the pid and start time of the process that is ending it
//!     stopped.<hash>      the reason why the container with that id was ended
//! ```

use std::fs;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::request::Token;
use crate::state::{ENDED, note};

#[derive(Clone, Copy)]
pub enum Note<'a> {
    Ending(Token),
    Reason(Token),
    Warning(Token),
    Ender(Token),
    Stopped { container_id: &'a str },
}

impl Note<'_> {
    /// A note that cannot be written keeps nothing from happening.
    pub fn write(self, text: &str) {
        let _ = note::write(&self.path(), text);
    }

    /// The same for a note that the user whose lease it is must be able to remove.
    pub fn write_for(self, uid: u32, text: &str) {
        self.write(text);
        let _ = lchown(self.path(), Some(uid), None);
    }

    /// Only root, and the user whose lease it is, are believed.
    pub fn read(self, uid: u32) -> Option<String> {
        let (writer, text) = note::read(&self.path())?;
        (writer == 0 || writer == uid).then_some(text)
    }

    pub fn read_from_root(self) -> Option<String> {
        self.read(0)
    }

    pub fn remove(self) {
        let _ = fs::remove_file(self.path());
    }

    pub(super) fn path(self) -> PathBuf {
        Path::new(ENDED).join(match self {
            Self::Ending(token) => format!("why.{token}"),
            Self::Reason(token) => format!("reason.{token}"),
            Self::Warning(token) => format!("warning.{token}"),
            Self::Ender(token) => format!("ender.{token}"),
            Self::Stopped { container_id } => format!("stopped.{:x}", Sha256::digest(container_id)),
        })
    }
}
