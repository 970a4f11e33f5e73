//! Telling systemd about devices. It writes a unit's filter anew from its own list at each
//! `daemon-reload`, and whenever a property of the unit changes.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::linux::device_filter::DeviceNumber;
use crate::linux::file::STANDARD_PATH;
use crate::linux::user;

/// Does nothing unless `cgroup` is that of a scope whose devices systemd restricts.
pub fn allow(cgroup: &Path, devices: &[DeviceNumber]) -> Result<()> {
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
    let allowed: Vec<String> =
        devices.iter().map(|number| format!("DeviceAllow=/dev/char/{number} rwm")).collect();
    let arguments = ["set-property", "--runtime", "--", unit]
        .into_iter()
        .chain(allowed.iter().map(String::as_str));
    systemctl(&arguments.collect::<Vec<_>>()).map(drop)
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
