//! Telling systemd about devices. It writes a unit's filter anew from its own list at each
//! `daemon-reload`, and whenever a property of the unit changes.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cgroup::Change;
use crate::linux::device_filter::DeviceNumber;
use crate::linux::file::STANDARD_PATH;
use crate::linux::user;
use crate::text;

/// Does nothing unless `cgroup` is that of a scope whose devices systemd restricts.
pub fn change(cgroup: &Path, change: &Change) -> Result<()> {
    let unit =
        cgroup.file_name().and_then(|name| name.to_str()).filter(|name| name.ends_with(".scope"));
    let Some(unit) =
        unit.filter(|_| Path::new("/run/systemd/system").exists() && !user::is_rootless())
    else {
        return Ok(());
    };
    // Under the default policy, a first allowed device would forbid all others.
    let policy = systemctl(&["show", "--value", "--property=DevicePolicy", "--", unit])?;
    if !matches!(policy.trim(), "strict" | "closed") {
        return Ok(());
    }
    let mut allowed = Vec::from_iter(
        change.allow.iter().map(|number| format!("DeviceAllow=/dev/char/{number} rwm")),
    );
    if !change.deny.is_empty() {
        // The list can only grow or be emptied, so it is emptied and filled again in one call.
        let old = systemctl(&["show", "--property=DeviceAllow", "--", unit])?;
        let kept = old
            .lines()
            .filter(|line| !number_in(line).is_some_and(|number| change.deny.contains(&number)));
        allowed.splice(..0, ["DeviceAllow="].into_iter().chain(kept).map(str::to_owned));
    }
    let arguments = ["set-property", "--runtime", "--", unit]
        .into_iter()
        .chain(allowed.iter().map(String::as_str));
    systemctl(&arguments.collect::<Vec<_>>()).map(drop)
}

/// The device in `DeviceAllow=/dev/char/195:0 rw`, or in such a line with the path of a node.
fn number_in(line: &str) -> Option<DeviceNumber> {
    let path = line.strip_prefix("DeviceAllow=")?.split(' ').next()?;
    let (major, minor) = match path.strip_prefix("/dev/char/").and_then(|rest| rest.split_once(':'))
    {
        Some((major, minor)) => (text::number(major)?, text::number(minor)?),
        None => rustix::fs::stat(path)
            .ok()
            .map(|node| (rustix::fs::major(node.st_rdev), rustix::fs::minor(node.st_rdev)))?,
    };
    Some(DeviceNumber { major, minor })
}

fn systemctl(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("systemctl");
    command
        .args(arguments)
        .current_dir("/")
        .env_clear()
        .env("PATH", STANDARD_PATH)
        .stdin(Stdio::null());
    let output = command.output().context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "systemctl: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
