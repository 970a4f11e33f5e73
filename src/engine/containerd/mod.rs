//! containerd's `config.toml`, in versions 1 to 4, with its imports.
//!
//! containerd 2 merges the files key by key. In containerd 1, which reads versions 1 and 2, the
//! last file that has a table for a plugin replaces the tables of all the files before it.

mod imports;
pub mod k3s;
mod plugin;
mod undo;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::user;
use rungpu_runtime::oci::runtime;
use toml_edit::{Array, Item, Table, value};

use super::layers::{Layers, is_same_place, strings};
use super::toml_file::TomlFile;
use super::toml_text::merge;
use super::{Edited, Registration, ensure_is_ours, is_like_runc};

pub use self::plugin::Plugin;
pub use self::undo::unregister;

const RUNC_V2: &str = "io.containerd.runc.v2";
/// The annotations in which the device plugin names CDI devices. containerd passes on no others.
const CDI_ANNOTATIONS: &str = "cdi.k8s.io/*";
const VERSION: &[&str] = &["version"];

pub fn usual_path() -> PathBuf {
    user::config_dir().join("containerd/config.toml")
}

pub fn has_containerd_2() -> bool {
    let ask = |program| Command::new(program).arg("--version").output().ok();
    let said = runtime::find(&["containerd"]).ok().and_then(ask).map(|output| output.stdout);
    // `containerd github.com/containerd/containerd/v2 v2.1.9 REVISION`
    String::from_utf8_lossy(&said.unwrap_or_default()).contains("/containerd/v2 ")
}

pub fn register(path: &Path, registration: &Registration) -> Result<Edited> {
    let main = imports::main_file(path);
    let drop_in = registration.drop_in.unwrap_or(path);
    let drop_in = Some(drop_in).filter(|drop_in| !is_same_place(drop_in, &main));
    let mut layers = load(&main, drop_in, registration.name)?;
    let plugin = choose_plugin(&mut layers, registration.has_containerd_2)?;
    let runtime = layers.keys.runtime(registration.name);

    let (entry, shim) = entry(&layers, registration)?;
    let target = match drop_in {
        Some(drop_in) if layers.get(&runtime).is_none() => {
            prepare_drop_in(&mut layers, plugin, drop_in)?
        }
        _ if plugin == Plugin::V3 && Plugin::declared_by(&layers[0])? == Some(plugin) => 0,
        _ => layers.last_with(&plugin.table()).unwrap_or(0),
    };
    if plugin < Plugin::V3 {
        complete_table(&mut layers, plugin, target, registration.name)?;
    }
    if registration.enable_cdi
        && layers.get(&plugin.cdi_key()).and_then(Item::as_bool) != Some(true)
    {
        let last = layers.last_with(&plugin.cdi_key()).unwrap_or(0).max(target);
        layers[last].replace(&plugin.cdi_key(), true.into())?;
    }
    let home = layers.register(target, entry.into(), &shim, registration)?;

    let notes = notes(&layers, plugin, home, registration.name);
    let edited = Edited { notes, ..Edited::of(layers[home].path()) };
    let edited = layers.finish(edited);
    edited.changes.iter().try_for_each(|change| k3s::ensure_not_generated(change.path()))?;
    Ok(edited)
}

/// The config's files, after the main one has been given its version and its import of `drop_in`.
fn load(main: &Path, drop_in: Option<&Path>, ours: &str) -> Result<Layers> {
    let mut files = imports::read(main, drop_in)?;
    if let Some(blank) = files.first_mut().filter(|main| main.keys(&[]).is_empty()) {
        blank.add(VERSION, &value(2))?;
    }
    let has_ours = |file: &TomlFile| {
        Plugin::used_by(file).is_some_and(|plugin| file.get(&plugin.keys().runtime(ours)).is_some())
    };
    if let Some(drop_in) = drop_in
        && !files.iter().any(|file| is_same_place(file.path(), drop_in) || has_ours(file))
    {
        let mut main = files.swap_remove(0);
        main.push(imports::KEY, &imports::pattern_for(drop_in)?)?;
        files = imports::read_from(main, Some(drop_in))?;
    }
    Ok(Layers { files, keys: Plugin::V1.keys() })
}

