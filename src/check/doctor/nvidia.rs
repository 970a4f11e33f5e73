//! What `rungpuctl doctor` checks of NVIDIA's driver, in the order in which a start depends on it.

use rungpu_runtime::config::Config;
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::gpu::{Fault, Gpu, Vendor};
use rungpu_runtime::makes;
use rungpu_runtime::makes::nvidia::libraries::Mismatch;
use rungpu_runtime::makes::nvidia::source::Source;
use rungpu_runtime::makes::nvidia::unusable::Unusable;
use rungpu_runtime::makes::nvidia::{nodes, plan};
use rungpu_runtime::request::{Capabilities, Request};

use super::{Check, Findings};

pub fn examine(found: &mut Findings, config: &Config) -> Option<Host> {
    if !module(found.of("module"), config) {
        return None;
    }
    let host = libraries(found.of("libraries"), config)?;
    gpus(found.of("gpus"), &host);
    nodes(found.of("nodes"), &host, config);
    Some(host)
}

/// Says whether it is loaded.
fn module(mut check: Check, config: &Config) -> bool {
    let source = Source::detect(config);
    match source.as_ref().map_err(|error| error.downcast_ref::<Unusable>()) {
        Ok(source) => check.ok(source),
        Err(Some(unusable)) => check.error(unusable, unusable.command),
        Err(None) => check.error("the nvidia module is not loaded", "modprobe nvidia"),
    }
    source.is_ok()
}

fn libraries(mut check: Check, config: &Config) -> Option<Host> {
    let host = makes::discover(Vendor::Nvidia, config, Refresh::Always);
    match &host {
        Ok(host) => check.ok(format!("{} of version {}", host.libraries.len(), host.driver)),
        Err(error) if error.is::<Mismatch>() => check.error(error, "reboot"),
        Err(error) => check
            .error(error, error.downcast_ref().map_or("nvidia-smi", |it: &Unusable| it.command)),
    }
    host.ok()
}

fn gpus(mut check: Check, host: &Host) {
    for gpu in &host.missing {
        match (&gpu.fault, gpu.bus_id) {
            (Fault::Forbidden, _) if host.gpus.is_empty() => check.error(gpu, "ls -l /dev/nvidia*"),
            (Fault::Forbidden, _) => check.warning(gpu, "ls -l /dev/nvidia*"),
            // nvidia-smi's own indexes shift when a GPU is missing.
            (Fault::Lost(_), Some(id)) => {
                check.error(gpu, format!("nvidia-smi --gpu-reset -i {id}"))
            }
            _ => check.error(gpu, "dmesg | grep NVRM"),
        }
    }
    if host.gpus.is_empty() && host.missing.is_empty() {
        check.error("the driver finds no GPU", "lspci -k -d 10de:");
    }
    if let Some(warning) = host.isolation_warning(1) {
        check.warning(warning, "rungpuctl explain -e RUNGPU_COUNT=1");
    }
    if host.gpus.iter().any(|gpu| gpu.uuid == Gpu::UNKNOWN_UUID) {
        let message = "neither NVML nor libcuda describes the GPU, so CUDA may not work";
        check.warning(message, "rungpuctl selftest");
    }
    check.ok(format!("{} answer", host.gpus.len()));
}

fn nodes(mut check: Check, host: &Host, config: &Config) {
    let usual = Request::for_host(Vendor::Nvidia, Capabilities::DEFAULT);
    let whole = Vec::from_iter(host.gpus.iter().map(Gpu::whole));
    match nodes::preview(&plan::needs(&usual.nvidia, host, &whole), config) {
        Ok(nodes) if nodes.missing.is_empty() => check.ok("all are there"),
        Ok(nodes) => {
            let missing = nodes.missing.join(", ");
            let message = format!("missing or stale, which stops rootless containers: {missing}");
            check.warning(message, "rungpuctl warm");
        }
        Err(error) => check.error(error, "modprobe nvidia-uvm && rungpuctl warm"),
    }
}
