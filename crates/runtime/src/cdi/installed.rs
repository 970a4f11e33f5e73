//! The specs that the host has, and what they say of a device.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rungpu_linux::file;

use super::spec::{Edits, MAX_SIZE, Spec, parse};
use crate::text::Quoted;

const HOOK_STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

pub fn is_spec_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json" || extension == "yaml")
}

/// The host's specs, in rising precedence.
pub fn installed(dirs: &[PathBuf]) -> Vec<(PathBuf, Result<Spec>)> {
    let mut specs = Vec::new();
    for dir in dirs {
        for path in file::names(dir).into_iter().map(|name| dir.join(name)) {
            if is_spec_name(&path) {
                let spec = read(&path);
                specs.push((path, spec));
            }
        }
    }
    specs
}

fn read(path: &Path) -> Result<Spec> {
    parse(&file::read_text(path, MAX_SIZE)?)
}

/// All that the specs in `dirs` say of these devices, each `<kind>=<name>`.
pub fn edits_for(names: &[String], dirs: &[PathBuf]) -> Result<Edits> {
    let mut specs = Vec::new();
    let mut unreadable = String::new();
    for (path, spec) in installed(dirs).into_iter().rev() {
        // Another vendor's broken file must not stop us.
        match spec {
            Ok(spec) => specs.push((path, spec)),
            Err(error) => unreadable += &format!("; {} cannot be read: {error}", path.display()),
        }
    }
    let mut parts: Vec<&Edits> = Vec::new();
    for name in names {
        let mut found =
            specs.iter().filter_map(|(path, spec)| Some((path, spec, spec.device(name)?)));
        let Some((path, spec, device)) = found.next() else {
            bail!("{}{unreadable}", in_no_spec(name, dirs));
        };
        if let Some((other, ..)) = found.find(|(other, ..)| other.parent() == path.parent()) {
            bail!(
                "{} and {} both define the CDI device {}; remove one of them",
                other.display(),
                path.display(),
                Quoted(name)
            );
        }
        for part in [&spec.container_edits, &device.container_edits] {
            if !parts.contains(&part) {
                parts.push(part);
            }
        }
    }
    let mut edits = Edits::default();
    for part in parts {
        edits.extend(part);
    }
    if let Some(hook) = edits.hooks.iter().find(|hook| !HOOK_STAGES.contains(&&*hook.hook_name)) {
        bail!("the CDI spec has a hook for the unknown stage {}", Quoted(&hook.hook_name));
    }
    Ok(edits)
}

fn in_no_spec(name: &str, dirs: &[PathBuf]) -> String {
    let dirs = Vec::from_iter(dirs.iter().map(|dir| dir.to_string_lossy())).join(" or ");
    let advice = if name.contains("nvidia.com/") {
        "write one with `rungpuctl cdi --output /etc/cdi/rungpu.json`"
    } else {
        "it is a device of another vendor, whose tools must write one"
    };
    format!("the CDI device {} is in no spec in {dirs}; {advice}", Quoted(name))
}

/// Whether a sound spec in these directories is of this kind.
pub fn has_kind(kind: &str, dirs: &[PathBuf]) -> bool {
    installed(dirs).iter().flat_map(|(_, spec)| spec).any(|spec| spec.kind == kind)
}
