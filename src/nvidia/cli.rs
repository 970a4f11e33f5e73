//! `nvidia-container-cli`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};

use crate::command::hook;
use crate::command::load_host;
use crate::command::print;
use crate::config::{Config, Loaded};
use crate::format::elf::Abi;
use crate::host::nodes::Nodes;
use crate::host::{Host, Kind, Refresh};
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::state::State;
use crate::plan::{self, table};
use crate::request::{Asker, Capabilities, Environment, Policy, Request};

/// NVIDIA's low-level container command, as rungpu provides it.
#[derive(Parser)]
#[command(name = "nvidia-container-cli", infer_long_args = true, arg_required_else_help = true)]
struct Cli {
    #[arg(short = 'k', long)]
    load_kmods: bool,
    #[arg(short, long, value_name = "PATH")]
    root: Option<PathBuf>,
    #[arg(short, long, value_name = "FILE")]
    debug: Option<PathBuf>,
    /// Has no effect: the libraries are found without it
    #[arg(short, long, value_name = "FILE")]
    ldcache: Option<PathBuf>,
    /// Has no effect: ldconfig is never run
    #[arg(short, long)]
    no_pivot: bool,
    #[arg(short = 'V', long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Give a created container its GPUs
    Configure(Configure),
    /// Describe the driver and the GPUs
    Info {
        #[arg(long)]
        csv: bool,
    },
    /// List the driver's device nodes and files
    List(List),
}

#[derive(Args)]
struct Configure {
    #[arg(short, long)]
    pid: u32,
    #[arg(short, long, value_name = "IDS")]
    device: Vec<String>,
    #[arg(short, long, value_name = "EXPR")]
    require: Vec<String>,
    /// Has no effect: ldconfig is never run
    #[arg(short, long, value_name = "PATH")]
    ldconfig: Option<String>,
    #[arg(short, long)]
    compute: bool,
    #[arg(short, long)]
    utility: bool,
    #[arg(short, long)]
    video: bool,
    #[arg(short, long)]
    graphics: bool,
    #[arg(short = 'D', long)]
    display: bool,
    #[arg(short, long)]
    ngx: bool,
    #[arg(long)]
    compat32: bool,
    #[arg(long, value_name = "all")]
    mig_config: Option<String>,
    #[arg(long, value_name = "all")]
    mig_monitor: Option<String>,
    #[arg(long, value_name = "IDS")]
    imex_channel: Vec<String>,
    #[arg(long)]
    no_cgroups: bool,
    #[arg(long)]
    no_persistenced: bool,
    #[arg(long)]
    no_fabricmanager: bool,
    #[arg(long)]
    no_gsp_firmware: bool,
    #[arg(long)]
    no_cntlibs: bool,
    #[arg(long, value_parser = ["mount", "ldconfig", "disabled"])]
    cuda_compat_mode: Option<String>,
    rootfs: PathBuf,
}

#[derive(Args)]
struct List {
    #[arg(short, long, value_name = "IDS")]
    device: Vec<String>,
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
}

pub fn run() -> Result<()> {
    let cli: Cli = super::parse()?;
    if cli.version {
        return print(&format!(
            "cli-version: {0}\nlib-version: {0}\nbuild revision: rungpu {1}\n",
            super::INTERFACE,
            env!("CARGO_PKG_VERSION")
        ));
    }
    let mut config = Loaded::read().strict()?.clone();
    config.load_modules &= cli.load_kmods;
    config.driver_root = cli.root.unwrap_or(config.driver_root);
    crate::logging::add_debug_log(cli.debug.as_deref());
    let host = || load_host(&config, Refresh::Always);
    match cli.command.context("no command was given; see --help")? {
        Command::Info { csv } => print(&info(&host()?, csv)),
        Command::List(args) => print(&list(&args, &host()?, &config)?),
        Command::Configure(args) => configure(&args, config),
    }
}

fn configure(args: &Configure, mut config: Config) -> Result<()> {
    let rootfs = std::fs::canonicalize(&args.rootfs)
        .with_context(|| format!("cannot find {}", args.rootfs.display()))?;
    // containerd has the bundle just above the root. It says which mounts are the user's.
    let above = Bundle::open(rootfs.parent().unwrap_or(&rootfs), Path::new(SPEC_NAME)).ok();
    let bundle = above
        .filter(|bundle| bundle.rootfs().is_ok_and(|its| its == rootfs))
        .unwrap_or_else(|| Bundle::bare(&rootfs));

    let mut env: Vec<String> = bundle
        .asker()
        .env
        .with_prefix("RUNGPU_")
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    env.push(format!("NVIDIA_IMEX_CHANNELS={}", args.imex_channel.join(",")));
    env.extend(
        args.require.iter().enumerate().map(|(n, text)| format!("NVIDIA_REQUIRE_{n}={text}")),
    );
    env.extend(args.mig_config.iter().map(|ids| format!("NVIDIA_MIG_CONFIG_DEVICES={ids}")));
    env.extend(args.mig_monitor.iter().map(|ids| format!("NVIDIA_MIG_MONITOR_DEVICES={ids}")));
    let mut request = request(&args.device, env)?;
    let flags = [
        args.compat32,
        args.compute,
        args.display,
        args.graphics,
        args.ngx,
        args.utility,
        args.video,
    ];
    let chosen = Capabilities::NAMES.iter().zip(flags).filter(|(_, set)| *set);
    request.capabilities = chosen
        .fold(Capabilities::NONE, |all, ((_, one), _)| all.or(*one))
        .and(config.policy.allow_capabilities);

    config.cuda_compat &= !args.no_cntlibs && args.cuda_compat_mode.as_deref() != Some("disabled");
    for (left_out, pattern) in [
        (args.no_persistenced, "nvidia-persistenced"),
        (args.no_fabricmanager, "nvidia-fabricmanager"),
        (args.no_gsp_firmware, "gsp*.bin"),
    ] {
        config.files.exclude.extend(left_out.then(|| glob::Pattern::new(pattern)).transpose()?);
    }
    let id = bundle.dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let state = State { id, pid: args.pid, bundle: bundle.dir.clone() };
    hook::serve(&state, &bundle, request, &config, !args.no_cgroups)
}

