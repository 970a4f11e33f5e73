//! Reading and writing the files of the history.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};

use super::line::{GrantKey, Line, VERSION};
use crate::lease::ledger::state_dir::{self, path};
use crate::linux::file;

const NEWER: &str = "history";
const OLDER: &str = "history.1";
const OPEN: &str = "open";
/// For each of the two files: about 100,000 jobs.
const MAX_SIZE: u64 = 32 << 20;
const MAX_LINE: u64 = 128 << 10;
/// How far back we look for lines that were written just before a crash.
const TAIL_SIZE: u64 = 2 << 20;

/// Calls `each` for every line that has been written, the oldest first.
pub fn each_line(mut each: impl FnMut(Line) -> Result<()>) -> Result<()> {
    read(&path(OLDER), &mut each)?;
    read(&path(NEWER), &mut each)
}

pub fn open_lines() -> Result<Vec<Line>> {
    all_of(&path(OPEN))
}

pub fn save_open(lines: &[Line]) -> Result<()> {
    let had_lines = path(OPEN).metadata().is_ok_and(|file| file.len() > 0);
    if had_lines || !lines.is_empty() {
        state_dir::save(&path(OPEN), &to_text(lines)?)?;
    }
    Ok(())
}

pub fn append(lines: &[Line]) -> Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    append_new(lines).with_context(|| format!("cannot add to {}", path(NEWER).display()))
}

fn append_new(lines: &[Line]) -> io::Result<()> {
    let open =
        || File::options().read(true).append(true).create(true).mode(0o644).open(path(NEWER));
    let mut file = open()?;
    let size = file.metadata()?.len();
    let mut tail = Vec::new();
    file.seek(io::SeekFrom::Start(size.saturating_sub(TAIL_SIZE)))?;
    file.read_to_end(&mut tail)?;
    // A crash may have come between writing lines and removing their records, or within a line.
    let recent = tail.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Line>);
    let written: BTreeSet<GrantKey> = recent.map(|line| line.grant()).collect();
    let mut text = to_text(lines.iter().filter(|line| !written.contains(&line.grant())))?;
    if size + text.len() as u64 > MAX_SIZE {
        fs::rename(path(NEWER), path(OLDER))?;
        file = open()?;
    } else if tail.last().is_some_and(|byte| *byte != b'\n') {
        text.insert(0, b'\n');
    }
    file.set_permissions(fs::Permissions::from_mode(0o644))?;
    file.write_all(&text)?;
    file.sync_data()
}

fn to_text<'a>(lines: impl IntoIterator<Item = &'a Line>) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for line in lines {
        serde_json::to_writer(&mut text, line)?;
        text.push(b'\n');
    }
    Ok(text)
}

fn all_of(path: &Path) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    read(path, |line| {
        lines.push(line);
        Ok(())
    })?;
    Ok(lines)
}

/// A line that was cut off, or is of a newer version, is passed over.
fn read(path: &Path, mut each: impl FnMut(Line) -> Result<()>) -> Result<()> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut reader = match File::open(path) {
        Err(error) if file::is_absent(&error) => return Ok(()),
        opened => BufReader::with_capacity(64 << 10, opened.with_context(cannot_read)?),
    };
    let mut text = Vec::new();
    while (&mut reader).take(MAX_LINE).read_until(b'\n', &mut text).with_context(cannot_read)? > 0 {
        if let Ok(line) = serde_json::from_slice::<Line>(&text)
            && line.version == VERSION
        {
            each(line)?;
        }
        text.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// This is what the first release with a history stored. It must open in every later one.
    const VERSION_1: &str = r#"{"version":1,"lease":"0f","owner":"ann","holder":"train","id":"c0","gpus":["GPU-1"],"weight":250000,"wait":3,"start":100,"end":200,"ended":"max-time"}"#;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_torn_line_costs_no_other(
            length in 0..VERSION_1.len(),
            junk in prop::collection::vec(any::<u8>(), 0..9),
        ) {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            let whole = format!("{VERSION_1}\n");
            let line = whole.as_bytes();
            file.write_all(&[line, &line[..length], &junk, b"\n", line].concat()).unwrap();
            let read = all_of(file.path()).unwrap();
            prop_assert_eq!(to_text(read.iter()).unwrap(), whole.repeat(2).into_bytes());
        }
    }
}
