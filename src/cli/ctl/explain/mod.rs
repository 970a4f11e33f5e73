//! `rungpuctl explain`: what a container would get, and why. It changes nothing.

mod report;

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::CWD;
use serde_json::json;

use super::{print, print_json};
use crate::cli::allocate::{self, Holder, Way};
use crate::cli::request;
use crate::config::{Config, Loaded};
use crate::container::{self, Rootfs};
use crate::driver::module;
use crate::driver::nodes::Nodes;
use crate::gpu::Device;
use crate::lease::Life;
use crate::linux::elf::Abi;
use crate::linux::tree::Node;
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::grant::Mode;
use crate::plan::{self, Action, Compat, Image, Inputs, Step};
use crate::request::{COUNT, Capabilities, Request};
use crate::select;
use report::{Gpu, Libcuda, Report, Requirement};

const NOTHING: &str =
    "It asks for no GPU, and gets nothing: set NVIDIA_VISIBLE_DEVICES or RUNGPU_COUNT.\n";

#[derive(clap::Args)]
pub struct Args {
    /// The bundle's directory. Without it, the image is taken to be an empty one
    #[arg(required_unless_present = "env")]
    bundle: Option<PathBuf>,
    /// A variable of the container, beside those in the bundle
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    let mut bundle = match &args.bundle {
        Some(dir) => Bundle::open(dir, Path::new(SPEC_NAME))?,
        None => Bundle::bare(Path::new("")),
    };
    bundle.revoke()?;
    bundle.add_variables(&args.env)?;
    let Some((request, config)) = request::read(&bundle, loaded, Mode::Plain)? else {
        return if args.json { print_json(&json!({"requested": false})) } else { print(NOTHING) };
    };
    let rootfs = match args.bundle {
        Some(_) => Some(Rootfs::new(Node::at(CWD, bundle.rootfs()?)?, &bundle)),
        None => None,
    };
    let report = foresee(&bundle, rootfs.as_ref(), request, &config.without_loading())?;
    if args.json { print_json(&json!(report)) } else { print(&report.to_string()) }
}

/// Goes through a start, but takes no lease and stops at the plan.
fn foresee(
    bundle: &Bundle,
    rootfs: Option<&Rootfs>,
    mut request: Request,
    config: &Config,
) -> Result<Report> {
    let host = &request::host_for(config, &mut request, false)?;
    let request = &request;
    let holder = Holder::container(Way::Preview, bundle, "", Life::ours()?);
    let devices = &allocate::for_container(request, host, config, bundle, holder)?.0;
    let nodes = &Nodes::preview(&plan::needs(request, devices), config)?;
    let cache_file = rootfs.map(container::cache_file).transpose()?.unwrap_or_default();
    let image = match rootfs {
        Some(rootfs) => container::read_image(rootfs, &cache_file, request.capabilities)?,
        None => Image::unknown("/usr/lib64", container::LINK_DIR),
    };
    let module_files = &module::status_files();
    let inputs = Inputs { request, host, config, devices, nodes, module_files };
    let libcuda = libcuda(&inputs, &image, bundle, rootfs);
    let steps = plan::steps(&inputs, image).into_iter().filter(is_possible);

    let requirements = request.requirements.iter().map(|requirement| Requirement {
        variable: requirement.origin.clone(),
        holds_by: select::holds_by(requirement, host, devices.first().copied()).map(str::to_owned),
    });
    Ok(Report {
        requested: true,
        origin: if request.claim.count.is_some() { COUNT } else { request.origin },
        gpus: devices.iter().map(Gpu::of).collect(),
        hold: config.allocator.hold_for(request)?.name(),
        capabilities: request.capabilities.to_string(),
        requirements: requirements.collect(),
        libcuda,
        steps: steps.map(|step| report::Step::of(&step, request, host)).collect(),
    })
}

/// A start passes over an optional source that the host lacks.
fn is_possible(step: &Step) -> bool {
    match &step.action {
        Action::Bind { source, .. } => !step.optional || source.exists(),
        _ => true,
    }
}

/// Which one the loader takes, unless a program has an RPATH of its own.
fn libcuda(inputs: &Inputs, image: &Image, bundle: &Bundle, rootfs: Option<&Rootfs>) -> Libcuda {
    let libdir = image.libdir(Abi::NATIVE);
    let named = bundle.asker().env.filled("LD_LIBRARY_PATH").unwrap_or_default();
    let mut ahead = named.split([':', ';']).map(Path::new).take_while(|dir| *dir != libdir);
    let has_one = |dir: &&Path| {
        rootfs.and_then(|rootfs| rootfs.tree.file(dir.join("libcuda.so.1")).ok()?).is_some()
    };
    let hosts = format!("the driver {}", inputs.host.driver);
    let (from, why) = if let Some(dir) = ahead.find(has_one).map(Path::display) {
        ("image", format!("LD_LIBRARY_PATH names {dir}, which comes before all that rungpu does"))
    } else if !inputs.request.capabilities.intersects(Capabilities::CUDA_OR_DRAWING) {
        ("none", "it takes the capability compute, video, graphics or display".into())
    } else if let Some(compat) = &image.compat {
        let its = format!("{} in {}", compat.version, compat.dir.display());
        match plan::compat_obstacle(inputs, compat) {
            None => {
                let why = format!("{its} is newer than {hosts}, and works with it");
                ("compat", why + &unknown_brand(inputs.devices, compat).unwrap_or_default())
            }
            Some(why) => ("host", format!("{hosts}; not {its}, since {why}")),
        }
    } else {
        ("host", hosts)
    };
    Libcuda { from, why }
}

fn unknown_brand(devices: &[Device], compat: &Compat) -> Option<String> {
    let gpu = devices.iter().map(|device| device.gpu).find(|gpu| !gpu.brand.is_known())?;
    let basis =
        if compat.note.is_some() { "the drivers in the library's note" } else { "its version" };
    Some(format!(
        "; rungpu does not know the brand of GPU {} (NVML's number {}), so it went by {basis}",
        gpu.index, gpu.brand.0
    ))
}
