//! The driver's kernel modules: their version, their device numbers, and loading them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::sys::child;
use rungpu_linux::{file, user};

use super::libraries;
use crate::config::Config;
use crate::version::Version;

pub const PROC: &str = "/proc/driver/nvidia";

/// The version of the `nvidia` module, which is loaded if need be.
pub fn version(config: &Config) -> Result<Version> {
    let path = format!("{PROC}/version");
    let read = || fs::read_to_string(&path);
    let text = match read() {
        // gVisor stands in for the module, and shows only its parameters. NVML checks the match.
        Err(_) if !Path::new(&path).exists() && Path::new(PROC).join("params").exists() => {
            return libraries::installed_version(config);
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            if let Err(why) = load(config, "nvidia") {
                bail!(
                    "the NVIDIA driver is not loaded ({path} is missing; {why:#}); install the \
                     driver, or run `modprobe nvidia` as root"
                );
            }
            read()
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

/// Runs the `modprobe` of the driver root, which is where the driver's modules are.
pub(super) fn load(config: &Config, module: &str) -> Result<()> {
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
        let output = file::program("modprobe").arg(module).stdin(stdin).stdout(stdout).output();
        let output = output.context("cannot run modprobe")?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", said.lines().last().unwrap_or("modprobe failed"));
        Ok(())
    })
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
        #![proptest_config(crate::seeded())]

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
