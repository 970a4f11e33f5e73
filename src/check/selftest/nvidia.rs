//! The self-test on NVIDIA's GPUs, which runs a CUDA kernel on the host and in containers.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::elf::Abi;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::driver::{DriverFile, Host};
use rungpu_runtime::gpu::Device;
use rungpu_runtime::select;
use rungpu_runtime::start::Caller;
use tempfile::TempDir;

use super::probe::{self, Check};
use super::{Container, Probe, Skip, Trial, free_or_shared, need};

/// The checks that a hang has spoilt. What hangs on the host would hang in each container too, and
/// keep the reader waiting.
struct Hung(&'static [Check]);

impl Hung {
    const NOTHING: Self = Self(&[]);
    const KERNEL: Self = Self(&[Check::Kernel]);
    const DRIVER: Self = Self(&[Check::Load, Check::Smi, Check::Kernel]);

    fn allows(&self, check: Check) -> Result<()> {
        ensure!(!self.0.contains(&check), Skip("the driver did not answer on the host".into()));
        Ok(())
    }

    fn remove_from(&self, checks: &[Check]) -> Vec<Check> {
        checks.iter().copied().filter(|check| !self.0.contains(check)).collect()
    }
}

pub fn run(trial: &mut Trial) {
    let hung = on_the_host(trial);
    let checks = hung.remove_from(&[Check::Load, Check::Smi, Check::Open, Check::Kernel]);
    trial.in_containers(&checks, |steps, way, container| {
        let driver = hung.allows(Check::Load).and(need(container)).and_then(driver_loads);
        let driver = steps.take(&format!("{way} driver"), driver);
        steps.check(&format!("{way} nvidia-smi"), || {
            hung.allows(Check::Smi)?;
            smi_sees_its_own(need(container)?)
        });
        steps.check(&format!("{way} isolation"), || need(container)?.no_other_opens());
        steps.check(&format!("{way} kernel"), || {
            hung.allows(Check::Kernel)?;
            kernel_ran(&need(&driver)?.probe)
        });
    });
    let checks = hung.remove_from(&[Check::Nodes, Check::Load, Check::Kernel]);
    let success = if checks.contains(&Check::Kernel) {
        "a confined container opens its GPU, and computes on it"
    } else {
        "a confined container opens its GPU"
    };
    trial.under_selinux(&checks, success);
}

fn on_the_host(trial: &mut Trial) -> Hung {
    let Trial { host, loaded, .. } = *trial;
    let compared = need(host).and_then(|host| compare_with_smi(host, loaded));
    let mut hung = Hung::NOTHING;
    if compared.as_ref().is_err_and(probe::is_hang) {
        hung = Hung::DRIVER;
    }
    trial.steps.check("host nvidia-smi", || compared);
    trial.steps.check("host kernel", || {
        hung.allows(Check::Kernel)?;
        let (probe, place) = probe_a_gpu(need(host)?, loaded)?;
        if probe.has_hung(Check::Load) {
            hung = Hung::DRIVER;
        } else if probe.has_hung(Check::Kernel) {
            hung = Hung::KERNEL;
        }
        Ok(format!("{} {place}", kernel_ran(&probe)?))
    });
    hung
}

fn compare_with_smi(host: &Host, loaded: &Loaded) -> Result<String> {
    if let Some(gpu) = host.lost().next() {
        bail!("{gpu}");
    }
    let smi = smi(host)?;
    let links = driver_links(host)?;
    let mut command = Command::new(&smi.path);
    command.env("LD_LIBRARY_PATH", links.path());
    let listed = probe::listed_by_smi(&mut command, loaded.lenient().nvml_timeout)?;
    expect_listed(&listed, host.devices())?;
    Ok("it lists the same GPUs as rungpu".into())
}

fn smi(host: &Host) -> Result<&DriverFile> {
    let smi = host.files.iter().find(|file| file.name.ends_with("nvidia-smi"));
    Ok(smi.ok_or(Skip("nvidia-smi is not installed".into()))?)
}

/// Runs the kernel on the host, and says where.
fn probe_a_gpu(host: &Host, loaded: &Loaded) -> Result<(Probe, String)> {
    // Whoever may not record a lease can still use a free GPU, as their containers can.
    let (_, taken) = free_or_shared(host, Caller::command, loaded)
        .or_else(|_| free_or_shared(host, Caller::preview, loaded))?;
    let gpu = *select::by_uuids(&taken.uuids, host)?.first().context("no GPU was granted")?;
    let note = if taken.lease.is_some() { "" } else { ", without a lease" };
    let probe = probe_on_host(host, &gpu, loaded);
    if let Some(lease) = taken.lease {
        lease.release();
    }
    Ok((probe?, format!("on GPU {gpu}{note}")))
}

fn driver_loads<'c, 'a>(container: &'c Container<'a>) -> Result<(&'c Container<'a>, String)> {
    container.probe.found(Check::Load)?;
    Ok((container, "libcuda loads, and cuInit succeeds".into()))
}

fn smi_sees_its_own(Container { probe, gpu, host, .. }: &Container) -> Result<String> {
    if host.shares_nodes {
        let listed = smi(host).and(probe.found(Check::Smi))?;
        ensure!(listed.contains(&gpu.gpu.uuid), "nvidia-smi -L: it lists only {listed:?}");
        return Ok(format!("it lists GPU {gpu}"));
    }
    expect_listed(probe.found(Check::Smi)?, [gpu.gpu.whole(), *gpu].into_iter())?;
    Ok(format!("it lists GPU {gpu} and no other"))
}

fn kernel_ran(probe: &Probe) -> Result<String> {
    Ok(format!("a PTX kernel computed {} numbers correctly", probe.found(Check::Kernel)?.concat()))
}

fn expect_listed<'a>(listed: &[String], devices: impl Iterator<Item = Device<'a>>) -> Result<()> {
    let listed = BTreeSet::from_iter(listed.iter().map(String::as_str));
    let expected = BTreeSet::from_iter(devices.map(|device| device.uuid()));
    ensure!(listed == expected, "nvidia-smi -L: it lists {listed:?}, but should list {expected:?}");
    Ok(())
}

fn probe_on_host(host: &Host, gpu: &Device, loaded: &Loaded) -> Result<Probe> {
    let links = driver_links(host)?;
    let dir = links.path().to_owned();
    let variables =
        [("CUDA_VISIBLE_DEVICES", OsStr::new(gpu.uuid())), ("LD_LIBRARY_PATH", dir.as_os_str())];
    Probe::on_host(loaded, &[Check::Load, Check::Kernel], &variables, links)
}

/// A directory in which the loader finds the driver, wherever the host keeps that.
fn driver_links(host: &Host) -> Result<TempDir> {
    let dir = TempDir::with_prefix("rungpu-selftest-")?;
    for library in host.libraries.iter().filter(|library| library.abi == Abi::NATIVE) {
        std::os::unix::fs::symlink(&library.path, dir.path().join(&library.soname))?;
    }
    Ok(dir)
}
