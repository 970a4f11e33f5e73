//! The probe in a container that SELinux confines, as it does those of Podman and CRI-O.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use rungpu_runtime::config::Loaded;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::oci::bundle::SPEC_NAME;
use serde_json::{Value, json};

use super::probe::{Check, Findings};
use super::running::{self, Asking, PROGRAM, Through};
use crate::check::selinux::{self, ContainerLabels};

/// Where the probe leaves its findings, since not every policy lets it write to our pipe.
const FINDINGS: &str = "findings";

/// Runs the container to its end. Fails unless it passes all of `checks`.
pub fn run(
    vendor: Vendor,
    through: Through,
    asking: &Asking,
    loaded: &Loaded,
    labels: &ContainerLabels,
    checks: &[Check],
) -> Result<()> {
    // A container may be started only from a program with its label, so it gets a copy of ours.
    // Hardened hosts execute nothing in /tmp.
    let dir = tempfile::TempDir::with_prefix_in("rungpu-selftest-", "/var/lib")?;
    let rootfs = dir.path().join("rootfs");
    fs::create_dir(&rootfs)?;
    selinux::set_label(&rootfs, &labels.file).context("cannot label the container's root")?;
    fs::copy(std::env::current_exe()?, rootfs.join(PROGRAM.trim_start_matches('/')))?;

    let mut args = vec![PROGRAM.to_owned()];
    args.extend(running::arguments(checks, loaded));
    args.push(format!("--output=/{FINDINGS}"));
    let mut spec = running::spec(vendor, through, asking, loaded, args)?;
    if let Some(mounts) = spec.get_mut("mounts").and_then(Value::as_array_mut) {
        mounts.retain(|mount| mount.get("destination").is_none_or(|path| path != PROGRAM));
    }
    for (section, key, label) in
        [("process", "selinuxLabel", &labels.process), ("linux", "mountLabel", &labels.file)]
    {
        let section = spec.get_mut(section).and_then(Value::as_object_mut);
        section.context("the test's own spec is incomplete")?.insert(key.into(), json!(label));
    }
    fs::write(dir.path().join(SPEC_NAME), spec.to_string())?;

    let output = running::run_command(through, loaded, dir.path())?.stdin(Stdio::null()).output();
    let output = output.context("cannot run the runtime")?;
    let Ok(findings) = fs::read(rootfs.join(FINDINGS)) else {
        let said = String::from_utf8_lossy(&output.stderr);
        let reason = said.lines().last().unwrap_or("it gave no reason");
        bail!("the container ended with {}: {reason}", output.status);
    };
    for finding in serde_json::from_slice::<Findings>(&findings)?.into_values() {
        finding?;
    }
    Ok(())
}
