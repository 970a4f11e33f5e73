//! The files that make up containerd's config: the main one, and those that it imports.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::engine::layers::{is_same_place, strings};
use crate::engine::toml_file::TomlFile;

pub const KEY: &[&str] = &["imports"];

/// The main file that goes with `path`, which is `path` itself unless that is a drop-in.
pub fn main_file(path: &Path) -> PathBuf {
    let usual = super::usual_path();
    let above = path.parent().unwrap_or(path).with_file_name("config.toml");
    let imports_it = |main: &PathBuf| {
        let is_ours = |file: &TomlFile| is_same_place(file.path(), path);
        read(main, Some(path)).is_ok_and(|files| files.iter().any(is_ours))
    };
    let is_in_drop_in_dir = path.parent().and_then(Path::extension).is_some_and(|end| end == "d")
        && (above == usual || above.exists());
    let mut candidates = [usual, above.clone(), path.with_file_name("config.toml")].into_iter();
    candidates.find(imports_it).unwrap_or(if is_in_drop_in_dir { above } else { path.to_owned() })
}

/// The files in the order in which containerd reads them. `new` is among them if it would be
/// imported once it is made.
pub fn read(main: &Path, new: Option<&Path>) -> Result<Vec<TomlFile>> {
    read_from(TomlFile::read(main)?, new)
}

pub fn read_from(main: TomlFile, new: Option<&Path>) -> Result<Vec<TomlFile>> {
    let mut pending = VecDeque::from(named_by(&main, new)?);
    let mut files = vec![main];
    while let Some((path, must_exist)) = pending.pop_front() {
        // `containerd config dump` lists the main file itself.
        if !files.iter().any(|seen| is_same_place(seen.path(), &path)) {
            let mut file = TomlFile::read(&path)?;
            file.must_exist = must_exist;
            pending.extend(named_by(&file, new)?);
            files.push(file);
        }
    }
    Ok(files)
}

/// The import for a drop-in: its whole directory, unless that would also bring in other files.
pub fn pattern_for(drop_in: &Path) -> Result<String> {
    let all = drop_in.with_file_name("*.toml");
    let is_alone = matches(&all, Some(drop_in))? == [drop_in];
    Ok(if is_alone { &all } else { drop_in }.display().to_string())
}

/// Each imported file, and whether it is named in full: containerd fails if such a file is missing.
fn named_by(file: &TomlFile, new: Option<&Path>) -> Result<Vec<(PathBuf, bool)>> {
    let mut paths = Vec::new();
    for import in file.get(KEY).map(strings).unwrap_or_default() {
        let path = PathBuf::from_iter(file.path().with_file_name(&import).components());
        match import.contains('*') {
            true => paths.extend(matches(&path, new)?.into_iter().map(|path| (path, false))),
            false => paths.push((path, true)),
        }
    }
    Ok(paths)
}

fn matches(pattern: &Path, new: Option<&Path>) -> Result<Vec<PathBuf>> {
    let pattern = pattern.to_string_lossy();
    let invalid = || format!("the import {pattern} is not a valid pattern");
    let mut paths = Vec::from_iter(glob::glob(&pattern).with_context(invalid)?.flatten());
    let options =
        glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    let pattern = glob::Pattern::new(&pattern).with_context(invalid)?;
    paths.extend(new.filter(|new| pattern.matches_path_with(new, options)).map(Path::to_owned));
    paths.sort();
    paths.dedup();
    Ok(paths)
}
