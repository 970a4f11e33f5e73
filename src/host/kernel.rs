//! What the kernel says of itself and of the driver's modules, and loading those.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Access;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Minor, libraries};
use crate::config::Config;
use crate::file::{self, STANDARD_PATH};
use crate::format::bus_id::BusId;
use crate::format::text;
use crate::format::version::Version;
use crate::sys::child;
use crate::user;

pub const PROC: &str = "/proc/driver/nvidia";
pub const CGROUPS: &str = "/sys/fs/cgroup";
pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The version of the `nvidia` module, which is loaded if need be.
pub fn module_version(config: &Config) -> Result<Version> {
    let path = format!("{PROC}/version");
    let text = match fs::read_to_string(&path) {
        // gVisor stands in for the module, and shows only its parameters. NVML checks the match.
        Err(_) if !Path::new(&path).exists() && Path::new(PROC).join("params").exists() => {
            return libraries::installed_version(&config.driver_root);
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            refuse_other_platforms()?;
            if let Err(why) = load_module(config, "nvidia") {
                bail!(
                    "the NVIDIA driver is not loaded ({path} is missing; {why:#}); install the \
                     driver, or run `modprobe nvidia` as root"
                );
            }
            fs::read_to_string(&path)
        }
        text => text,
    };
    let text = text.with_context(|| format!("cannot read {path}"))?;
    parse_version(&text).with_context(|| format!("{path} names no version"))
}

/// The open and the proprietary module have the version in different places.
fn parse_version(text: &str) -> Option<Version> {
    let words = text.lines().next()?.split_whitespace();
    words.filter(|word| word.contains('.')).find_map(Version::parse)
}

/// These have a driver of another shape, and would otherwise seem to have none.
pub fn refuse_other_platforms() -> Result<()> {
    let advice = "which rungpu does not support; use NVIDIA's container toolkit here";
    ensure!(!Path::new("/dev/dxg").exists(), "this host is WSL2 (it has /dev/dxg), {advice}");
    let family = fs::read_to_string("/sys/devices/soc0/family").unwrap_or_default();
    let tegra =
        family.to_lowercase().starts_with("tegra") || Path::new("/etc/nv_tegra_release").exists();
    ensure!(!tegra, "this host is a Jetson (Tegra), {advice}");
    Ok(())
}

/// Runs the `modprobe` of the driver root, which is where the driver's modules are.
pub(super) fn load_module(config: &Config, module: &str) -> Result<()> {
    ensure!(config.load_modules, "load-modules is off");
    ensure!(!user::is_rootless(), "only root can load a module");
    child::run(|| {
        // No descriptor can be opened for this in a root without /dev.
        let null = || fs::File::options().read(true).write(true).open("/dev/null");
        let (stdin, stdout) = (null()?, null()?);
        if config.driver_root != Path::new("/") {
            std::os::unix::fs::chroot(&config.driver_root)
                .context("cannot enter the driver root")?;
        }
        let output = Command::new("modprobe")
            .arg(module)
            .current_dir("/")
            .env_clear()
            .env("PATH", STANDARD_PATH)
            .stdin(stdin)
            .stdout(stdout)
            .stderr(Stdio::piped())
            .output()
            .context("cannot run modprobe")?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", said.lines().last().unwrap_or("modprobe failed"));
        Ok(())
    })
}

/// A GPU as the module lists it.
#[derive(Default, Deserialize, Serialize)]
pub struct Listed {
    pub bus_id: BusId,
    pub model: String,
    /// The module does not know it before the GPU has first been opened.
    pub uuid: Option<String>,
    pub minor: Option<Minor>,
    /// Whether this process may not open it.
    pub is_forbidden: bool,
}

/// The GPUs that the module drives. Listing them touches none.
pub fn bus_ids() -> Vec<BusId> {
    file::names(format!("{PROC}/gpus")).iter().filter_map(|name| BusId::parse(name)).collect()
}

/// What the module says of these GPUs, apart from those that the admin has excluded.
///
/// It takes a GPU's lock to answer, so a hung GPU hangs the reader. After `limit` we make do with
/// the bus ids.
pub fn describe(bus_ids: &[BusId], limit: Duration) -> Vec<Listed> {
    if bus_ids.is_empty() {
        return Vec::new();
    }
    let read_all = || Ok(bus_ids.iter().copied().filter_map(read_information).collect());
    child::run_isolated(limit, read_all).ok().flatten().unwrap_or_else(|| {
        log::warn!(
            "{PROC}/gpus/*/information did not answer in time; look for a hung GPU in `dmesg`"
        );
        bus_ids.iter().map(|&bus_id| Listed { bus_id, ..Listed::default() }).collect()
    })
}