/// Whoever runs this command is trusted, so the policy for variables does not apply.
fn request(devices: &[String], mut env: Vec<String>) -> Result<Request> {
    let list = if devices.is_empty() { "none".into() } else { devices.join(",") };
    env.push(format!("NVIDIA_VISIBLE_DEVICES={list}"));
    let asker = Asker {
        env: Environment::new(env.iter().map(String::as_str)),
        privileged: true,
        ..Asker::default()
    };
    let request = Request::read(&asker, &Policy::default())?
        .context("--device names nothing; leave it out")?;
    ensure!(request.cdi_names.is_empty(), "--device does not take CDI names");
    Ok(Request { origin: "--device", ..request })
}

fn info(host: &Host, csv: bool) -> String {
    let versions =
        [host.driver.to_string(), host.cuda.as_ref().map(ToString::to_string).unwrap_or_default()];
    let gpus = host.gpus.iter().map(|gpu| {
        let bus_id = format!("{:0>16}", gpu.bus_id.to_string());
        [
            gpu.index.to_string(),
            gpu.minor.0.to_string(),
            gpu.model.clone(),
            gpu.brand.name().into(),
            gpu.uuid.clone(),
            bus_id,
            gpu.arch.to_string(),
        ]
    });
    let of_driver = "NVRM version,CUDA version";
    let of_gpu = "Device Index,Device Minor,Model,Brand,GPU UUID,Bus Location,Architecture";
    if csv {
        let rows: String = gpus.map(|gpu| gpu.join(",") + "\n").collect();
        return format!("{of_driver}\n{}\n\n{of_gpu}\n{rows}", versions.join(","));
    }
    let block = |labels: &str, values: &[String]| -> String {
        labels
            .split(',')
            .zip(values)
            .map(|(label, value)| format!("{:<15} {value}\n", format!("{label}:")))
            .collect()
    };
    [block(of_driver, &versions)]
        .into_iter()
        .chain(gpus.map(|gpu| block(of_gpu, &gpu)))
        .collect::<Vec<_>>()
        .join("\n")
}

fn list(args: &List, host: &Host, config: &Config) -> Result<String> {
    let everything = args.device.is_empty()
        && ![args.libraries, args.binaries, args.ipcs, args.firmwares].contains(&true);
    let mut paths = Vec::new();
    if everything || !args.device.is_empty() {
        let all = ["all".to_owned()];
        let request = request(if everything { &all } else { &args.device }, Vec::new())?;
        let request =
            Request { capabilities: Capabilities::COMPUTE.or(Capabilities::DISPLAY), ..request };
        let nodes = Nodes::preview(
            &plan::needs(&request, &plan::select(&request.devices, request.origin, host)?),
            config,
        )?;
        paths.extend(
            nodes
                .nodes
                .into_iter()
                .map(|node| node.source)
                .filter(|path| path.parent().is_some_and(|dir| !dir.ends_with("dri"))),
        );
    }
    let files = |kind, wanted: bool| {
        host.files
            .iter()
            .filter(move |file| file.kind == kind && (wanted || everything))
            .map(|file| file.path.clone())
    };
    paths.extend(files(Kind::Program, args.binaries));
    for (abi, wanted) in
        [(Abi::NATIVE, args.libraries), (Abi::I386, args.libraries && args.compat32)]
    {
        paths.extend(
            host.libraries
                .iter()
                .filter(|l| l.abi == abi && (wanted || everything))
                .map(|library| library.path.clone()),
        );
    }
    let channels = table::channels(Capabilities::ALL).map(|(on_host, _)| host.root.join(on_host));
    paths.extend(channels.filter(|path| (args.ipcs || everything) && path.exists()));
    paths.extend(files(Kind::Firmware, args.firmwares));
    Ok(paths
        .iter()
        .map(|path| format!("/{}\n", path.strip_prefix(&host.root).unwrap_or(path).display()))
        .collect())
}
