//! Docker's `daemon.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::json_text::JsonText;
use super::layers::drop_ins;
use super::saved::Saved;
use super::{Edited, Registration, ensure_is_ours, is_like_runc, names_shim};

const DEFAULT: &str = "default-runtime";
const RUNTIMES: &str = "runtimes";

// JSON has no comments, so what `unregister` must put back is noted in our runtime's entry, where
// dockerd ignores the keys that it does not know.
const PREVIOUS_DEFAULT: &str = "previous-default";
/// The previous default was not defined in the file, but by a flag of dockerd's.
const DEFINED_ELSEWHERE: &str = "previous-default-defined-elsewhere";
const PREVIOUS_PATH: &str = "previous-path";
/// The text of a `runtimes` that was there and was empty.
const PREVIOUS_RUNTIMES: &str = "previous-runtimes";

pub fn register(path: &Path, registration: &Registration) -> Result<Edited> {
    ensure!(registration.drop_in.is_none(), "Docker reads no drop-in files");
    ensure!(registration.name != "runc", "Docker reserves the name runc; choose another");
    edit(path, |json, edited| {
        let ours = registration.name;
        for keys in [&[RUNTIMES][..], &[RUNTIMES, ours], &[DEFAULT], &["features"]] {
            ensure!(
                json.sources(keys)?.len() < 2,
                "it has the key `{}` twice; merge the two into one",
                keys.join(".")
            );
        }
        add_runtime(path, json, registration)?;
        let default = json.get(&[DEFAULT]).cloned();
        if registration.as_default && default != Some(ours.into()) {
            if path == Path::new("/etc/docker/daemon.json") {
                ensure_no_flag_sets_default()?;
            }
            // A runtime that `unregister` will leave needs the note even if there was no default.
            let is_theirs = json.get(&[RUNTIMES, ours, PREVIOUS_PATH]).is_some();
            if let Some(previous) = default.or(is_theirs.then_some(Value::Null)) {
                json.set(&[RUNTIMES, ours, PREVIOUS_DEFAULT], &previous)?;
                if previous.as_str().is_some_and(|name| !is_defined(json, name)) {
                    json.set(&[RUNTIMES, ours, DEFINED_ELSEWHERE], &true.into())?;
                }
            }
            json.set(&[DEFAULT], &ours.into())?;
        }
        if registration.enable_cdi && json.get(&["features", "cdi"]) != Some(&true.into()) {
            json.set(&["features", "cdi"], &true.into())?;
            edited.needs_restart = true;
        }
        Ok(())
    })
}

fn add_runtime(path: &Path, json: &mut JsonText, registration: &Registration) -> Result<()> {
    let ours = registration.name;
    let default = json.get(&[DEFAULT]).and_then(Value::as_str).filter(|name| *name != ours);
    let default = default.or_else(|| json.get(&[RUNTIMES, ours, PREVIOUS_DEFAULT])?.as_str());
    let model = default.filter(|name| program(json, name).is_some_and(is_like_runc));
    let shim =
        (registration.shim_over)(model.and_then(|name| program(json, name)).unwrap_or("runc"));

    if json.get(&[RUNTIMES, ours]).is_none() {
        let mut entry = Map::from_iter([("path".to_owned(), shim.into())]);
        if let Some(arguments) = model.and_then(|name| json.get(&[RUNTIMES, name, "runtimeArgs"])) {
            entry.insert("runtimeArgs".into(), arguments.clone());
        }
        if names(json).is_empty()
            && let [empty] = json.sources(&[RUNTIMES])?[..]
        {
            entry.insert(PREVIOUS_RUNTIMES.into(), empty.into());
        }
        return json.set(&[RUNTIMES, ours], &entry.into());
    }
    let old = program(json, ours).map(str::to_owned);
    ensure_is_ours(path, ours, old.as_deref())?;
    if let Some(old) = old.filter(|old| *old != shim && !(registration.is_shim)(old)) {
        if !old.ends_with("/rungpu") && json.get(&[RUNTIMES, ours, PREVIOUS_PATH]).is_none() {
            json.set(&[RUNTIMES, ours, PREVIOUS_PATH], &old.into())?;
        }
        json.set(&[RUNTIMES, ours, "path"], &shim.into())?;
    }
    Ok(())
}

pub fn unregister(path: &Path, ours: &str) -> Result<Edited> {
    edit(path, |json, edited| {
        // An older rungpu could write into the first of two `runtimes`, which `get` does not see.
        let Some(entry) = json.sources(&[RUNTIMES, ours])?.pop() else { return Ok(()) };
        let entry: Value = serde_json::from_str(entry)?;
        let text_of = |key| entry.get(key).and_then(Value::as_str);
        let previous_path = text_of(PREVIOUS_PATH);
        ensure_is_ours(path, ours, previous_path.or(text_of("path")))?;
        if previous_path.is_none() || entry.get(PREVIOUS_DEFAULT).is_some() {
            restore_default(path, json, ours, &entry, edited)?;
        }
        if let Some(previous) = previous_path {
            edited.restored_program(path, ours, previous);
            json.set(&[RUNTIMES, ours, "path"], &previous.into())?;
            let notes = [PREVIOUS_DEFAULT, DEFINED_ELSEWHERE, PREVIOUS_PATH];
            return notes.iter().try_for_each(|note| json.remove(&[RUNTIMES, ours, note]));
        }
        edited.removed_runtime(path, ours);
        json.remove(&[RUNTIMES, ours])?;
        match text_of(PREVIOUS_RUNTIMES) {
            _ if json.sources(&[RUNTIMES])? != ["{}"] => Ok(()),
            Some(empty) => json.set_source(&[RUNTIMES], empty),
            None => json.remove(&[RUNTIMES]),
        }
    })
}

