//! The runtimes of an engine that lays several TOML files over each other: containerd, CRI-O and
//! Podman. Each has a table of runtimes by name, and a key that names the default one.

use std::ops::{Index, IndexMut};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::file;
use toml_edit::{Array, Item, Table, Value};

use super::toml_file::{TomlFile, mark_values};
use super::toml_text::merge;
use super::{Edited, Registration, ensure_is_ours};

/// The settings that `register` writes into a runtime's table without copying them from another.
const OWN_SETTINGS: [&str; 5] =
    ["runtime_type", "runtime_path", "runtime_root", "container_annotations", "options.BinaryName"];

/// Where an engine's files have these things.
pub struct Keys {
    pub default: Vec<&'static str>,
    pub runtimes: Vec<&'static str>,
    /// Within a runtime's entry: its program, or a list of places to look for it.
    pub program: &'static [&'static str],
}

pub struct Layers {
    /// In the order in which the engine reads them.
    pub files: Vec<TomlFile>,
    pub keys: Keys,
}

impl Keys {
    pub fn runtime<'a>(&self, name: &'a str) -> Vec<&'a str> {
        [&self.runtimes[..], &[name]].concat()
    }

    fn program_of<'a>(&self, name: &'a str) -> Vec<&'a str> {
        [&self.runtime(name)[..], self.program].concat()
    }
}

#[expect(clippy::indexing_slicing, reason = "a place in `files` comes from a search of `files`")]
impl Index<usize> for Layers {
    type Output = TomlFile;

    fn index(&self, place: usize) -> &TomlFile {
        &self.files[place]
    }
}

#[expect(clippy::indexing_slicing, reason = "as for `Index`")]
impl IndexMut<usize> for Layers {
    fn index_mut(&mut self, place: usize) -> &mut TomlFile {
        &mut self.files[place]
    }
}

impl Layers {
    pub fn read(paths: &[PathBuf], keys: Keys) -> Result<Self> {
        let files = paths.iter().map(|path| TomlFile::read(path)).collect::<Result<_>>()?;
        Ok(Self { files, keys })
    }

    pub fn position(&self, path: &Path) -> Result<usize> {
        let found = self.files.iter().position(|file| is_same_place(file.path(), path));
        found.with_context(|| format!("the engine does not read {}", path.display()))
    }

    /// The file that has the last word on these keys.
    pub fn last_with(&self, keys: &[&str]) -> Option<usize> {
        self.files.iter().rposition(|file| file.get(keys).is_some())
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        self[self.last_with(keys)?].get(keys)
    }

    /// A copy of a table, with the settings from all of the files.
    pub fn merged(&self, keys: &[&str]) -> Option<Table> {
        let mut merged = None;
        for table in self.files.iter().filter_map(|file| file.get(keys)?.as_table_like()) {
            merge(merged.get_or_insert_default(), table);
        }
        merged
    }

    /// The default runtime, or the one that was the default before `ours`.
    pub fn default_before(&self, ours: &str) -> Option<String> {
        self.files.iter().rev().find_map(|file| {
            let name = file.get(&self.keys.default)?.as_str()?;
            let earlier = || Some(file.earlier(&self.keys.default)?.as_str()?.to_owned());
            if name == ours { earlier() } else { Some(name.to_owned()) }
        })
    }

    /// The paths at which the engine looks for a runtime's program.
    pub fn programs(&self, name: &str) -> Vec<String> {
        self.get(&self.keys.program_of(name)).map(strings).unwrap_or_default()
    }

    pub fn all_programs(&self) -> Vec<String> {
        let names = self.files.iter().flat_map(|file| file.keys(&self.keys.runtimes));
        names.flat_map(|name| self.programs(name)).collect()
    }

    /// Adds `entry` to the file at `target`. If a file has a runtime of that name already, it stays
    /// there and is only made to call `shim`. Returns the file that has the runtime.
    pub fn register(
        &mut self,
        target: usize,
        mut entry: Item,
        shim: &str,
        registration: &Registration,
    ) -> Result<usize> {
        let ours = registration.name;
        let (runtime, program) = (self.keys.runtime(ours), self.keys.program_of(ours));
        let existing = self.last_with(&program).or(self.last_with(&runtime));
        let programs = self.programs(ours);
        let calls_shim = programs.first().is_some_and(|path| (registration.is_shim)(path));
        let home = existing.unwrap_or(target);
        // The default goes in first, so that its table's header is above the runtime's.
        if registration.as_default
            && self.get(&self.keys.default).and_then(Item::as_str) != Some(ours)
        {
            let last = self.last_with(&self.keys.default).unwrap_or(0).max(home);
            let default = self.keys.default.clone();
            self[last].replace(&default, ours.into())?;
        }
        let file = &mut self[home];
        let path =
            if entry.is_array() { Array::from_iter([shim]).into() } else { Value::from(shim) };
        match existing {
            None => {
                if registration.live.is_some() {
                    mark_values(&mut entry);
                }
                file.add(&runtime, &entry)?
            }
            Some(_) if calls_shim || programs == [shim] => {}
            Some(_) if file.was_added(&runtime) || file.earlier(&program).is_some() => {
                file.overwrite(&program, path)?
            }
            Some(_) => {
                ensure_is_ours(file.path(), ours, programs.first().map(String::as_str))?;
                file.replace(&program, path)?
            }
        }
        Ok(home)
    }

