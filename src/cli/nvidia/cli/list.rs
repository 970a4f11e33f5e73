//! `nvidia-container-cli list`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_linux::elf::Abi;
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::{Host, Kind};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes::nvidia::{nodes, plan, table};
use rungpu_runtime::request::{Capabilities, Environment, Request};
use rungpu_runtime::select;

use super::devices::Devices;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    devices: Devices,
    #[arg(short, long)]
    libraries: bool,
    #[arg(short, long)]
    binaries: bool,
    #[arg(short, long)]
    ipcs: bool,
    #[arg(short, long)]
    firmwares: bool,
    #[arg(long)]
    compat32: bool,
    #[arg(long)]
    no_persistenced: bool,
    #[arg(long)]
    no_fabricmanager: bool,
}

pub fn render(args: &Args, host: &Host, config: &Config) -> Result<String> {
    let files = |kind| {
        let of_kind = host.files.iter().filter(|file| file.kind == kind);
        Vec::from_iter(of_kind.map(|file| file.path.clone()))
    };
    let libraries = |abi| {
        let of_abi = host.libraries.iter().filter(|library| library.abi == abi);
        Vec::from_iter(of_abi.map(|library| library.path.clone()))
    };
    let channels = table::channels(Capabilities::all()).map(|(on_host, _)| host.root.join(on_host));
    let is_left_out = |path: &Path| {
        let has = |name| path.iter().any(|part| part == name);
        args.no_persistenced && has("nvidia-persistenced")
            || args.no_fabricmanager && has("nvidia-fabricmanager")
    };
    let groups = [
        (args.binaries, files(Kind::Program)),
        (args.libraries, libraries(Abi::NATIVE)),
        (args.libraries && args.compat32, libraries(Abi::I386)),
        (args.ipcs, channels.filter(|path| path.exists() && !is_left_out(path)).collect()),
        (args.firmwares, files(Kind::Firmware)),
    ];

    let everything = !args.devices.has_list() && groups.iter().all(|(is_wanted, _)| !is_wanted);
    let mut paths = Vec::new();
    if everything || args.devices.has_list() {
        paths = nodes(&args.devices, host, config)?;
    }
    let wanted = groups.into_iter().filter(|(is_wanted, _)| *is_wanted || everything);
    paths.extend(wanted.flat_map(|(_, paths)| paths));
    let inside = paths.iter().map(|path| path.strip_prefix(&host.root).unwrap_or(path));
    Ok(inside.map(|path| format!("{}\n", Path::new("/").join(path).display())).collect())
}

/// That command knows nothing of `/dev/dri`.
fn nodes(flags: &Devices, host: &Host, config: &Config) -> Result<Vec<PathBuf>> {
    let mut request =
        Request::for_host(Vendor::Nvidia, Capabilities::COMPUTE.union(Capabilities::DISPLAY));
    if flags.has_list() {
        request.selection = flags.selection(&Environment::default())?;
    }
    let request = flags.added_to(request)?;
    let devices = select::named(&request.selection.devices, request.selection.origin, host)?;
    let nodes =
        nodes::preview(&plan::needs(&request.nvidia, host, &devices), config)?.nodes.into_iter();
    Ok(nodes.filter(|node| !node.path.starts_with("/dev/dri")).map(|node| node.source).collect())
}
