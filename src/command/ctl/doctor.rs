//! `rungpuctl doctor`: what keeps containers from their GPUs here, and how to mend it.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::command::load_host;
use crate::config::{Config, Loaded};
use crate::engine::Engine;
use crate::format::text::OneLine;
use crate::host::nodes::Nodes;
use crate::host::{Host, Refresh, kernel};
use crate::lease::{self, Ledger, State};
use crate::oci::{cdi, runtime};
use crate::plan::{self};
use crate::request::{Capabilities, Request};
use crate::user;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    level: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &str, message: impl ToString) {
        self.0.push(Finding {
            check: check.into(),
            level: "ok",
            message: message.to_string(),
            fix: None,
        });
    }

    fn add(
        &mut self,
        check: &str,
        level: &'static str,
        message: impl std::fmt::Display,
        fix: impl ToString,
    ) {
        self.0.push(Finding {
            check: check.into(),
            level,
            message: format!("{message:#}"),
            fix: Some(fix.to_string()),
        });
    }

    /// Says that all is well, unless something has been found.
    fn otherwise(&mut self, check: &str, message: impl ToString) {
        if !self.0.iter().any(|finding| finding.check == check) {
            self.ok(check, message);
        }
    }
}

/// It changes nothing, and fails if anything would stop a GPU container.
pub fn run(args: &Args, loaded: &Loaded) -> Result<ExitCode> {
    let config = &loaded.lenient().without_loading();
    let mut found = Findings::default();
    settings(&mut found, loaded);
    match runtime::find(&config.runtimes) {
        Ok(path) => found.ok("runtime", path.display()),
        Err(error) => found.add("runtime", "error", error, "apt install runc"),
    }
    cgroups(&mut found);
    let host = driver(&mut found, config);
    if let Some(host) = &host {
        devices(&mut found, host, config)?;
    }
    engines(&mut found);
    specs(&mut found, host.as_ref());
    ledger(&mut found);

    if args.json {
        super::print_json(&serde_json::json!({"findings": found.0}))?;
    } else {
        let line = |finding: &Finding| {
            let fix = finding.fix.as_ref().map(|fix| format!("{:21}fix: {}\n", "", OneLine(fix)));
            format!(
                "{:9}{:12}{}\n{}",
                finding.level,
                finding.check,
                OneLine(&finding.message),
                fix.unwrap_or_default()
            )
        };
        super::print(&found.0.iter().map(line).collect::<String>())?;
    }
    Ok(ExitCode::from(u8::from(found.0.iter().any(|finding| finding.level == "error"))))
}

fn settings(found: &mut Findings, loaded: &Loaded) {
    let edit = |path: &Option<std::path::PathBuf>| {
        format!("sudoedit {}", path.as_deref().unwrap_or(Path::new("")).display())
    };
    if let Some((path, error)) = loaded.error() {
        found.add("config", "error", error, edit(&Some(path.to_owned())));
    }
    loaded
        .warnings()
        .for_each(|warning| found.add("config", "warning", warning, edit(&loaded.nvidia_path)));
    let files = Vec::from_iter(
        loaded.path.iter().chain(&loaded.nvidia_path).map(|path| path.display().to_string()),
    );
    found.otherwise(
        "config",
        if files.is_empty() { "the defaults".into() } else { files.join(" over ") },
    );
}

fn cgroups(found: &mut Findings) {
    let is = |path, magic| rustix::fs::statfs(path).is_ok_and(|fs| fs.f_type == magic);
    if is("/sys/fs/cgroup", libc::CGROUP2_SUPER_MAGIC) {
        found.ok("cgroups", "v2");
    } else if is("/sys/fs/cgroup/devices", libc::CGROUP_SUPER_MAGIC) {
        found.ok("cgroups", "v1");
    } else {
        let message =
            "no cgroup that filters devices is mounted, so containers cannot be kept from GPUs";
        found.add("cgroups", "error", message, "mount -t cgroup2 none /sys/fs/cgroup");
    }
}

fn driver(found: &mut Findings, config: &Config) -> Option<Host> {
    match kernel::module_version(config) {
        Ok(version) => found.ok("module", version),
        Err(_) => {
            let why = kernel::refuse_other_platforms()
                .err()
                .map_or("the nvidia module is not loaded".into(), |error| error.to_string());
            found.add("module", "error", why, "modprobe nvidia");
            return None;
        }
    }
    match load_host(config, Refresh::Always) {
        Ok(host) => {
            found.ok("libraries", format!("{} of version {}", host.libraries.len(), host.driver));
            Some(host)
        }
        Err(error) => {
            let fix =
                error.downcast_ref::<crate::host::Mismatch>().map_or("nvidia-smi", |_| "reboot");
            found.add("libraries", "error", error, fix);
            None
        }
    }
}