fn restore_default(
    path: &Path,
    json: &mut JsonText,
    ours: &str,
    entry: &Value,
    edited: &mut Edited,
) -> Result<()> {
    // dockerd does not start with a default that has been removed since.
    let exists = |name: &str| is_defined(json, name) || entry[DEFINED_ELSEWHERE] == true;
    let previous = entry.get(PREVIOUS_DEFAULT).filter(|name| name.as_str().is_some_and(exists));
    // A runtime that took the default over from ours is to give it back to the one before.
    let names = names(json);
    let notes = names.iter().map(|name| vec![RUNTIMES, name, PREVIOUS_DEFAULT]);
    for keys in notes.chain([vec![DEFAULT]]) {
        if json.get(&keys).is_some_and(|name| name == ours) {
            match previous {
                Some(previous) => json.set(&keys, previous)?,
                None => json.remove(&keys)?,
            }
            if keys == [DEFAULT] {
                edited.restored_default(path, previous.and_then(Value::as_str));
            }
        }
    }
    Ok(())
}

/// dockerd has runc built in, and takes a name with dots for one of containerd's shims.
fn is_defined(json: &JsonText, name: &str) -> bool {
    ["runc", ""].contains(&name) || name.contains('.') || json.get(&[RUNTIMES, name]).is_some()
}

/// The runtimes of a config file, or of the running daemon.
pub struct Runtimes {
    /// By their names.
    pub programs: BTreeMap<String, String>,
    pub default: Option<String>,
}

impl Runtimes {
    pub fn in_file(path: &Path) -> Result<Self> {
        let json = parse(&Saved::read(path)?)?;
        let with_program = |name: String| Some((name.clone(), program(&json, &name)?.to_owned()));
        Ok(Self {
            programs: names(&json).into_iter().filter_map(with_program).collect(),
            default: json.get(&[DEFAULT]).and_then(Value::as_str).map(str::to_owned),
        })
    }

    /// Whether it has the other's default, and those of its runtimes that are a shim for GPUs.
    pub fn has_all_of(&self, other: &Self) -> bool {
        let mut shims = other.programs.iter().filter(|(_, program)| names_shim(program));
        shims.all(|(name, program)| self.programs.get(name) == Some(program))
            && (other.default.is_none() || other.default == self.default)
    }

    pub fn is_shim_the_default(&self) -> bool {
        let program = self.default.as_ref().and_then(|name| self.programs.get(name));
        program.is_some_and(|program| names_shim(program))
    }
}

/// dockerd does not start if the default runtime is named both in its file and by a flag.
fn ensure_no_flag_sets_default() -> Result<()> {
    let mut files = drop_ins(Path::new("/etc/systemd/system/docker.service.d"), Path::new(""));
    files.retain(|file| file.extension().is_some_and(|extension| extension == "conf"));
    let others =
        ["/etc/systemd/system/docker.service", "/etc/default/docker", "/etc/sysconfig/docker"];
    files.extend(others.map(Into::into));
    for file in files {
        let text = fs::read_to_string(&file).unwrap_or_default();
        let mut lines = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
        ensure!(
            !lines.any(|line| line.contains("--default-runtime")),
            "{} gives dockerd the flag --default-runtime, and dockerd does not start with a default \
             in both places; remove the flag first",
            file.display()
        );
    }
    Ok(())
}

fn edit(
    path: &Path,
    edit: impl FnOnce(&mut JsonText, &mut Edited) -> Result<()>,
) -> Result<Edited> {
    let (saved, mut edited) = (Saved::read(path)?, Edited::of(path));
    let mut json = parse(&saved)?;
    let before = json.text().to_owned();
    edit(&mut json, &mut edited).with_context(|| saved.left_alone())?;
    if json.text() != before {
        edited.changes.extend(saved.change_to(json.text(), true));
    }
    Ok(edited)
}

fn parse(saved: &Saved) -> Result<JsonText> {
    let text = if saved.text().trim().is_empty() { "{}\n" } else { saved.text() };
    JsonText::parse(text).with_context(|| saved.left_alone())
}

fn names(json: &JsonText) -> Vec<String> {
    let runtimes = json.get(&[RUNTIMES]).and_then(Value::as_object);
    runtimes.into_iter().flat_map(|runtimes| runtimes.keys().cloned()).collect()
}

fn program<'a>(json: &'a JsonText, name: &str) -> Option<&'a str> {
    json.get(&[RUNTIMES, name, "path"])?.as_str()
}
