//! `rungpuctl status CONTAINER`: what one holder was given.

use anyhow::{Result, bail};

use super::json::{party, with};
use super::{Shown, Status};
use crate::cli::ctl::print_json;
use crate::cli::print;
use crate::driver::Library;
use crate::lease::Entry;
use crate::lease::job::{self, Job};
use crate::linux::mountinfo;
use crate::text::{OneLine, Quoted};

pub fn show(status: &Status, entries: &[Entry], name: &str, as_json: bool) -> Result<()> {
    let named = job::named(entries, name);
    let is_named = |shown: &&Shown| named.iter().any(|job| std::ptr::eq(job.main(), shown.entry));
    let found = Vec::from_iter(status.holders.iter().filter(is_named));
    let [shown @ Shown { entry, .. }] = found.as_slice() else {
        let (count, name) = (found.len(), Quoted(name));
        bail!("{count} holders of GPUs have the name or id {name} (see `rungpuctl status --json`)");
    };
    let files = files(status, entry);
    if as_json {
        return print_json(&with(party(shown), "files", files.into()));
    }
    let (label, state) = (OneLine(entry.label()), shown.state());
    let mut text = format!("{label} is {state}, with the hold {}\n", entry.hold());
    let parts = || named.iter().flat_map(Job::parts);
    let gpus = status.host.devices().filter(|device| parts().any(|part| part.names(device)));
    text.extend(gpus.map(|device| format!("GPU {device}: {} {}\n", device.model(), device.uuid())));
    text.extend(files.iter().map(|path| format!("{}\n", OneLine(path))));
    print(&text)
}

/// The driver's files that are mounted in it now. The driver may have been upgraded since.
fn files(status: &Status, entry: &Entry) -> Vec<String> {
    let container = entry.record().filter(|record| !record.is_run);
    let pid = container.and_then(|record| record.life.pid());

    let is_drivers = |mount: &mountinfo::Mount| {
        let name = mount.root.file_name().unwrap_or_default();
        Library::looks_like_one(name.as_encoded_bytes())
            || status.host.files.iter().any(|file| file.path.file_name() == Some(name))
    };
    let mounts = pid.into_iter().flat_map(mountinfo::of);
    mounts.filter(is_drivers).map(|mount| mount.point.display().to_string()).collect()
}
