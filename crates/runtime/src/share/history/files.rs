//! Reading and writing the files of the history.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::file;

use super::line::{Line, VERSION};
use crate::{state, text};

const CURRENT: &str = "history";
/// Earlier releases kept one older file, whose name does not say what time it covers.
const UNDATED: &str = "history.1";
const OPEN: &str = "open";
/// At this size, which is about 12,000 jobs, the current file is closed.
const FULL_SIZE: u64 = 4 << 20;
const MAX_LINE: u64 = 128 << 10;

/// A file that is closed: `history.<number>.<first start>-<last end>`.
struct Closed {
    number: u64,
    times: RangeInclusive<u64>,
    name: String,
}

/// Calls `each` for every line in the files that have any of these times, the oldest first.
pub fn each_line(
    times: RangeInclusive<u64>,
    mut each: impl FnMut(Line) -> Result<()>,
) -> Result<()> {
    // First, so that we miss none of its lines if it is closed meanwhile.
    let current = open(&path(CURRENT))?;
    let inode = |file: &File| file.metadata().map(|file| file.ino()).ok();
    for closed in closed_files() {
        let overlaps = closed.times.start() <= times.end() && times.start() <= closed.times.end();
        let path = path(&closed.name);
        if overlaps
            && let Some(file) = open(&path)?
            && inode(&file) != current.as_ref().and_then(inode)
        {
            read_from(&file, &path, &mut each)?;
        }
    }
    current.map_or(Ok(()), |file| read_from(&file, &path(CURRENT), each))
}

/// The oldest first.
fn closed_files() -> Vec<Closed> {
    let parse = |name: String| {
        if name == UNDATED {
            return Some(Closed { number: 1, times: 0..=u64::MAX, name });
        }
        let (number, times) = name.strip_prefix("history.")?.split_once('.')?;
        let (first, last) = times.split_once('-')?;
        let times = text::number(first)?..=text::number(last)?;
        Some(Closed { number: text::number(number)?, times, name })
    };
    let mut files = Vec::from_iter(file::names(state::LASTING_DIR).into_iter().filter_map(parse));
    files.sort_by_key(|file| file.number);
    files
}

/// Only once nothing that is in the current file could be appended again, since [`append`] looks for
/// repeats in no other.
pub fn close_if_full() -> Result<()> {
    if path(UNDATED).exists() {
        close(UNDATED, 1)?;
    }
    if path(CURRENT).metadata().is_ok_and(|file| file.len() >= FULL_SIZE) {
        close(CURRENT, closed_files().last().map_or(1, |last| last.number.saturating_add(1)))?;
    }
    Ok(())
}

fn close(name: &str, number: u64) -> Result<()> {
    let (mut first, mut last) = (u64::MAX, 0);
    read(&path(name), |line| {
        first = first.min(line.start);
        last = last.max(line.end);
        Ok(())
    })?;
    let closed = path(&format!("history.{number}.{}-{last}", first.min(last)));
    fs::rename(path(name), &closed).with_context(|| format!("cannot make {}", closed.display()))
}

pub fn open_lines() -> Result<Vec<Line>> {
    all_of(&path(OPEN))
}

pub fn save_open(lines: &[Line]) -> Result<()> {
    let had_lines = path(OPEN).metadata().is_ok_and(|file| file.len() > 0);
    if had_lines || !lines.is_empty() {
        file::replace_durably(&path(OPEN), &to_text(lines)?)
            .with_context(|| format!("cannot write {}", path(OPEN).display()))?;
    }
    Ok(())
}

pub fn append(lines: &[Line]) -> Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    // A crash may have come between writing lines and removing their records.
    let mut unwritten = BTreeSet::from_iter(lines.iter().map(Line::grant));
    read(&path(CURRENT), |line| {
        unwritten.remove(&line.grant());
        Ok(())
    })?;
    let text = to_text(lines.iter().filter(|line| unwritten.contains(&line.grant())))?;
    append_whole(text).with_context(|| format!("cannot add to {}", path(CURRENT).display()))
}

/// On a full disk it adds nothing, so that no job is left with only some of its lines.
fn append_whole(mut text: Vec<u8>) -> io::Result<()> {
    let mut file =
        File::options().read(true).append(true).create(true).mode(0o644).open(path(CURRENT))?;
    file.set_permissions(fs::Permissions::from_mode(0o644))?;
    let size = file.metadata()?.len();
    let mut last = [b'\n'];
    file.read_at(&mut last, size.saturating_sub(1))?;
    // A crash may have cut a line off.
    if last != [b'\n'] {
        text.insert(0, b'\n');
    }
    file.write_all(&text).and_then(|()| file.sync_data()).inspect_err(|_| drop(file.set_len(size)))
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

/// `None` if there is no such file.
fn open(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if file::is_absent(&error) => Ok(None),
        opened => opened.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn read(path: &Path, each: impl FnMut(Line) -> Result<()>) -> Result<()> {
    open(path)?.map_or(Ok(()), |file| read_from(&file, path, each))
}

/// A line that was cut off, or is of a newer version, is passed over.
fn read_from(file: &File, path: &Path, mut each: impl FnMut(Line) -> Result<()>) -> Result<()> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut reader = BufReader::with_capacity(64 << 10, file);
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

fn path(name: &str) -> PathBuf {
    Path::new(state::LASTING_DIR).join(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LINE: &str = r#"{"version":1,"lease":"0000000000000000000000000000000f","owner":"ann","holder":"train","id":"c0","vendor":"nvidia","gpus":["GPU-1"],"weight":250000,"wait":3,"start":100,"end":200,"ended":"max-time"}"#;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_torn_line_costs_no_other(
            length in 0..LINE.len(),
            junk in prop::collection::vec(any::<u8>(), 0..9),
        ) {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            let whole = format!("{LINE}\n");
            let line = whole.as_bytes();
            file.write_all(&[line, &line[..length], &junk, b"\n", line].concat()).unwrap();
            let read = all_of(file.path()).unwrap();
            prop_assert_eq!(to_text(read.iter()).unwrap(), whole.repeat(2).into_bytes());
        }
    }
}
