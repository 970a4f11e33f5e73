//! CRI-O's `crio.conf` and its drop-ins.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use toml_edit::{Item, value};

use super::toml_file::{TomlFile, copy, merged};
use super::{Edited, Registration, is_like_runc};
use crate::linux::file;

const DEFAULT: &[&str] = &["crio", "runtime", "default_runtime"];

pub fn register(path: &Path, text: &str, registration: &Registration) -> Result<Edited> {
    let ours = registration.name;
    let mut file = TomlFile::parse(text)?;
    let (before, after) = neighbours(path);
    let read = |paths: &[PathBuf]| {
        paths.iter().map(|path| TomlFile::read(path)).collect::<Result<Vec<_>>>()
    };
    let (earlier, later) = (read(&before)?, read(&after)?);
    for (path, _) in after.iter().zip(&later).filter(|(_, file)| file.get(DEFAULT).is_some()) {
        ensure!(
            !registration.as_default,
            "{0} is read later and sets the default; register there, with --config {0}",
            path.display()
        );
    }

    let all: Vec<&TomlFile> = earlier.iter().chain([&file]).chain(&later).collect();
    let default = all.iter().rev().find_map(|file| file.default_before_us(DEFAULT, ours));
    // Where none is named, newer releases take crun, and come with a table for it.
    let mut tables = default.as_deref().into_iter().chain(["crun", "runc"]).filter_map(|name| {
        let table = merged(&all, &runtime(name)).and_then(Item::as_table_like).map(copy);
        let program = table.as_ref().and_then(|table| table.get("runtime_path")?.as_str());
        let program = program.filter(|path| !path.is_empty()).unwrap_or(name).to_owned();
        let is_known = table.is_some() || Some(name) == default.as_deref();
        (is_known && is_like_runc(&program)).then(|| (program, table.unwrap_or_default()))
    });
    let (program, mut entry) = tables.next().unwrap_or_else(|| ("runc".into(), Default::default()));
    entry.insert("runtime_path", value((registration.shim_over)(&program)));
    entry.entry("runtime_type").or_insert(value("oci"));

    file.add(&runtime(ours), Item::Table(entry))?;
    if registration.as_default {
        file.set_default(DEFAULT, ours)?;
    }
    Ok(Edited { text: file.text(), notes: Vec::new() })
}

pub fn unregister(text: &str, ours: &str) -> Result<String> {
    let mut file = TomlFile::parse(text)?;
    file.restore_default(DEFAULT, ours);
    file.remove(&runtime(ours));
    Ok(file.text())
}

fn runtime(name: &str) -> [&str; 4] {
    ["crio", "runtime", "runtimes", name]
}

/// The files that CRI-O reads before this one, and after it.
fn neighbours(path: &Path) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let within =
        |dir: &Path| Vec::from_iter(file::names(dir).into_iter().map(|name| dir.join(name)));
    match path.parent().filter(|dir| dir.extension().is_some_and(|extension| extension == "d")) {
        Some(dir) => {
            let others = within(dir).into_iter().filter(|other| other != path && other.is_file());
            let (before, after): (Vec<_>, Vec<_>) = others.partition(|other| **other < *path);
            ([vec![dir.with_extension("")], before].concat(), after)
        }
        None => (Vec::new(), within(Path::new(&format!("{}.d", path.display())))),
    }
}
