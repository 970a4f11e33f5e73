//! `rungpuctl report`: one text about this host, to paste into a bug report.

mod redact;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rungpu_linux::device_filter::DeviceNumber;
use rungpu_linux::file;
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::driver::Host;
use rungpu_runtime::makes;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::start::failures;
use rungpu_runtime::text::OneLine;

use super::doctor;
use crate::table::Table;

/// A broken host is what it is for, so a part that cannot be read says so and the rest goes on.
pub fn compose(loaded: &Loaded, list_driver: impl Fn(&Host) -> String) -> Result<String> {
    let (findings, hosts) = doctor::examine(loaded);
    let mut drivers = Vec::from_iter(hosts.iter().map(list_driver)).join("\n");
    if hosts.is_empty() {
        drivers = "The driver does not answer.\n".into();
    }
    let sections = [
        ("Versions", versions(loaded)),
        ("Config", config(loaded)),
        ("Doctor", findings.to_string()),
        ("GPUs and driver files", drivers),
        ("Device nodes", nodes(loaded.lenient())?),
        ("Recent failures", recent_failures()),
    ];
    let text = sections.map(|(title, body)| match body.as_str() {
        "" => format!("## {title}\n\nNone.\n"),
        _ => format!("## {title}\n\n{body}"),
    });
    redact::redact(&text.join("\n"), &redact::Names::of_this_host())
}

fn versions(loaded: &Loaded) -> String {
    let kernel = rustix::system::uname();
    let [release, machine] = [kernel.release(), kernel.machine()].map(|s| s.to_string_lossy());
    let system = read("/etc/os-release");
    let system = system.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let runtime = runtime::find(&loaded.lenient().runtimes).ok();
    let runtime = runtime.and_then(|path| Command::new(path).arg("--version").output().ok());
    let runtime = runtime.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    let lines = [
        ("rungpu", env!("CARGO_PKG_VERSION")),
        ("system", system.unwrap_or_default().trim_matches('"')),
        ("kernel", &format!("{release} {machine}")),
        ("runtime", &runtime.unwrap_or_default()),
        ("module", &read(makes::first(loaded.lenient()).names().version_file)),
        ("run as", if rungpu_linux::user::is_rootless() { "an ordinary user" } else { "root" }),
    ];
    let line = |(name, text): (&str, &str)| {
        format!("{name:9}{}\n", OneLine(text.lines().next().unwrap_or("not found")))
    };
    lines.map(line).concat()
}

/// Comments are left out: they are most of the packaged file, and may be anybody's notes.
fn config(loaded: &Loaded) -> String {
    let mut shown = String::new();
    for path in loaded.path.iter().chain(&loaded.nvidia_path) {
        shown += &format!("{}:\n", path.display());
        for line in read(path).lines().map(str::trim) {
            if !line.is_empty() && !line.starts_with('#') {
                shown += &format!("    {}\n", OneLine(line));
            }
        }
    }
    shown
}

fn nodes(config: &Config) -> Result<String> {
    let mut table = Table::new(["NODE", "NUMBER", "MODE", "UID", "GID"]);
    let mut roots = vec![Path::new("/"), &config.driver_root];
    roots.dedup();
    let mut patterns: Vec<&str> = Vec::new();
    for pattern in makes::served(config).iter().flat_map(|vendor| vendor.names().node_patterns) {
        if !patterns.contains(pattern) {
            patterns.push(pattern);
        }
    }
    for root in roots {
        let dev = glob::Pattern::escape(&root.join("dev").to_string_lossy());
        for names in &patterns {
            for path in glob::glob(&format!("{dev}/{names}"))?.flatten() {
                let Some(node) = path.metadata().ok().filter(|node| !node.is_dir()) else {
                    continue;
                };
                let (number, mode) =
                    (DeviceNumber::of(&node), format!("{:03o}", node.mode() & 0o777));
                table.row([&path.display(), &number, &mode, &node.uid(), &node.gid()]);
            }
        }
    }
    Ok(table.render())
}

fn recent_failures() -> String {
    let lines = failures::recent().into_iter().map(|failure| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(failure.time.min(u32::MAX.into()));
        let (time, command) = (humantime::format_rfc3339_seconds(time), failure.command.join(" "));
        format!("{time} {}\n    {}\n", OneLine(&command), OneLine(&failure.message))
    });
    lines.collect()
}

fn read(path: impl AsRef<Path>) -> String {
    file::read_text(path, 256 << 10).unwrap_or_default()
}
