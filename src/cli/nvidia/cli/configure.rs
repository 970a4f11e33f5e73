//! `nvidia-container-cli configure`: the hook, with its request in flags.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::config::Config;
use crate::container::{Rootfs, Target};
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::request::{Capabilities, Container, Reading, Request};
use crate::start::{self, Caller, Requested};

#[derive(clap::Args)]
pub struct Args {
    /// A process of the container. Without it, this command must run in the container's mount namespace
    #[arg(short, long)]
    pid: Option<u32>,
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
    /// Let the container open the device nodes, but do not put them into it
    #[arg(long)]
    no_devbind: bool,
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

pub fn run(args: &Args, mut config: Config) -> Result<()> {
    let container = container_at(&args.rootfs)?;
    let request = super::request(&args.device, args.variables(&container))?;
    let capabilities = args.capabilities().intersection(config.policy.allow_capabilities);

    config.cuda_compat &= !args.no_cntlibs && args.cuda_compat_mode.as_deref() != Some("disabled");
    for (left_out, pattern) in [
        (args.no_persistenced, "nvidia-persistenced"),
        (args.no_fabricmanager, "nvidia-fabricmanager"),
        (args.no_gsp_firmware, "gsp*.bin"),
    ] {
        config.files.exclude.extend(left_out.then(|| glob::Pattern::new(pattern)).transpose()?);
    }
    let caller = Caller::hook(Reading::Plain);
    let caller = if args.no_cgroups { caller.without_cgroup() } else { caller };
    let request = Request { capabilities, ..request };
    let requested = Requested { container: container.clone(), request, config, caller };
    let target = match args.pid {
        Some(pid) => Target::process(pid, &container)?,
        None => Target::current_namespace(&container)?,
    };
    start::serve(requested, &if args.no_devbind { target.without_nodes() } else { target })
}

/// containerd has the bundle just above the root. It says which mounts are the user's.
fn container_at(root: &Path) -> Result<Container> {
    let root = root.canonicalize().with_context(|| format!("cannot find {}", root.display()))?;
    let name = |dir: &Path| dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let dir = root.parent().unwrap_or(&root);
    let above =
        Bundle::open(dir, Path::new(SPEC_NAME)).and_then(|bundle| bundle.container(&name(dir)));
    let its_own =
        above.ok().filter(|container| Rootfs::path(container).is_ok_and(|its| its == root));
    Ok(its_own.unwrap_or_else(|| Container { id: Some(name(&root)), ..Container::with_root(root) }))
}

impl Args {
    /// The flags as the variables that say the same. Ours have no flags, and stay the container's.
    fn variables(&self, container: &Container) -> Vec<String> {
        let ours = container.env.with_prefix("RUNGPU_");
        let mut env = Vec::from_iter(ours.map(|(name, value)| format!("{name}={value}")));
        env.extend(super::variables(&self.imex_channel, &self.mig_config, &self.mig_monitor));
        env.extend((0..).zip(&self.require).map(|(n, text)| format!("NVIDIA_REQUIRE_{n}={text}")));
        env
    }

    fn capabilities(&self) -> Capabilities {
        let flags = [
            (self.compat32, Capabilities::COMPAT32),
            (self.compute, Capabilities::COMPUTE),
            (self.display, Capabilities::DISPLAY),
            (self.graphics, Capabilities::GRAPHICS),
            (self.ngx, Capabilities::NGX),
            (self.utility, Capabilities::UTILITY),
            (self.video, Capabilities::VIDEO),
        ];
        let given = flags.into_iter().filter_map(|(is_set, one)| is_set.then_some(one));
        given.fold(Capabilities::empty(), Capabilities::union)
    }
}
