//! Telling systemd about devices. It writes a unit's filter anew from its own list at each
//! `daemon-reload`, and whenever a property of the unit changes.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::cgroup::Change;
use crate::linux::device_filter::DeviceNumber;
use crate::linux::{file, user};
use crate::text;

/// Does nothing unless `cgroup` is that of a scope whose devices systemd restricts.
pub fn change(cgroup: &Path, change: &Change) -> Result<()> {
    let is_managed = Path::new("/run/systemd/system").exists() && !user::is_rootless();
    let unit = cgroup.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    if !is_managed || !unit.ends_with(".scope") {
        return Ok(());
    }
    // Under the default policy, a first allowed device would forbid all others.
    let policy = systemctl(&["show", "--value", "--property=DevicePolicy", "--", unit])?;
    if !matches!(policy.trim(), "strict" | "closed") {
        return Ok(());
    }
    let mut arguments = Vec::from(["set-property", "--runtime", "--", unit].map(String::from));
    if !change.deny.is_empty() {
        // The list can only grow or be emptied, so it is emptied and filled again in one call.
        let old = systemctl(&["show", "--property=DeviceAllow", "--", unit])?;
        let stays = |line: &&str| number_in(line).is_none_or(|it| !change.deny.contains(&it));
        arguments.push("DeviceAllow=".into());
        arguments.extend(old.lines().filter(stays).map(String::from));
    }
    arguments.extend(change.allow.iter().map(|it| format!("DeviceAllow=/dev/char/{it} rwm")));
    systemctl(&arguments).map(drop)
}

/// The device in `DeviceAllow=/dev/char/195:0 rw`, or in such a line with the path of a node.
fn number_in(line: &str) -> Option<DeviceNumber> {
    let path = line.strip_prefix("DeviceAllow=")?.split(' ').next()?;
    Some(match path.strip_prefix("/dev/char/").and_then(|rest| rest.split_once(':')) {
        Some((a, b)) => DeviceNumber { major: text::number(a)?, minor: text::number(b)? },
        None => DeviceNumber::of(&Path::new(path).metadata().ok()?),
    })
}

fn systemctl(arguments: &[impl AsRef<OsStr>]) -> Result<String> {
    let output =
        file::program("systemctl").args(arguments).output().context("cannot run systemctl")?;
    ensure!(output.status.success(), "systemctl: {}", text::decode(&output.stderr).trim());
    Ok(text::decode(&output.stdout).into_owned())
}
