//! `rungpuctl list`.

use std::path::Path;

use anyhow::Result;
use rungpu_linux::elf::Abi;
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::gpu::MissingGpu;
use rungpu_runtime::makes;
use rungpu_runtime::makes::nvidia::table;
use rungpu_runtime::request::Capabilities;
use rungpu_runtime::version::Version;
use serde_json::{Value, json};

use crate::cli::output::{print, print_json};
use crate::table::{Table, memory};

#[derive(clap::Args)]
pub struct Args {
    /// Also list the driver's files, and the capabilities that get each
    #[arg(long)]
    files: bool,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let parts = makes::discover_each(config, Refresh::Always)?;
    if args.json {
        let driver = |part: &Host| json!({"vendor": part.vendor, "version": part.driver});
        let drivers = parts.iter().map(driver).collect();
        return print_json(&as_json(&makes::joined(parts, config), drivers));
    }
    print(&Vec::from_iter(parts.iter().map(|part| render(part, args.files))).join("\n"))
}

/// One vendor's part of the host.
pub fn render(host: &Host, with_files: bool) -> String {
    if host.libraries.is_empty() {
        return format!("{} driver {}\n\n{}", host.vendor.names().title, host.driver, gpus(host));
    }
    let cuda = host.cuda.as_ref().map_or("unknown", |cuda| cuda.as_str());
    let counts = format!("{} libraries, {} other files", host.libraries.len(), host.files.len());
    let text = format!("Driver {}, CUDA {cuda}: {counts}\n\n{}", host.driver, gpus(host));
    if with_files { format!("{text}\n{}", files(host)) } else { text }
}

fn gpus(host: &Host) -> String {
    let mut table = Table::new(["GPU", "MODEL", "MEMORY", "ARCH", "DEVICE", "BUS ID", "UUID"]);
    for device in host.devices() {
        let (gpu, size) = (device.gpu, memory(device.memory()));
        table.row([
            &device,
            &device.model(),
            &size,
            &gpu.arch_name(),
            &gpu.node(),
            &gpu.bus_id.map_or("-".into(), |id| id.to_string()),
            &device.uuid(),
        ]);
    }
    let missing = host.missing.iter().map(|gpu| format!("{gpu}\n"));
    let warning = host.isolation_warning(1).map(|warning| format!("\nNote that {warning}.\n"));
    table.render() + &String::from_iter(missing.chain(warning))
}

fn files(host: &Host) -> String {
    let shown = |path: &Path| match table::given_with(host, path) {
        Some(with) if with != Capabilities::all() => with.to_string(),
        _ => "any".into(),
    };
    let mut table = Table::new(["FILE", "GIVEN WITH"]);
    for library in &host.libraries {
        let extra = if library.abi == Abi::I386 { " and compat32" } else { "" };
        table.row([&library.path.display(), &(shown(&library.path) + extra)]);
    }
    for file in host.files.iter().filter(|file| file.points_to.is_none()) {
        table.row([&file.path.display(), &shown(&file.path)]);
    }
    table.render()
}

/// These keys are a promise to scripts, so they are spelled out rather than derived from our types.
fn as_json(host: &Host, drivers: Value) -> Value {
    let gpus = host.gpus.iter().map(|gpu| {
        let migs = gpu.migs.iter().flatten().map(|mig| {
            json!({
                "index": format!("{}:{}", gpu.index, mig.slot),
                "uuid": mig.uuid,
                "profile": mig.profile,
                "memory_bytes": mig.memory,
            })
        });
        json!({
            "index": gpu.index,
            "vendor": gpu.vendor,
            "uuid": gpu.uuid,
            "minor": gpu.real_minor(),
            "device": gpu.node(),
            "bus_id": gpu.bus_id.map(|id| id.to_string()),
            "model": gpu.model,
            "brand": gpu.brand.name(),
            "arch": gpu.arch.as_ref().map(Version::as_str).or(gpu.target.as_deref()),
            "memory_bytes": gpu.memory,
            "mig_enabled": gpu.migs.is_some(),
            "mig_devices": migs.collect::<Value>(),
        })
    });
    let libraries = host.libraries.iter().map(|library| {
        let bits = if library.abi == Abi::I386 { 32 } else { 64 };
        json!({"path": library.path.to_string_lossy(), "soname": library.soname, "bits": bits})
    });
    let forbidden = host.missing.iter().filter(|gpu| !gpu.is_lost());
    let files = host.files.iter().map(|file| json!({"path": file.path.to_string_lossy()}));
    json!({
        "driver_version": host.driver,
        "cuda_version": host.cuda,
        "isolated": !host.shares_nodes,
        "gpus": gpus.collect::<Value>(),
        "lost_gpus": host.lost().map(missing_as_json).collect::<Value>(),
        "forbidden_gpus": forbidden.map(missing_as_json).collect::<Value>(),
        "libraries": libraries.collect::<Value>(),
        "files": files.collect::<Value>(),
        "drivers": drivers,
    })
}

pub fn missing_as_json(gpu: &MissingGpu) -> Value {
    let bus_id = gpu.bus_id.map(|id| id.to_string());
    json!({"index": gpu.index, "vendor": gpu.vendor, "uuid": gpu.uuid, "reason": gpu.reason(), "bus_id": bus_id})
}