/// Finds the name under which containerd will see our runtime, and leaves out the files in which
/// that name means nothing.
fn choose_plugin(layers: &mut Layers, has_containerd_2: fn() -> bool) -> Result<Plugin> {
    let main = &layers[0];
    let of_main = match (Plugin::declared_by(main)?, Plugin::used_by(main)) {
        (Some(declared @ (Plugin::V2 | Plugin::V3)), _) => declared,
        // containerd 2.1 ignores `cri` in a file of version 1, but heeds the plugin's new name.
        (_, None | Some(Plugin::V3)) if has_containerd_2() => Plugin::V3,
        (Some(Plugin::V1), _) | (None, None | Some(Plugin::V1)) => Plugin::V1,
        // It may be an import whose main file we do not know, and an import needs no version.
        (None, Some(used)) if main.path() != usual_path() => used,
        (None, Some(used)) => bail!(
            "{} was left alone: it has the tables of version {1} but no version, so containerd \
             may ignore them; put `version = {1}` at its top",
            main.path().display(),
            used.version()
        ),
    };
    let of_file = |file| {
        Ok(Plugin::declared_by(file)?
            .filter(|of| *of > Plugin::V1)
            .or(Plugin::used_by(file))
            .unwrap_or(of_main))
    };
    let imported = layers.files.iter().skip(1).map(of_file);
    let plugins = [Ok(of_main)].into_iter().chain(imported).collect::<Result<Vec<_>>>()?;

    // containerd 2.1 takes the runtimes of an older version only if no newer file has any, so we
    // join those that are in effect.
    let with_runtimes = layers.files.iter().zip(&plugins);
    let with_runtimes = with_runtimes.filter(|(file, of)| file.get(&of.keys().runtimes).is_some());
    let plugin = with_runtimes.map(|(_, of)| *of).max().unwrap_or(of_main);
    layers.keys = plugin.keys();
    let mut plugins = plugins.into_iter().enumerate();
    layers.files.retain(|file| {
        plugins.next().is_some_and(|(at, of)| at == 0 || of == plugin || file.keys(&[]).is_empty())
    });
    Ok(plugin)
}

/// Gives a new drop-in its version and, for containerd 1, the table that it is going to replace.
fn prepare_drop_in(layers: &mut Layers, plugin: Plugin, path: &Path) -> Result<usize> {
    let (shown, table) = (path.display(), plugin.table());
    let at = layers.position(path).ok().with_context(|| {
        format!(
            "{shown} was left alone: containerd would ignore a runtime there, because its other \
             runtimes are in a file of version {}; use a new drop-in",
            plugin.version()
        )
    })?;
    // containerd 2.3 refuses a drop-in of a higher version than the main file's.
    if let Some(main) = layers[0].get(VERSION).and_then(Item::as_integer)
        && layers[at].keys(&[]).is_empty()
    {
        let version = if plugin == Plugin::V3 { main } else { main.min(plugin.version()) };
        layers[at].add(VERSION, &value(version))?;
    }
    if let Some(last) = layers.last_with(&table).filter(|_| plugin < Plugin::V3) {
        ensure!(
            last <= at,
            "{0} is imported after {shown} and would replace its settings; register there, with \
             --config {0}",
            layers[last].path().display()
        );
        let copy = copy_of(&layers[last], &table);
        layers[at].add(&table, &copy.unwrap_or_default().into())?;
    }
    Ok(at)
}

/// Makes the one table that containerd 1 heeds stand on its own.
fn complete_table(layers: &mut Layers, plugin: Plugin, target: usize, ours: &str) -> Result<()> {
    let keys = plugin.keys();
    let earlier = layers.merged(&keys.runtime(ours));
    // Naming one runtime makes containerd 1 forget its built-in one.
    if layers[target].get(&keys.runtimes).is_none() {
        let runc = Table::from_iter([("runtime_type", value(RUNC_V2))]);
        let runc = layers.merged(&keys.runtime("runc")).unwrap_or(runc);
        layers[target].add(&keys.runtime("runc"), &runc.into())?;
    }
    let Some(earlier) = earlier else { return Ok(()) };
    let home = layers.last_with(&keys.runtime(ours)).unwrap_or(target);
    ensure_is_ours(layers[home].path(), ours, program(&earlier))?;
    layers[target].add(&keys.runtime(ours), &earlier.into())
}

