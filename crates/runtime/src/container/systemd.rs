//! Telling systemd about devices. It writes a unit's filter anew from its own settings at each
//! `daemon-reload`, and whenever a property of the unit changes.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::device_filter::DeviceNumber;
use rungpu_linux::{file, has_systemd, user};

use super::change::Change;
use crate::text;

/// Where systemd keeps the settings of a scope for as long as that lasts, to read them at a reload.
const UNIT_FILES: &str = "/run/systemd/transient";
/// How a value of `BPFProgram` begins if that program filters devices.
const FOR_DEVICES: &str = "device:";

/// A container's unit.
pub struct Scope<'a> {
    name: &'a str,
}

impl<'a> Scope<'a> {
    /// `None` unless `cgroup` is that of a scope of the system's systemd.
    pub fn of(cgroup: &'a Path) -> Option<Self> {
        let name = cgroup.file_name()?.to_str().filter(|name| name.ends_with(".scope"))?;
        let is_managed = has_systemd() && !user::is_rootless();
        is_managed.then_some(Self { name })
    }

    /// The device programs that its next reload will attach from a bpffs. From version 1.23 crun
    /// gives it one of these, and no list of devices.
    pub fn pinned_programs(&self) -> Result<Vec<PathBuf>> {
        let programs = self.programs()?;
        let paths = programs.iter().filter_map(|program| program.strip_prefix(FOR_DEVICES));
        Ok(paths.map(PathBuf::from).collect())
    }

    /// Has its next reload detach those, and not attach them again.
    ///
    /// systemd takes this property only when it makes a unit, so we add to the unit's file. A
    /// drop-in would outlive the unit, and leave the next one of its name without any filter.
    pub fn forget_pinned_programs(&self) -> Result<()> {
        let mut lines = String::from("\n# rungpu has attached the device programs.\n[Scope]\n");
        lines += "BPFProgram=\n";
        for other in self.programs()?.iter().filter(|program| !program.starts_with(FOR_DEVICES)) {
            lines += &format!("BPFProgram={other}\n");
        }
        let path = self.unit_file();
        let append = || File::options().append(true).open(&path)?.write_all(lines.as_bytes());
        append().with_context(|| format!("cannot add to {}", path.display()))
    }

    /// Changes its list of allowed devices, if it goes by one.
    pub fn change_list(&self, change: &Change) -> Result<()> {
        let unit = self.name;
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

    /// The values of `BPFProgram` in its file. An empty one cancels those before it.
    fn programs(&self) -> Result<Vec<String>> {
        let path = self.unit_file();
        let settings = match fs::read_to_string(&path) {
            // The runtime may have made a cgroup of such a name without systemd.
            Err(error) if file::is_absent(&error) => return Ok(Vec::new()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let mut programs = Vec::new();
        for value in settings.lines().filter_map(|line| line.strip_prefix("BPFProgram=")) {
            if value.is_empty() {
                programs.clear();
            } else {
                programs.push(value.to_owned());
            }
        }
        Ok(programs)
    }

    fn unit_file(&self) -> PathBuf {
        Path::new(UNIT_FILES).join(self.name)
    }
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
    ensure!(
        output.status.success(),
        "systemctl: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
