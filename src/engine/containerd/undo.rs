//! Taking a runtime out of containerd's config, with all that was added for its sake.

use std::path::Path;

use anyhow::Result;
use toml_edit::Table;

use super::{Plugin, VERSION, copy_of, imports, k3s};
use crate::engine::Edited;
use crate::engine::layers::{Layers, is_same_place, strings};
use crate::engine::toml_file::TomlFile;
use crate::engine::toml_text::plain;

pub fn unregister(path: &Path, ours: &str) -> Result<Edited> {
    let main = imports::main_file(path);
    let mut files = imports::read(&main, None)?;
    if !files.iter().any(|file| is_same_place(file.path(), path)) {
        files.push(TomlFile::read(path)?);
    }
    // A generated file is left alone, unless an older rungpu wrote into it.
    let (files, generated): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| {
        k3s::ensure_not_generated(file.path()).is_ok()
            || Plugin::NEWEST_FIRST
                .iter()
                .any(|plugin| file.was_added(&plugin.keys().runtime(ours)))
    });
    let (mut layers, mut edited) = (Layers { files, keys: Plugin::V1.keys() }, Edited::of(path));
    for plugin in Plugin::NEWEST_FIRST {
        layers.keys = plugin.keys();
        let is_built_in = |name: &str| {
            ["runc", ""].contains(&name)
                || generated.iter().any(|file| file.get(&plugin.keys().runtime(name)).is_some())
        };
        layers.unregister(ours, is_built_in, &mut edited)?;
        if !edited.undone.is_empty() {
            remove_scaffolding(&mut layers, plugin)?;
        }
    }
    Ok(layers.finish(edited))
}

/// Removes what `register` added for the runtime's sake, unless the user has built on it since.
fn remove_scaffolding(layers: &mut Layers, plugin: Plugin) -> Result<()> {
    let (keys, table) = (plugin.keys(), plugin.table());
    let runc = keys.runtime("runc");
    for at in (0..layers.files.len()).rev() {
        let (before, [file, after @ ..]) = layers.files.split_at_mut(at) else { continue };
        let settings = |file: &TomlFile, keys| copy_of(file, keys).map(canonical);
        let original = |keys| before.iter().rev().find_map(|file| settings(file, keys));
        let is_copy = |file: &TomlFile, keys| settings(file, keys) == original(keys);
        if file.was_added(&runc)
            && file.keys(&keys.runtimes).len() == 1
            && (file.keys(&runc).len() == 1 || is_copy(file, &runc))
        {
            file.remove(&runc, |_| false)?;
        }
        if file.was_added(&table) && is_copy(file, &table) {
            file.remove(&table, |_| false)?;
        }
        if file.was_added(imports::KEY)
            && file.get(imports::KEY).map(strings).is_some_and(|all| all.len() == 1)
            && after.iter().all(|file| file.toml().text().is_empty())
        {
            file.take_back(imports::KEY)?;
            after.iter_mut().for_each(|file| file.must_exist = false);
        }
        let depends_on_version = |key: &&str| key.ends_with("plugins") || *key == "imports";
        if file.was_added(VERSION) && !file.keys(&[]).iter().any(depends_on_version) {
            file.take_back(VERSION)?;
        }
    }
    Ok(())
}

/// A table in a form that can be compared, whatever its order and layout.
fn canonical(table: Table) -> Option<toml::Table> {
    toml::from_str(&format!("table = {}", plain(&table.into()))).ok()
}
