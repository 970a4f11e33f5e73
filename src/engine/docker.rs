//! Docker's `daemon.json`.

use anyhow::{Context, Result, ensure};
use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde_json::Value;

use super::{Edited, Registration, is_like_runc};

const DEFAULT: &str = "default-runtime";
/// In our own entry. JSON has no comments, and dockerd ignores what it does not know there.
const PREVIOUS: &str = "previous-default";

pub fn register(text: &str, registration: &Registration) -> Result<Edited> {
    let ours = registration.name;
    let (settings, file, root) = parse(text)?;
    let default = settings.get(DEFAULT).and_then(Value::as_str);
    let runtimes = root.object_value_or_set("runtimes");
    if runtimes.get(ours).is_none() {
        let theirs = default.and_then(|name| settings.get("runtimes")?.get(name));
        let theirs = theirs.and_then(|entry| Some((entry.get("path")?.as_str()?, entry)));
        let theirs = theirs.filter(|(path, _)| is_like_runc(path));
        let path = (registration.shim_over)(theirs.map_or("runc", |(path, _)| path));
        let mut entry = vec![("path".to_owned(), CstInputValue::String(path))];
        if let Some(Value::Array(arguments)) =
            theirs.and_then(|(_, entry)| entry.get("runtimeArgs"))
        {
            let arguments = arguments.iter().filter_map(Value::as_str).map(CstInputValue::from);
            entry.push(("runtimeArgs".into(), CstInputValue::Array(arguments.collect())));
        }
        runtimes.append(ours, CstInputValue::Object(entry));
    }
    if registration.as_default && default != Some(ours) {
        if let Some(previous) = default {
            set(&runtimes.object_value_or_set(ours), PREVIOUS, previous);
        }
        set(&root, DEFAULT, ours);
    }
    Ok(Edited { text: file.to_string(), notes: Vec::new() })
}

pub fn unregister(text: &str, ours: &str) -> Result<String> {
    let (settings, file, root) = parse(text)?;
    let Some(entry) = settings.get("runtimes").and_then(|runtimes| runtimes.get(ours)) else {
        return Ok(text.to_owned());
    };
    let remove =
        |object: &CstObject, key| object.get(key).into_iter().for_each(|entry| entry.remove());
    if settings.get(DEFAULT).is_some_and(|default| default == ours) {
        match entry.get(PREVIOUS).and_then(Value::as_str) {
            Some(previous) => set(&root, DEFAULT, previous),
            None => remove(&root, DEFAULT),
        }
    }
    match root.object_value("runtimes") {
        Some(runtimes) if runtimes.properties().len() > 1 => remove(&runtimes, ours),
        _ => remove(&root, "runtimes"),
    }
    Ok(file.to_string())
}

/// As values to read, and as a tree that keeps the layout to edit. The second parser alone would
/// take comments, which dockerd does not.
fn parse(text: &str) -> Result<(Value, CstRootNode, CstObject)> {
    let text = if text.trim().is_empty() { "{}\n" } else { text };
    let settings: Value = serde_json::from_str(text).context("it is not valid JSON")?;
    let runtimes = settings.get("runtimes");
    ensure!(runtimes.is_none_or(|r| r.is_object() || r.is_null()), "`runtimes` is not an object");
    let file = CstRootNode::parse(text, &ParseOptions::default())?;
    let root = file.object_value().context("it is not a JSON object")?;
    Ok((settings, file, root))
}

fn set(object: &CstObject, key: &str, value: &str) {
    match object.get(key) {
        Some(entry) => entry.set_value(value.into()),
        None => drop(object.append(key, value.into())),
    }
}