fn devices(found: &mut Findings, host: &Host, config: &Config) -> Result<()> {
    for gpu in &host.lost {
        found.add(
            "gpus",
            "error",
            format!("GPU {} is lost: {}", gpu.index, gpu.reason),
            format!("nvidia-smi --gpu-reset -i {} || reboot", gpu.index),
        );
    }
    if host.gpus.is_empty() && host.lost.is_empty() {
        found.add("gpus", "error", "the driver finds no GPU", "lspci -k -d 10de:");
    }
    found.otherwise("gpus", format!("{} answer", host.gpus.len()));
    let usual =
        Request { capabilities: Capabilities::DEFAULT, ..Request::for_everything(&config.policy)? };
    let whole = Vec::from_iter(host.gpus.iter().map(|gpu| gpu.whole()));
    match Nodes::preview(&plan::needs(&usual, &whole), config) {
        Ok(nodes) if nodes.missing.is_empty() => found.ok("nodes", "all are there"),
        Ok(nodes) => {
            let message = format!(
                "missing or stale, which stops rootless containers: {}",
                nodes.missing.join(", ")
            );
            found.add("nodes", "warning", message, "rungpuctl warm");
        }
        Err(error) => found.add("nodes", "error", error, "modprobe nvidia-uvm && rungpuctl warm"),
    }
    Ok(())
}

fn engines(found: &mut Findings) {
    for engine in Engine::value_variants().iter().filter(|engine| engine.is_installed()) {
        let (name, path) = (format!("{engine:?}").to_lowercase(), engine.config_path());
        let register = format!("rungpuctl register {name}");
        match engine.registered_programs(&path) {
            Err(error) => found.add(&name, "error", error, format!("sudoedit {}", path.display())),
            Ok(programs) if programs.is_empty() => found.add(
                &name,
                "warning",
                format!("rungpu is not in {}", path.display()),
                register,
            ),
            Ok(programs) => {
                match programs.iter().find(|program| runtime::find(&[program.to_string()]).is_err())
                {
                    Some(gone) => found.add(
                        &name,
                        "error",
                        format!("{} names {gone}, which is gone", path.display()),
                        format!("rungpuctl unregister {name} && {register}"),
                    ),
                    None => found.ok(&name, format!("registered in {}", path.display())),
                }
            }
        }
    }
}

fn specs(found: &mut Findings, host: Option<&Host>) {
    let mut count = 0;
    for (path, spec) in cdi::installed() {
        let path = path.display();
        let spec = match spec {
            Ok(spec) if spec.kind == cdi::KIND => spec,
            Ok(_) => continue,
            Err(error) => {
                found.add(
                    "cdi",
                    "warning",
                    format!("{path} cannot be read: {error}"),
                    format!("rm {path}"),
                );
                continue;
            }
        };
        count += 1;
        let gone = spec
            .host_paths()
            .find(|file| !file.exists())
            .map(|file| format!("{} is gone", file.display()));
        let is_right = |device: &&cdi::Device| {
            let listed = |node: String| {
                device.container_edits.device_nodes.iter().any(|n| n.path == Path::new(&node))
            };
            let by_name = |host: &Host| {
                host.devices().any(|d| {
                    [&d.to_string(), d.uuid()].contains(&&*device.name) && listed(d.gpu.node())
                })
            };
            !device.name.contains('-') || host.is_none_or(by_name)
        };
        let moved = spec
            .devices
            .iter()
            .find(|device| !is_right(device))
            .map(|device| format!("{} has moved or is gone", device.name));
        if let Some(why) = gone.or(moved) {
            found.add(
                "cdi",
                "error",
                format!("{path} is stale: {why}"),
                format!("rungpuctl cdi --output {path}"),
            );
        }
    }
    found.otherwise("cdi", format!("{count} specs of {}", cdi::KIND));
}

fn ledger(found: &mut Findings) {
    if rustix::fs::statvfs(user::RUN_DIR)
        .or_else(|_| rustix::fs::statvfs("/run"))
        .is_ok_and(|fs| fs.f_blocks > 0 && fs.f_bavail == 0)
    {
        found.add("ledger", "error", "/run is full, so no lease can be recorded", "du -xsh /run/*");
    }
    let entries = Ledger::open_to_read().and_then(|ledger| lease::everyone(&ledger));
    let entries = entries
        .inspect_err(|error| found.add("ledger", "error", error, "rm -r /run/rungpu/leases"))
        .unwrap_or_default();
    for entry in &entries {
        match entry.state {
            State::Damaged => found.add(
                "ledger",
                "error",
                "a damaged record keeps its GPUs back",
                format!("rm {}", entry.path()),
            ),
            State::Stuck(_) => found.add(
                "ledger",
                "warning",
                format!("{} has not ended, and keeps its GPUs", entry.label()),
                "ps -eo pid,stat,wchan,cmd | awk '$2 ~ /D/'",
            ),
            _ => {}
        }
    }
    found.otherwise("ledger", format!("{} leases and waiters", entries.len()));
}
