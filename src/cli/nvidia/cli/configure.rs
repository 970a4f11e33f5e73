//! `nvidia-container-cli configure`: the hook, with its request in flags.

use std::path::PathBuf;

use anyhow::Result;
use rungpu_runtime::config::Config;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes::nvidia::request;
use rungpu_runtime::request::requirement::Requirement;
use rungpu_runtime::request::{Capabilities, Container, NvidiaOptions, Request};

use super::devices::Devices;
use crate::ways::configure::{Options, configure, container_at};

#[derive(clap::Args)]
pub struct Args {
    /// A process of the container. Without it, this command must run in the container's mount namespace
    #[arg(short, long)]
    pid: Option<u32>,
    #[command(flatten)]
    devices: Devices,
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
    let request = args.request(&container, &config)?;
    config.cuda_compat &= !args.no_cntlibs && args.cuda_compat_mode.as_deref() != Some("disabled");
    for (left_out, pattern) in [
        (args.no_persistenced, "nvidia-persistenced"),
        (args.no_fabricmanager, "nvidia-fabricmanager"),
        (args.no_gsp_firmware, "gsp*.bin"),
    ] {
        if left_out {
            config.files.exclude.push(glob::Pattern::new(pattern)?);
        }
    }
    let options =
        Options { pid: args.pid, sets_cgroup: !args.no_cgroups, binds_nodes: !args.no_devbind };
    configure(&container, request, &config, &options)
}

impl Args {
    fn request(&self, container: &Container, config: &Config) -> Result<Request> {
        let selection = self.devices.selection(&container.env)?;
        let requirements = self.require.iter().map(|text| Requirement::parse("--require", text));
        let nvidia = NvidiaOptions {
            capabilities: self.capabilities().intersection(config.policy.allow_capabilities),
            requirements: requirements.collect::<Result<_>>()?,
            ..request::options_of(container)?
        };
        self.devices.added_to(Request { nvidia, ..Request::new(Vendor::Nvidia, selection) })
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