fn read_information(bus_id: BusId) -> Option<Listed> {
    let text = fs::read_to_string(format!("{PROC}/gpus/{bus_id}/information")).unwrap_or_default();
    let field = |key| text::field(&text, key);
    let minor = field("Device Minor").and_then(text::number).map(Minor);
    (field("GPU Excluded") != Some("Yes")).then(|| Listed {
        bus_id,
        model: field("Model").unwrap_or_default().into(),
        uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')).map(str::to_owned),
        is_forbidden: minor.is_some_and(is_forbidden),
        minor,
    })
}

/// `access` asks the cgroup as `open` would, but does not start the GPU.
fn is_forbidden(Minor(minor): Minor) -> bool {
    match rustix::fs::access(format!("/dev/nvidia{minor}"), Access::READ_OK | Access::WRITE_OK) {
        // In a container that was given only some of the nodes.
        Err(Errno::NOENT) => Path::new("/dev/nvidiactl").exists(),
        answer => answer.is_err(),
    }
}

/// A GPU that has fallen off the bus reads as all ones. Reading would wake one that is suspended.
pub fn is_off_the_bus(bus_id: BusId) -> bool {
    let start = |name| {
        let mut bytes = [0; 2];
        let file = fs::File::open(format!("{PCI_DEVICES}/{bus_id}/{name}"));
        file.and_then(|mut file| file.read_exact(&mut bytes)).map(|()| bytes).ok()
    };
    // It is "suspended" or "suspending".
    start("power/runtime_status") != Some(*b"su") && start("config") == Some([0xff; 2])
}

pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    ID.trim()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cgroupfs {
    V1,
    V2,
}

impl Cgroupfs {
    /// The one that a directory is on.
    pub fn of(dir: impl AsFd) -> Option<Self> {
        match rustix::fs::fstatfs(dir).ok()?.f_type {
            libc::CGROUP_SUPER_MAGIC => Some(Self::V1),
            libc::CGROUP2_SUPER_MAGIC => Some(Self::V2),
            _ => None,
        }
    }

    /// The one that filters devices here. A hybrid host has both, and filters with v1. The
    /// runtimes tell by what is mounted.
    pub fn filtering() -> Option<Self> {
        let at = |path: &str| Self::of(fs::File::open(path).ok()?);
        at(CGROUPS).filter(|root| *root == Self::V2).or_else(|| at(&format!("{CGROUPS}/devices")))
    }
}

/// The majors of character devices, with their drivers' names.
pub(super) struct Majors(Vec<(u32, String)>);

impl Majors {
    pub fn read() -> Result<Self> {
        let text = match fs::read_to_string("/proc/devices") {
            // gVisor has no such file. Its nodes are then taken as they are.
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text.context("cannot read /proc/devices")?,
        };
        let lines = text.lines().take_while(|line| !line.starts_with("Block"));
        let pairs = lines.filter_map(|line| line.trim().split_once(' '));
        let pairs = pairs.filter_map(|(major, name)| Some((text::number(major)?, name.to_owned())));
        Ok(Self(pairs.collect()))
    }

    /// That of the driver which has one of these names.
    pub fn of(&self, names: &[&str]) -> Option<u32> {
        self.0.iter().find(|(_, name)| names.contains(&name.as_str())).map(|(major, _)| *major)
    }

    pub fn is_taken(&self, major: u32) -> bool {
        self.0.iter().any(|(taken, _)| *taken == major)
    }
}

/// The module's files that a container gets copies of, by name.
pub fn status_files() -> Vec<(&'static str, String)> {
    let read = |name| Some((name, fs::read_to_string(format!("{PROC}/{name}")).ok()?));
    ["params", "registry", "version"].into_iter().filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::format::seeded())]

        #[test]
        fn both_kinds_of_module_give_their_version(version in "[0-9]{3}(\\.[0-9]{2,3}){1,2}") {
            for module in ["x86_64 Kernel Module", "Open Kernel Module for x86_64"] {
                let text = format!(
                    "NVRM version: NVIDIA UNIX {module}  {version}  Tue Mar  5 22:23:56 UTC 2024\n\
                     GCC version:  gcc version 12.2.0 (Debian 12.2.0-14)\n"
                );
                prop_assert_eq!(parse_version(&text).unwrap().to_string(), version.as_str());
            }
        }
    }
}
