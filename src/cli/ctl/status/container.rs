//! `rungpuctl status CONTAINER`: what one holder was given.

use anyhow::{Result, bail};

use super::json::{party, with};
use super::{Status, holder_state};
use crate::cli::ctl::print_json;
use crate::cli::print;
use crate::driver::Library;
use crate::lease::Entry;
use crate::linux::mountinfo;
use crate::text::{OneLine, Quoted};

pub fn show(status: &Status, name: &str, as_json: bool) -> Result<()> {
    let has_id = |entry: &&Entry| {
        entry.record.iter().flat_map(|record| &record.id).any(|id| id.starts_with(name))
    };
    let mut found: Vec<&Entry> =
        status.holders.iter().filter(|entry| entry.label() == name).collect();
    if found.is_empty() {
        found.extend(status.holders.iter().filter(has_id));
    }
    let [entry] = found.as_slice() else {
        bail!(
            "{} holders of GPUs have the name or id {} (see `rungpuctl status --json`)",
            found.len(),
            Quoted(name)
        );
    };
    let files = files(status, entry);
    if as_json {
        return print_json(&with(party(entry), "files", files.into()));
    }
    let mut text = format!(
        "{} is {}, with the hold {}\n",
        OneLine(entry.label()),
        holder_state(entry),
        entry.hold()
    );
    let gpus = status.host.devices().filter(|device| entry.names(device));
    text.extend(gpus.map(|device| format!("GPU {device}: {} {}\n", device.model(), device.uuid())));
    text.extend(files.iter().map(|path| format!("{}\n", OneLine(path))));
    print(&text)
}

/// The driver's files that are mounted in it now. The driver may have been upgraded since.
fn files(status: &Status, entry: &Entry) -> Vec<String> {
    let container = entry.record.as_ref().ok().filter(|record| !record.is_run);
    let pid = container.and_then(|record| record.life.pid());
    let table = pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/mountinfo")).ok());
    let is_drivers = |mount: &mountinfo::Mount| {
        let name = mount.root.file_name().unwrap_or_default();
        Library::looks_like_one(name.as_encoded_bytes())
            || status.host.files.iter().any(|file| file.path.file_name() == Some(name))
    };
    let mounts = mountinfo::parse(table.as_deref().unwrap_or_default());
    mounts.filter(is_drivers).map(|mount| mount.point.display().to_string()).collect()
}
