//! `nvidia-ctk cdi`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cli::ctl::cdi::{self, Naming, Shape};
use crate::cli::print;
use crate::cli::save_or_print;
use crate::config::{Config, Loaded};
use crate::driver::module::PROC;
use crate::driver::nodes::{Need, Nodes};
use crate::linux::file;
use crate::oci::cdi::{Device, Edits, Spec};
use crate::oci::edit::ROOT_FLAG;
use crate::request::{DeviceList, Feature};
use crate::{oci, text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a spec. It is JSON, which is also YAML
    Generate(Box<Generate>),
    /// List the devices in the host's specs
    List {
        #[arg(long, value_name = "DIR")]
        spec_dir: Vec<PathBuf>,
    },
    /// Change a spec
    #[command(subcommand)]
    Transform(Transform),
}

#[derive(clap::Args)]
pub struct Generate {
    #[arg(long, value_name = "FILE", env = "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH")]
    output: Option<PathBuf>,
    #[arg(long, value_parser = ["yaml", "json"], ignore_case = true, default_value = "yaml",
          env = "NVIDIA_CTK_CDI_GENERATE_OUTPUT_FORMAT")]
    format: String,
    #[arg(
        long,
        alias = "discovery-mode",
        ignore_case = true,
        default_value = "auto",
        env = "NVIDIA_CTK_CDI_GENERATE_MODE"
    )]
    mode: Mode,
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "index,uuid",
        env = "NVIDIA_CTK_CDI_GENERATE_DEVICE_NAME_STRATEGIES"
    )]
    device_name_strategy: Vec<Naming>,
    #[arg(
        long,
        alias = "cdi-vendor",
        default_value = "nvidia.com",
        env = "NVIDIA_CTK_CDI_GENERATE_VENDOR"
    )]
    vendor: String,
    #[arg(long, alias = "cdi-class", default_value = "gpu", env = "NVIDIA_CTK_CDI_GENERATE_CLASS")]
    class: String,
    #[arg(long, aliases = ["device-ids", "device", "devices"], value_delimiter = ',',
          default_value = "all", env = "NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS")]
    device_id: Vec<String>,
    #[arg(long, env = "NVIDIA_CTK_CDI_GENERATE_NO_ALL_DEVICE")]
    no_all_device: bool,
    #[arg(long, value_name = "DIR", env = "NVIDIA_CTK_DRIVER_ROOT")]
    driver_root: Option<String>,
    /// Must be / or the driver root, between which rungpu chooses by itself
    #[arg(long, value_name = "DIR", env = "NVIDIA_CTK_DEV_ROOT")]
    dev_root: Option<String>,
    /// These have no effect: the spec's one hook is rungpu's, and finds the driver at each start
    #[arg(long, value_name = "VALUE", aliases = [
        "nvidia-ctk-path", "ldconfig-path", "library-search-path", "config-search-path",
        "enable-hook", "enable-hooks", "feature-flag", "feature-flags",
    ])]
    nvidia_cdi_hook_path: Vec<String>,
    /// Has no effect either. To turn off forward compatibility, set cuda-compat in rungpu's config
    #[arg(long, value_name = "NAME", alias = "disable-hooks")]
    disable_hook: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    #[value(aliases = ["nvml", "wsl", "csv"])]
    Auto,
    /// One device, `all`, for programs that manage the GPUs
    Management,
    Gds,
    Mofed,
    Gdrcopy,
    Nvswitch,
    Imex,
}

