//! What the kernel module says of itself, and loading it.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::config::Config;
use crate::file::{self, STANDARD_PATH};
use crate::format::bus_id::BusId;
use crate::format::text;
use crate::format::version::Version;
use crate::sys::child;
use crate::user;

pub const PROC: &str = "/proc/driver/nvidia";
pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The version of the `nvidia` module, which is loaded if need be.
pub fn module_version(config: &Config) -> Result<Version> {
    let path = format!("{PROC}/version");
    let text = match fs::read_to_string(&path) {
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

/// The GPUs that the module drives, with their UUIDs where it knows them.
pub(super) fn gpus() -> Vec<(BusId, Option<String>)> {
    let describe = |name: &String| {
        let text =
            fs::read_to_string(format!("{PROC}/gpus/{name}/information")).unwrap_or_default();
        let uuid = text::field(&text, "GPU UUID").filter(|uuid| !uuid.contains('?'));
        let excluded = text::field(&text, "GPU Excluded") == Some("Yes");
        Some((BusId::parse(name).filter(|_| !excluded)?, uuid.map(str::to_owned)))
    };
    file::names(format!("{PROC}/gpus")).iter().filter_map(describe).collect()
}

pub fn models() -> Vec<String> {
    let model = |name: &String| {
        let text = fs::read_to_string(format!("{PROC}/gpus/{name}/information")).ok()?;
        text::field(&text, "Model").map(str::to_owned)
    };
    file::names(format!("{PROC}/gpus")).iter().filter_map(model).collect()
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
