//! Podman's `containers.conf`.

use std::path::Path;

use anyhow::Result;
use toml_edit::{Array, Item, value};

use super::toml_file::{TomlFile, merged};
use super::{Edited, Registration, is_like_runc};
use crate::oci::runtime;

const DEFAULT: &[&str] = &["engine", "runtime"];
/// Those that Podman reads before a user's own.
const SYSTEM_FILES: [&str; 2] =
    ["/usr/share/containers/containers.conf", "/etc/containers/containers.conf"];

pub fn register(text: &str, registration: &Registration) -> Result<Edited> {
    let ours = registration.name;
    let mut file = TomlFile::parse(text)?;
    let system = SYSTEM_FILES.iter().map(|path| TomlFile::read(Path::new(path)));
    let system = system.collect::<Result<Vec<_>>>()?;
    let all: Vec<&TomlFile> = system.iter().chain([&file]).collect();

    let installed = |name: &str| {
        let listed = merged(&all, &["engine", "runtimes", name]).and_then(Item::as_array);
        let paths = listed.into_iter().flatten().filter_map(|path| path.as_str());
        let found = runtime::find(&Vec::from_iter(paths.chain([name]))).ok()?;
        found.to_str().map(str::to_owned).filter(|path| is_like_runc(path))
    };
    let default = all.iter().rev().find_map(|file| file.default_before_us(DEFAULT, ours));
    // Podman itself prefers crun.
    let program = default.as_deref().into_iter().chain(["crun"]).find_map(installed);
    let shim = (registration.shim_over)(program.as_deref().unwrap_or("runc"));

    file.add(&["engine", "runtimes", ours], value(Array::from_iter([shim])))?;
    if registration.as_default {
        file.set_default(DEFAULT, ours)?;
    }
    Ok(Edited { text: file.text(), notes: Vec::new() })
}

pub fn unregister(text: &str, ours: &str) -> Result<String> {
    let mut file = TomlFile::parse(text)?;
    file.remove(&["engine", "runtimes", ours]);
    file.restore_default(DEFAULT, ours);
    Ok(file.text())
}
