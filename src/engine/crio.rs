//! CRI-O's `crio.conf` and its drop-ins.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rungpu_runtime::oci::runtime;
use toml_edit::{Item, Table, value};

use super::layers::{Keys, Layers, drop_ins};
use super::toml_text::merge;
use super::{Edited, Registration, is_like_runc};

/// Where CRI-O has its built-in crun keep its state.
const CRUN_ROOT: &str = "/run/crun";

pub fn register(path: &Path, registration: &Registration) -> Result<Edited> {
    let target = registration.drop_in.unwrap_or(path);
    let is_read = registration.drop_in.is_none_or(|drop_in| drop_in_dir(drop_in).is_some());
    ensure!(
        is_read,
        "CRI-O would not read {}; its drop-ins are in a directory such as /etc/crio/crio.conf.d",
        target.display()
    );
    let mut layers = layers(target)?;
    let (program, mut entry) = model(&layers, registration);
    let shim = (registration.shim_over)(&program);
    entry.insert("runtime_path", value(&shim));
    entry.entry("runtime_type").or_insert(value("oci"));

    let home = layers.register(layers.position(target)?, entry.into(), &shim, registration)?;
    let mut edited = Edited::of(layers[home].path());
    edited.notes.extend(registration.enable_cdi.then(|| "CDI is always on in CRI-O.".into()));
    Ok(layers.finish(edited))
}

pub fn unregister(path: &Path, ours: &str) -> Result<Edited> {
    let (mut layers, mut edited) = (layers(path)?, Edited::of(path));
    layers.unregister(ours, |name| ["crun", "runc", ""].contains(&name), &mut edited)?;
    Ok(layers.finish(edited))
}

/// All the files that CRI-O reads, of which `path` is one.
pub fn layers(path: &Path) -> Result<Layers> {
    let dir =
        drop_in_dir(path).map_or_else(|| format!("{}.d", path.display()).into(), PathBuf::from);
    let main =
        if dir.is_dir() || path.starts_with(&dir) { dir.with_extension("") } else { path.into() };
    let keys = Keys {
        default: vec!["crio", "runtime", "default_runtime"],
        runtimes: vec!["crio", "runtime", "runtimes"],
        program: &["runtime_path"],
    };
    Layers::read(&[vec![main], drop_ins(&dir, path)].concat(), keys)
}

fn drop_in_dir(path: &Path) -> Option<&Path> {
    path.parent().filter(|dir| dir.extension().is_some_and(|extension| extension == "d"))
}

/// The program and the settings of the default runtime, or else of one that is like runc.
fn model(layers: &Layers, registration: &Registration) -> (String, Table) {
    let live = |keys: &[&str]| registration.live.and_then(|live| live.get(keys));
    let live_default = live(&layers.keys.default).and_then(Item::as_str).map(str::to_owned);
    let default = live_default.or_else(|| layers.default_before(registration.name));
    // Where no file names a default, CRI-O takes crun, for which it needs no table.
    let mut models = default.as_deref().into_iter().chain(["crun", "runc"]).filter_map(|name| {
        let keys = layers.keys.runtime(name);
        let mut table = Table::new();
        match live(&keys).or(layers.get(&keys)).and_then(Item::as_table_like) {
            Some(theirs) => merge(&mut table, theirs),
            None if Some(name) != default.as_deref() && runtime::find(&[name]).is_err() => {
                return None;
            }
            None if name == "crun" => drop(table.insert("runtime_root", value(CRUN_ROOT))),
            None => {}
        }
        let program = table.get("runtime_path").and_then(Item::as_str);
        let program = program.filter(|path| !path.is_empty()).unwrap_or(name).to_owned();
        is_like_runc(&program).then_some((program, table))
    });
    models.next().unwrap_or_else(|| ("runc".into(), Table::new()))
}
