//! The encoding of a few words in a directory to which members of the group write: a link whose
//! target is the text. It appears whole, and reading it opens no file of another's choosing.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::{fs, io};

use rungpu_linux::file;

use crate::text::cut;

const MAX_LENGTH: usize = 500;

/// It fails if there is a note already.
pub fn create(path: &Path, text: &str) -> io::Result<()> {
    symlink(cut(text, MAX_LENGTH), path)
}

/// It takes the place of the note that is there.
pub fn write(path: &Path, text: &str) -> io::Result<()> {
    file::create_by_rename(path, |new| create(new, text))
}

/// The user who wrote the note, and its text.
pub fn read(path: &Path) -> Option<(u32, String)> {
    let writer = path.symlink_metadata().ok()?.uid();
    Some((writer, cut(fs::read_link(path).ok()?.to_str()?, MAX_LENGTH)))
}
