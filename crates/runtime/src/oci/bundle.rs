//! A bundle's `config.json`, as a file. `config.rs` reads it, and `edit.rs` changes it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rungpu_linux::file;

use super::json::Json;
use crate::installation::GRANT_FLAG;
use crate::request::Container;
use crate::text;

pub const SPEC_NAME: &str = "config.json";
const MAX_SIZE: usize = 16 << 20;
/// A file that was within the limit must still be so with our edits in it.
const ROOM_FOR_EDITS: usize = 1 << 20;

#[derive(Default)]
pub struct Bundle {
    dir: PathBuf,
    pub spec_path: PathBuf,
    pub(super) text: String,
    /// The text as it is on disk.
    saved: String,
}

impl Bundle {
    /// `spec` is the name of the configuration, relative to the bundle.
    pub fn open(dir: &Path, spec: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir).context("cannot find the bundle")?;
        let spec_path = dir.join(spec);
        let bytes = file::read(&spec_path, MAX_SIZE + ROOM_FOR_EDITS).and_then(|bytes| {
            let has_edits = || memchr::memmem::find(&bytes, GRANT_FLAG.as_bytes()).is_some();
            if bytes.len() <= MAX_SIZE || has_edits() {
                Ok(bytes)
            } else {
                Err(file::too_large(MAX_SIZE))
            }
        });
        let bytes = bytes.with_context(|| format!("cannot read {}", spec_path.display()))?;
        let text = text::decode(&bytes).into_owned();
        Ok(Self { dir, spec_path, saved: text.clone(), text })
    }

    pub fn container(&self, id: &str) -> Result<Container> {
        Ok(Container {
            id: Some(id.into()),
            spec: self.spec_path.clone(),
            // CRI-O has its bundles in the same places, but makes no such directory in them.
            is_podmans: self.dir.ends_with("userdata") && self.dir.join("artifacts").is_dir(),
            ..super::config::read(&self.json()?, &self.dir)
        })
    }

    /// If it was edited, replaces the file or the one that it links to, with its owner and mode.
    pub fn save(&self) -> Result<()> {
        let saved =
            (self.text != self.saved).then(|| file::save(&self.spec_path, self.text.as_bytes()));
        saved
            .unwrap_or(Ok(()))
            .with_context(|| format!("cannot update {}", self.spec_path.display()))
    }

    pub(super) fn json(&self) -> Result<Json<'_>> {
        Json::parse(&self.text).map_err(|error| anyhow!("{} {error:#}", self.spec_path.display()))
    }
}
