//! `nvidia-ctk cdi`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::file;
use rungpu_runtime::cdi::{self, Spec};
use rungpu_runtime::config::nvidia::COMPAT_HOOK;
use rungpu_runtime::config::{Config, Loaded, Platform, overrides};
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::installation::{HOOK_NAME, sibling};
use rungpu_runtime::makes::nvidia::module::PROC;
use rungpu_runtime::makes::nvidia::nodes::IMEX_DIR;
use rungpu_runtime::programs::nvidia::warn_of_variables;
use rungpu_runtime::request::{DeviceList, Feature};
use rungpu_runtime::text;
use serde_json::Value;

use super::places::Places;
use crate::cli::ctl;
use crate::cli::output::{print, save_or_print};
use crate::specs::{self, Naming, Shape, Side};

/// The feature flags that ask for what we do anyway.
const FEATURES_WE_HAVE: [&str; 3] =
    ["disable-nvsandboxutils", "disable-nvsandbox-utils", "no-additional-gids-for-device-nodes"];
/// They stand for flags that we refuse.
const CSV_VARIABLES: [&str; 3] = [
    "NVIDIA_CTK_CDI_GENERATE_CSV_FILES",
    "NVIDIA_CTK_CDI_GENERATE_CSV_IGNORE_PATTERNS",
    "NVIDIA_CTK_CDI_GENERATE_CSV_CONTAINER_COMPAT_ROOT",
];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a spec. It is JSON, which is also YAML
    Generate(Box<Generate>),
    /// List the devices in the host's specs
    List {
        #[arg(long, value_name = "DIR", value_delimiter = ',', env = "NVIDIA_CTK_CDI_SPEC_DIRS")]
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
    /// A directory to look in first for the driver's libraries. The rest of it may lie beside that
    #[arg(
        long,
        value_name = "DIR",
        value_delimiter = ',',
        env = "NVIDIA_CTK_CDI_GENERATE_LIBRARY_SEARCH_PATHS"
    )]
    library_search_path: Vec<String>,
    /// A directory like /usr/share to look in first for the driver's Vulkan, EGL and OpenCL files
    #[arg(
        long,
        value_name = "DIR",
        value_delimiter = ',',
        env = "NVIDIA_CTK_CDI_GENERATE_CONFIG_SEARCH_PATHS"
    )]
    config_search_path: Vec<String>,
    /// Only enable-cuda-compat can be turned off: the spec's one hook is rungpu's
    #[arg(
        long,
        value_name = "NAME",
        alias = "disable-hooks",
        value_delimiter = ',',
        env = "NVIDIA_CTK_CDI_GENERATE_DISABLED_HOOKS"
    )]
    disable_hook: Vec<String>,
    /// Keep this hook in spite of --disable-hook
    #[arg(
        long,
        value_name = "NAME",
        alias = "enable-hooks",
        value_delimiter = ',',
        env = "NVIDIA_CTK_CDI_GENERATE_ENABLED_HOOKS"
    )]
    enable_hook: Vec<String>,
    /// Has no effect, and gets a warning if it would have had one
    #[arg(
        long,
        value_name = "NAME",
        alias = "feature-flags",
        value_delimiter = ',',
        env = "NVIDIA_CTK_CDI_GENERATE_FEATURE_FLAGS"
    )]
    feature_flag: Vec<String>,
    /// Has no effect: the spec calls the rungpu-hook that is beside this program
    #[arg(
        long,
        value_name = "PROGRAM",
        alias = "nvidia-ctk-path",
        env = "NVIDIA_CTK_CDI_HOOK_PATH"
    )]
    nvidia_cdi_hook_path: Vec<String>,
    /// Has no effect: ldconfig is never run
    #[arg(long, value_name = "PROGRAM")]
    ldconfig_path: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Auto,
    Nvml,
    Wsl,
    Csv,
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
        #[arg(long, default_value = "host")]
        relative_to: Side,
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
            let specs = cdi::installed(dirs);
            let names = specs.iter().flat_map(|(_, spec)| spec).flat_map(Spec::names);
            print(&String::from_iter(BTreeSet::from_iter(names.map(|name| name + "\n"))))
        }
        Command::Transform(Transform::Root { from, to, relative_to, input, output }) => {
            let input = input.unwrap_or("-".into());
            let mut spec =
                read_spec(&input).with_context(|| format!("cannot read {}", input.display()))?;
            specs::move_paths(&mut spec, relative_to, &from, &to);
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
    args.warn_of_what_is_dropped()?;
    let config = &args.config(config.clone())?;
    let ids = Vec::from_iter(args.device_id.iter().map(|id| id.trim()));
    let mut shape = Shape {
        vendor: Vendor::Nvidia,
        kind: format!("{}/{}", args.vendor, args.class),
        namings: args.device_name_strategy,
        devices: DeviceList::parse("--device-id", &ids)?,
        has_all: !args.no_all_device,
        features: Vec::new(),
        overrides: overrides::to_arguments(Loaded::read_system().lenient(), config),
        is_self_contained: false,
    };
    let only = |groups| specs::nvidia::generate_for_nodes(&shape.kind, groups, config);
    let spec = match args.mode {
        Mode::Auto | Mode::Nvml | Mode::Wsl | Mode::Csv => specs::generate(config, &shape)?,
        Mode::Management => {
            shape.namings.clear();
            if Path::new(PROC).join("capabilities/mig").exists() {
                shape.features = vec![Feature::MigConfig, Feature::MigMonitor];
            }
            specs::generate(config, &shape)?
        }
        Mode::Gds => only(&[("/dev", "nvidia-fs")])?,
        Mode::Mofed => only(&[("/dev/infiniband", "uverbs"), ("/dev/infiniband", "rdma_cm")])?,
        Mode::Gdrcopy => only(&[("/dev", "gdrdrv")])?,
        Mode::Nvswitch => only(&[("/dev", "nvidia-nvswitch")])?,
        Mode::Imex => only(&[(IMEX_DIR, "channel")])?,
    };
    let output = match args.output {
        Some(path) if path.as_os_str().is_empty() => None,
        Some(path) if !cdi::is_spec_name(&path) => {
            Some(format!("{}.{}", path.display(), args.format.to_lowercase()).into())
        }
        output => output,
    };
    ctl::cdi::write(&spec, output.as_deref(), config)
}

