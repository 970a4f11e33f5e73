//! Config files as they are on disk: reading them, and changing all of them or none.

use diffy::{DiffOptions, PatchFormatter};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rungpu_linux::file;
use rungpu_runtime::text;

const MAX_SIZE: usize = 4 << 20;
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A file as we found it.
pub struct Saved {
    pub path: PathBuf,
    /// `None` if there is no such file.
    content: Option<String>,
}

/// A file's new content.
pub struct Change {
    old: Saved,
    /// `None` to remove the file.
    new: Option<String>,
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let is_special = fs::metadata(path).is_ok_and(|found| !found.is_file());
        ensure!(!is_special, "cannot read {shown}: it is not a regular file");
        let bytes = match file::read(path, MAX_SIZE) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            bytes => Some(bytes.with_context(|| format!("cannot read {shown}"))?),
        };
        let content = bytes.map(String::from_utf8).transpose().map_err(|error| {
            let line = text::line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            anyhow!("{shown}: line {line} is not UTF-8; save the file in that encoding")
        })?;
        Ok(Self { path: path.to_owned(), content })
    }

    /// Without a byte order mark. A missing file is empty.
    pub fn text(&self) -> &str {
        let content = self.content.as_deref().unwrap_or_default();
        content.strip_prefix(BYTE_ORDER_MARK).unwrap_or(content)
    }

    /// The context for an error in this file.
    pub fn left_alone(&self) -> String {
        format!("{} was left alone", self.path.display())
    }

    /// The change that gives the file this text, unless it has it. A file that becomes empty is
    /// removed, unless it `must_exist` or a link would be left dangling.
    pub fn change_to(self, text: &str, must_exist: bool) -> Option<Change> {
        let has_mark = self.content.as_ref().is_some_and(|old| old.starts_with(BYTE_ORDER_MARK));
        let new = format!("{}{text}", if has_mark { BYTE_ORDER_MARK } else { "" });
        let stays = !new.is_empty() || must_exist || self.path.is_symlink();
        (text != self.text()).then(|| Change { old: self, new: stays.then_some(new) })
    }
}

impl Change {
    pub fn path(&self) -> &Path {
        &self.old.path
    }

    pub fn diff(&self) -> String {
        let [old, new] = [&self.old.content, &self.new].map(|text| text.as_deref().unwrap_or(""));
        let shown = self.path().display().to_string();
        let patch = DiffOptions::new()
            .set_original_filename(shown.clone())
            .set_modified_filename(shown)
            .create_patch(old, new);
        PatchFormatter::new().suppress_blank_empty(false).fmt_patch(&patch).to_string()
    }
}

/// Makes the changes in order. If one fails, those before it are taken back.
pub fn apply(changes: &[Change]) -> Result<()> {
    for (done, change) in changes.iter().enumerate() {
        if let Err(error) = put(change.path(), change.new.as_deref()) {
            for earlier in changes.iter().take(done).rev() {
                if let Err(error) = put(earlier.path(), earlier.old.content.as_deref()) {
                    log::warn!("cannot put {} back as it was: {error}", earlier.path().display());
                }
            }
            return Err(error).with_context(|| format!("cannot write {}", change.path().display()));
        }
    }
    Ok(())
}

fn put(path: &Path, content: Option<&str>) -> io::Result<()> {
    content.map_or_else(|| fs::remove_file(path), |content| file::save(path, content.as_bytes()))
}

/// The line end of the line that has this offset, or else the last one before it.
pub fn line_end_at(text: &str, offset: usize) -> &'static str {
    let feed = text[offset..].find('\n').map(|at| offset + at).or_else(|| text.rfind('\n'));
    if feed.is_some_and(|at| text[..at].ends_with('\r')) { "\r\n" } else { "\n" }
}