/// Our runtime's table, and the program that it names.
fn entry(layers: &Layers, registration: &Registration) -> Result<(Table, String)> {
    let mut entry = model(layers, registration);
    entry.entry("runtime_type").or_insert(value(RUNC_V2));
    let theirs = program(&entry).filter(|program| is_like_runc(program));
    let shim = (registration.shim_over)(theirs.unwrap_or("runc"));
    let options = entry.entry("options").or_insert(toml_edit::table()).as_table_mut();
    options.context("the default runtime's options are not a table")?["BinaryName"] = value(&shim);
    if let Some(passed) =
        entry.entry("container_annotations").or_insert(value(Array::new())).as_array_mut()
        && !passed.iter().any(|pattern| pattern.as_str() == Some(CDI_ANNOTATIONS))
    {
        passed.push(CDI_ANNOTATIONS);
    }
    Ok((entry, shim))
}

/// A copy of the default runtime, or else of one that is like runc. If there is only a wrapper such
/// as NVIDIA's, its settings still have the right cgroup driver.
fn model(layers: &Layers, registration: &Registration) -> Table {
    let live = registration.live.and_then(|live| {
        let mut all = Plugin::NEWEST_FIRST.into_iter().map(Plugin::keys);
        all.find_map(|keys| {
            Some((live.get(&keys.runtimes)?.as_table_like()?, live.get(&keys.default)))
        })
    });
    let (mut runtimes, mut default) = (Table::new(), layers.default_before(registration.name));
    match live {
        Some((theirs, name)) => {
            merge(&mut runtimes, theirs);
            default = name.and_then(Item::as_str).map(str::to_owned);
        }
        None => runtimes = layers.merged(&layers.keys.runtimes).unwrap_or_default(),
    }
    let names = default.as_deref().into_iter().chain(["runc", "crun"]);
    let mut tables = names.filter_map(|name| runtimes.get(name)?.as_table()).filter(|table| {
        table.get("runtime_type").and_then(Item::as_str).unwrap_or(RUNC_V2).contains(".runc.")
    });
    let like_runc = tables.clone().find(|table| program(table).is_none_or(is_like_runc));
    like_runc.or(tables.next()).cloned().unwrap_or_default()
}

fn notes(layers: &Layers, plugin: Plugin, home: usize, ours: &str) -> Vec<String> {
    let systemd = [layers.keys.runtime(ours), vec!["options", "SystemdCgroup"]].concat();
    let driver = match layers.get(&systemd).and_then(Item::as_bool) {
        Some(true) => "systemd (SystemdCgroup = true)",
        _ => "cgroupfs (SystemdCgroup is not set)",
    };
    let mut notes = vec![format!("Its cgroup driver is {driver}. The kubelet's must be the same.")];
    let main = &layers[0];
    if home > 0 && plugin < Plugin::V3 && main.get(&plugin.table()).is_some() {
        notes.push(format!(
            "In containerd 1, that file's CRI settings replace all of those in {}.",
            main.path().display()
        ));
    }
    if plugin == Plugin::V1 {
        notes.push(
            "containerd 2.1 ignores these runtimes, because the file is of version 1. For \
             containerd 2, write it as version 2 or later."
                .into(),
        );
    }
    let disabled = main.get(&["disabled_plugins"]).map(strings).unwrap_or_default();
    if disabled.iter().any(|name| name.ends_with("cri")) {
        notes.push(
            "CRI is in disabled_plugins, so Kubernetes cannot use this runtime yet. Docker does \
             not use this file's runtimes: for Docker, run `rungpuctl register docker`."
                .into(),
        );
    }
    notes
}

pub fn programs(path: &Path) -> Result<Vec<String>> {
    let files = imports::read(&imports::main_file(path), None)?;
    let (mut layers, mut programs) = (Layers { files, keys: Plugin::V1.keys() }, Vec::new());
    for plugin in Plugin::NEWEST_FIRST {
        layers.keys = plugin.keys();
        programs.extend(layers.all_programs());
    }
    Ok(programs)
}

fn copy_of(file: &TomlFile, keys: &[&str]) -> Option<Table> {
    let mut copy = Table::new();
    merge(&mut copy, file.get(keys)?.as_table_like()?);
    Some(copy)
}

fn program(runtime: &Table) -> Option<&str> {
    runtime.get("options")?.get("BinaryName")?.as_str().filter(|name| !name.is_empty())
}