impl Generate {
    /// The config with what the flags say of the driver.
    fn config(&self, mut config: Config) -> Result<Config> {
        // Scripts pass an empty value to mean none.
        let dir = |text: &String| std::path::absolute(text).ok();
        let platform = match self.mode {
            Mode::Nvml => Some(Platform::Linux),
            Mode::Wsl => Some(Platform::Wsl2),
            Mode::Csv => Some(Platform::Jetson),
            _ => None,
        };
        let places = Places {
            root: self.driver_root.as_ref().and_then(dir),
            libraries: self.library_search_path.iter().filter_map(dir).collect(),
            data: self.config_search_path.iter().filter_map(dir).collect(),
            platform,
        };
        places.apply(&mut config)?;
        let roots = [Path::new("/"), &config.driver_root];
        ensure!(
            self.dev_root.as_ref().and_then(dir).is_none_or(|dev| roots.contains(&dev.as_path())),
            "--dev-root must be / or the driver root"
        );
        if self.disables(COMPAT_HOOK) {
            config.cuda_compat = false;
        }
        Ok(config)
    }

    fn disables(&self, hook: &str) -> bool {
        let is_disabled = self.disable_hook.iter().any(|name| name == hook || name == "all");
        is_disabled && !self.enable_hook.iter().any(|name| name == hook)
    }

    fn warn_of_what_is_dropped(&self) -> Result<()> {
        for hook in &self.disable_hook {
            if !["", COMPAT_HOOK, "chmod"].contains(&hook.as_str()) && self.disables(hook) {
                log::warn!(
                    "--disable-hook {hook} is not honoured: the spec's one hook is rungpu's, of \
                     whose work only {COMPAT_HOOK} can be turned off"
                );
            }
        }
        for flag in &self.feature_flag {
            if !flag.is_empty() && !FEATURES_WE_HAVE.contains(&flag.as_str()) {
                log::warn!("--feature-flag {flag} is not honoured");
            }
        }
        let ours = sibling(HOOK_NAME)?;
        let is_elsewhere = |dir: &Path| !file::is_same(&dir.join(HOOK_NAME), &ours);
        for theirs in self.nvidia_cdi_hook_path.iter().map(Path::new) {
            if theirs.is_absolute() && theirs.parent().is_some_and(is_elsewhere) {
                log::warn!(
                    "the spec calls {} in the place of {}",
                    ours.display(),
                    theirs.display()
                );
            }
        }
        warn_of_variables(&CSV_VARIABLES);
        Ok(())
    }
}

fn read_spec(input: &Path) -> Result<Value> {
    let bytes = if input == Path::new("-") {
        file::read_limited(std::io::stdin(), cdi::MAX_SIZE)?
    } else {
        file::read(input, cdi::MAX_SIZE)?
    };
    cdi::parse(&text::decode(&bytes))
}
