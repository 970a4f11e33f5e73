//! The template from which k3s writes containerd's config. It is Go's template language and not
//! TOML, so we only add a block at its end.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use toml_edit::Value;

use super::containerd::{CDI_ANNOTATIONS, PLUGINS, RUNC_V2};
use super::{Edited, Registration};

const DIR: &str = "/var/lib/rancher/k3s/agent/etc/containerd";
const BASE: &str = "{{ template \"base\" . }}\n";
const BEGIN: &str = "\n# BEGIN rungpuctl register\n";
const END: &str = "# END rungpuctl register\n";

/// The template that this host's k3s uses, or would.
pub fn template() -> Option<PathBuf> {
    let [v3, v2, generated] = ["config-v3.toml.tmpl", "config.toml.tmpl", "config.toml"]
        .map(|name| Path::new(DIR).join(name));
    let is_v3 = std::fs::read_to_string(generated).ok()?.contains("version = 3");
    Some(if v3.exists() || is_v3 && !v2.exists() { v3 } else { v2 })
}

pub fn is_template(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "tmpl")
}

pub fn register(path: &Path, text: &str, registration: &Registration) -> Result<Edited> {
    let ours = registration.name;
    ensure!(
        !registration.as_default,
        "k3s sets the default itself; register without --default, and start it with \
         `--default-runtime {ours}`"
    );
    if has_runtime(text, ours) {
        return Ok(Edited { text: text.to_owned(), notes: Vec::new() });
    }
    let [v1, v2, v3] = PLUGINS;
    let plugin = match text.contains("[plugins.cri") {
        _ if path.ends_with("config-v3.toml.tmpl") => v3,
        true => v1,
        false => v2,
    };
    let table = format!("plugins.{plugin:?}.containerd.runtimes.{ours}");
    let shim = Value::from((registration.shim_over)("runc"));
    let start = if text.trim().is_empty() { BASE } else { text };
    let text = format!(
        "{start}{BEGIN}[{table}]\n  runtime_type = \"{RUNC_V2}\"\n  container_annotations = \
         [\"{CDI_ANNOTATIONS}\"]\n[{table}.options]\n  BinaryName = {shim}\n  SystemdCgroup = \
         {{{{ .SystemdCgroup }}}}\n{END}"
    );
    Ok(Edited { text, notes: Vec::new() })
}

pub fn unregister(text: &str, ours: &str) -> String {
    let mut blocks = text.match_indices(BEGIN).filter_map(|(start, _)| {
        let (before, rest) = text.split_at(start);
        rest.split_once(END).map(|(block, after)| (before, block, after))
    });
    match blocks.find(|(_, block, _)| has_runtime(block, ours)) {
        Some((BASE, _, "")) => String::new(),
        Some((before, _, after)) => format!("{before}{after}"),
        None => text.to_owned(),
    }
}

fn has_runtime(text: &str, name: &str) -> bool {
    text.contains(&format!("runtimes.{name}]"))
}
