//! Podman's `containers.conf` and its drop-ins.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_linux::user;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::version::Version;
use toml_edit::{Array, value};

use super::layers::{Keys, Layers, drop_ins, is_same_place};
use super::{Edited, Registration, is_like_runc, names_shim, version_line};

const MAIN: &str = "containers/containers.conf";
const DROP_INS: &str = "containers/containers.conf.d";
/// The distribution's file, which is the package manager's to change.
const PACKAGED: &str = "/usr/share/containers/containers.conf";

/// Podman 6 reads only the first `containers.conf` that it finds, so a new one would hide the
/// settings in the others. A drop-in hides nothing.
pub fn config_path() -> PathBuf {
    let base = user::config_dir();
    let would_hide =
        [Path::new(PACKAGED), &Path::new("/etc").join(MAIN)].iter().any(|p| p.exists());
    match base.join(MAIN) {
        main if main.exists() || !would_hide => main,
        _ => base.join(DROP_INS).join("99-rungpu.conf"),
    }
}

pub fn register(path: &Path, registration: &Registration) -> Result<Edited> {
    let all = Layers::read(&[lower_paths(path), own_paths(path)].concat(), keys())?;
    let installed = |name: &str| {
        let found = runtime::find(&[all.programs(name), vec![name.to_owned()]].concat()).ok()?;
        found.to_str().map(str::to_owned).filter(|path| is_like_runc(path))
    };
    let default = all.default_before(registration.name);
    // Podman itself prefers crun.
    let program = default.as_deref().into_iter().chain(["crun"]).find_map(installed);
    let shim = (registration.shim_over)(program.as_deref().unwrap_or("runc"));

    let mut layers = Layers::read(&own_paths(path), keys())?;
    let entry = value(Array::from_iter([&shim]));
    let home = layers.register(layers.position(path)?, entry, &shim, registration)?;
    let edited = Edited::of(layers[home].path());
    Ok(layers.finish(edited))
}

pub fn unregister(path: &Path, ours: &str) -> Result<Edited> {
    let (mut layers, mut edited) = (Layers::read(&own_paths(path), keys())?, Edited::of(path));
    let lower = Layers::read(&lower_paths(path), keys())?;
    // Podman also takes a program's name or path for a runtime.
    let is_built_in = |name: &str| {
        is_like_runc(name)
            || !lower.programs(name).is_empty()
            || runtime::find(&[name]).is_ok() && name != "rungpu"
    };
    layers.unregister(ours, is_built_in, &mut edited)?;
    Ok(layers.finish(edited))
}

/// With what the system has registered for all users.
pub fn programs(path: &Path) -> Result<Vec<String>> {
    Ok(Layers::read(&[lower_paths(path), own_paths(path)].concat(), keys())?.all_programs())
}

/// Whether this user's containers go through the shim without asking for it.
pub fn shim_is_default() -> Result<bool> {
    let (name, programs) = default_runtime()?;
    Ok(name.iter().chain(&programs).any(|program| names_shim(program)))
}

/// Its name unless that is left to Podman, and the paths at which Podman looks for it.
pub fn default_runtime() -> Result<(Option<String>, Vec<String>)> {
    let path = config_path();
    let all = Layers::read(&[lower_paths(&path), own_paths(&path)].concat(), keys())?;
    let name = all.get(&keys().default).and_then(|name| name.as_str());
    Ok((name.map(str::to_owned), name.map(|name| all.programs(name)).unwrap_or_default()))
}

/// `None` if it is left to Podman.
pub fn cgroup_manager() -> Result<Option<String>> {
    let path = config_path();
    let all = Layers::read(&[lower_paths(&path), own_paths(&path)].concat(), keys())?;
    Ok(all.get(&["engine", "cgroup_manager"]).and_then(|name| name.as_str()).map(str::to_owned))
}

pub fn version() -> Option<Version> {
    // `podman version 5.4.0-dev`
    version_line("podman")?.trim().split([' ', '-']).find_map(Version::parse)
}

fn keys() -> Keys {
    Keys { default: vec!["engine", "runtime"], runtimes: vec!["engine", "runtimes"], program: &[] }
}

/// The files that we may change: this user's, if `path` is one of them, or else only `path`.
fn own_paths(path: &Path) -> Vec<PathBuf> {
    let paths = paths_under(&user::config_dir(), path);
    if paths.iter().any(|own| own == path) { paths } else { vec![path.to_owned()] }
}

/// The files that Podman reads before those.
fn lower_paths(path: &Path) -> Vec<PathBuf> {
    let own = own_paths(path);
    let mut paths = [vec![PACKAGED.into()], paths_under(Path::new("/etc"), path)].concat();
    paths.retain(|lower| !own.iter().any(|own| is_same_place(own, lower)));
    paths
}

fn paths_under(base: &Path, also: &Path) -> Vec<PathBuf> {
    let mut drop_ins = drop_ins(&base.join(DROP_INS), also);
    drop_ins.retain(|path| path.extension().is_some_and(|extension| extension == "conf"));
    [vec![base.join(MAIN)], drop_ins].concat()
}