#[derive(clap::Subcommand)]
pub enum Transform {
    /// Move the paths that begin with one directory to another
    Root {
        #[arg(long)]
        from: PathBuf,
        #[arg(long)]
        to: PathBuf,
        #[arg(long, value_parser = ["host", "container"], default_value = "host")]
        relative_to: String,
        #[arg(long, value_name = "FILE")]
        input: Option<PathBuf>,
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub fn run(command: Command, loaded: &Loaded) -> Result<()> {
    match command {
        Command::Generate(args) => generate(*args, loaded.strict()?),
        Command::List { spec_dir } => {
            let dirs = if spec_dir.is_empty() {
                &loaded.lenient().policy.cdi_spec_dirs
            } else {
                &spec_dir
            };
            let specs = oci::cdi::installed(dirs);
            let names = specs.iter().flat_map(|(_, spec)| spec).flat_map(Spec::names);
            print(&String::from_iter(BTreeSet::from_iter(names.map(|name| name + "\n"))))
        }
        Command::Transform(Transform::Root { from, to, relative_to, input, output }) => {
            let input = input.unwrap_or("-".into());
            let bytes = || match input == Path::new("-") {
                true => file::read_limited(std::io::stdin(), oci::cdi::MAX_SIZE),
                false => file::read(&input, oci::cdi::MAX_SIZE),
            };
            let read = || oci::cdi::parse(&text::decode(&bytes()?));
            let mut spec: Value =
                read().with_context(|| format!("cannot read {}", input.display()))?;
            move_paths(&mut spec, relative_to == "host", &from, &to);
            save_or_print(output.as_deref(), &format!("{spec:#}\n"))
        }
    }
}

fn generate(args: Generate, config: &Config) -> Result<()> {
    let is_name = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    ensure!(
        is_name(&args.vendor) && is_name(&args.class),
        "--vendor and --class begin with a letter, and have only letters, digits, `.`, `_` and `-`"
    );
    let dir = |text: Option<String>| text.and_then(|text| std::path::absolute(text).ok());
    let driver_root = dir(args.driver_root).filter(|root| *root != config.driver_root);
    let roots = [Path::new("/"), driver_root.as_ref().unwrap_or(&config.driver_root)];
    ensure!(
        dir(args.dev_root).is_none_or(|dev| roots.contains(&dev.as_path())),
        "--dev-root must be / or the driver root"
    );
    let ids = Vec::from_iter(args.device_id.iter().map(|id| id.trim()));
    let mut shape = Shape {
        kind: format!("{}/{}", args.vendor, args.class),
        namings: args.device_name_strategy,
        devices: DeviceList::parse("--device-id", &ids)?,
        has_all: !args.no_all_device,
        features: Vec::new(),
        driver_root,
    };
    let only = |need| only_nodes(&shape.kind, &[need], config);
    let spec = match args.mode {
        Mode::Auto => cdi::spec(config, &shape, false)?,
        Mode::Management => {
            shape.namings.clear();
            if Path::new(PROC).join("capabilities/mig").exists() {
                shape.features = vec![Feature::MigConfig, Feature::MigMonitor];
            }
            cdi::spec(config, &shape, false)?
        }
        Mode::Gds => only(("/dev", "nvidia-fs"))?,
        Mode::Mofed => only_nodes(
            &shape.kind,
            &[("/dev/infiniband", "uverbs"), ("/dev/infiniband", "rdma_cm")],
            config,
        )?,
        Mode::Gdrcopy => only(("/dev", "gdrdrv"))?,
        Mode::Nvswitch => only(("/dev", "nvidia-nvswitch"))?,
        Mode::Imex => only(("/dev/nvidia-caps-imex-channels", "channel"))?,
    };
    let output = args.output.filter(|path| !path.as_os_str().is_empty()).map(|path| {
        match oci::cdi::is_spec_name(&path) {
            true => path,
            false => format!("{}.{}", path.display(), args.format.to_lowercase()).into(),
        }
    });
    cdi::write(&spec, output.as_deref())
}

/// A spec for the nodes that have these directories and prefixes. Each IMEX channel is a device.
fn only_nodes(
    kind: &str,
    groups: &[(&'static str, &'static str)],
    config: &Config,
) -> Result<Spec> {
    let needs = Vec::from_iter(groups.iter().map(|&(dir, prefix)| Need::Existing { dir, prefix }));
    let nodes = Vec::from_iter(Nodes::preview(&needs, config)?.nodes.into_iter().map(cdi::node));
    ensure!(!nodes.is_empty(), "this host has no device nodes for that mode");
    let device = |name: &str, device_nodes| Device {
        name: name.into(),
        container_edits: Edits { device_nodes, ..Edits::default() },
    };
    let channel = |node: &oci::cdi::DeviceNode| {
        Some(device(node.path.file_name()?.to_str()?.strip_prefix("channel")?, vec![node.clone()]))
    };
    let devices = nodes.iter().filter_map(channel).chain([device("all", nodes.clone())]).collect();
    Ok(Spec {
        cdi_version: oci::cdi::VERSION.into(),
        kind: kind.into(),
        devices,
        container_edits: Edits::default(),
    })
}

/// It stays a tree, so that the fields which we do not know are kept.
fn move_paths(value: &mut Value, on_host: bool, from: &Path, to: &Path) {
    let moved = |path: &str| {
        Some(
            to.join(Path::new(path).strip_prefix(from).ok()?)
                .components()
                .collect::<PathBuf>()
                .display()
                .to_string(),
        )
    };
    match value {
        Value::Array(items) => {
            items.iter_mut().for_each(|item| move_paths(item, on_host, from, to))
        }
        Value::Object(fields) => {
            let is_hook = fields.contains_key("hookName");
            // A node without a hostPath has one path on both sides.
            if let Some(path) = fields.get("path").filter(|_| !is_hook).cloned() {
                fields.entry("hostPath").or_insert(path);
            }
            for (key, value) in fields {
                let is_meant = match key.as_str() {
                    "hostPath" => on_host,
                    "containerPath" => !on_host,
                    "path" => on_host == is_hook,
                    _ => false,
                };
                match value.as_str().filter(|_| is_meant).and_then(moved) {
                    Some(path) => *value = path.into(),
                    None => move_paths(value, on_host, from, to),
                }
            }
        }
        Value::String(text) if on_host => {
            if let Some(root) = text.strip_prefix(ROOT_FLAG).and_then(moved) {
                *text = format!("{ROOT_FLAG}{root}");
            }
        }
        _ => {}
    }
}