    /// Takes back what `register` did in any of the files. `is_built_in` says whether the engine
    /// knows a runtime that no file defines.
    pub fn unregister(
        &mut self,
        ours: &str,
        is_built_in: impl Fn(&str) -> bool,
        edited: &mut Edited,
    ) -> Result<()> {
        for at in 0..self.files.len() {
            self.remove_runtime(at, ours, edited)?;
        }
        let is_kept = self.get(&self.keys.runtime(ours)).is_some();
        for at in 0..self.files.len() {
            let default = &self.keys.default.clone();
            let name = |file: &TomlFile| file.get(default)?.as_str().map(str::to_owned);
            let file = &mut self[at];
            let is_marked = file.was_added(default) || file.earlier(default).is_some();
            if name(file).as_deref() != Some(ours) || is_kept && !is_marked {
                continue;
            }
            file.take_back(default)?;
            // The earlier default may have been removed since, and the engine would not start.
            while name(&self[at]).is_some_and(|name| {
                !is_built_in(&name) && self.get(&self.keys.runtime(&name)).is_none()
            }) {
                self[at].take_back(default)?;
            }
            edited.restored_default(self[at].path(), name(&self[at]).as_deref());
        }
        Ok(())
    }

    fn remove_runtime(&mut self, at: usize, ours: &str, edited: &mut Edited) -> Result<()> {
        let (runtime, program) = (self.keys.runtime(ours), self.keys.program_of(ours));
        let programs = self.programs(ours);
        let copied = self.settings_beside(ours);
        let file = &mut self[at];
        if file.get(&runtime).is_none() {
            return Ok(());
        }
        if let Some(earlier) = file.earlier(&program) {
            edited.restored_program(file.path(), ours, &strings(&earlier.into()).join(", "));
            return file.take_back(&program);
        }
        let was_added = file.was_added(&runtime);
        if !was_added {
            ensure_is_ours(file.path(), ours, programs.first().map(String::as_str))?;
        }
        // What the user wrote into our table would fall into the table above it if it stayed.
        let mut theirs = file.toml().statements(&runtime);
        theirs.retain(|statement| {
            let keys = Vec::from_iter(statement.keys.iter().map(String::as_str));
            let setting = keys.get(runtime.len()..).unwrap_or_default().join(".");
            let is_ours = OWN_SETTINGS.contains(&setting.as_str()) || copied.contains(&setting);
            was_added && !statement.is_header && !is_ours && !file.was_added(&keys)
        });
        edited.removed_runtime(file.path(), ours);
        if !theirs.is_empty() {
            let path = file.path().display();
            edited
                .notes
                .push(format!("Settings that were added to it are now comments in {path}."));
        }
        // With the header of a table that the user has made within ours.
        let options = [&runtime[..], &["options"]].concat();
        file.remove(&runtime, |statement| {
            let is_own_header = statement.keys == runtime || statement.keys == options;
            !is_own_header && theirs.iter().any(|kept| kept.keys.starts_with(&statement.keys))
        })
    }

    /// The dotted names of all that the other runtimes set, which is what `register` copies.
    fn settings_beside(&self, ours: &str) -> Vec<String> {
        let others = self.merged(&self.keys.runtimes).unwrap_or_default();
        let mut pending = Vec::from_iter(
            others.iter().filter(|(name, _)| *name != ours).map(|(_, item)| (String::new(), item)),
        );
        let mut names = Vec::new();
        while let Some((prefix, table)) = pending.pop() {
            for (key, item) in table.as_table().into_iter().flatten() {
                names.push(format!("{prefix}{key}"));
                pending.push((format!("{prefix}{key}."), item));
            }
        }
        names
    }

    /// The last file comes first, so that a drop-in is there before a main file imports it.
    pub fn finish(self, edited: Edited) -> Edited {
        let changes = self.files.into_iter().rev().filter_map(TomlFile::into_change).collect();
        Edited { changes, ..edited }
    }
}

/// A string, or the strings of an array, without the empty ones.
pub fn strings(item: &Item) -> Vec<String> {
    let listed = item.as_array().into_iter().flatten().filter_map(Value::as_str);
    item.as_str().into_iter().chain(listed).filter(|s| !s.is_empty()).map(str::to_owned).collect()
}

/// Also for a file that is yet to be made.
pub fn is_same_place(a: &Path, b: &Path) -> bool {
    a == b || file::is_same(a, b)
}

/// The files in a directory of drop-ins, in the order in which an engine reads them. `also` is
/// among them if it belongs there, even if it is yet to be made.
pub fn drop_ins(dir: &Path, also: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(file::names(dir).into_iter().map(|name| dir.join(name)));
    paths.retain(|path| path.is_file() && path != also);
    paths.extend((also.parent() == Some(dir)).then(|| also.to_owned()));
    paths.sort();
    paths
}
