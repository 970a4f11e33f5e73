//! `rungpuctl explain`: what a container would get, and why. It changes nothing.

mod report;

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{print, print_json};
use crate::config::Loaded;
use crate::container::{self, Rootfs};
use crate::gpu::Device;
use crate::lease::Life;
use crate::linux::elf::Abi;
use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::plan::{Action, Compat, Image, Step};
use crate::request::{COUNT, Capabilities, Container, Reading};
use crate::select;
use crate::start::{self, Assignment, Caller, Requested, Resolved};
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
    let mut container = args.bundle.as_deref().map(open).transpose()?.unwrap_or_default();
    (container.env, container.id) = (container.env.with(&args.env), Some(String::new()));
    // Where NVIDIA's hooks will serve the container, its nodes still say what it gets.
    let reading =
        start::reading_for(&container, loaded.lenient(), Reading::Plain).unwrap_or(Reading::Cdi);
    let Some(mut requested) = start::read(&container, Caller::preview(reading), loaded)? else {
        return if args.json { print_json(&json!({"requested": false})) } else { print(NOTHING) };
    };
    requested.config = requested.config.without_loading();
    let rootfs = args.bundle.as_ref().map(|_| Rootfs::open(&container)).transpose()?;
    let report = describe(&requested.resolve()?.assign(Life::ours()?)?, rootfs.as_ref())?;
    if args.json { print_json(&json!(report)) } else { print(&report.to_string()) }
}

fn open(dir: &Path) -> Result<Container> {
    let mut bundle = Bundle::open(dir, Path::new(SPEC_NAME))?;
    bundle.revoke()?;
    bundle.container("")
}

fn describe(assignment: &Assignment, rootfs: Option<&Rootfs>) -> Result<Report> {
    let (Requested { request, .. }, host) =
        (&assignment.resolved.requested, &assignment.resolved.host);
    let cache_file = rootfs.map(container::cache_file).transpose()?.unwrap_or_default();
    let image = match rootfs {
        Some(rootfs) => assignment.resolved.image(rootfs, &cache_file)?,
        None => Image::unknown("/usr/lib64", container::LINK_DIR),
    };
    let (libdir, compat) = (image.libdir(Abi::NATIVE), image.compat.clone());
    let (devices, plan) = (assignment.devices()?, assignment.plan(Some(image))?);
    let requirements = request.requirements.iter().map(|requirement| Requirement {
        variable: requirement.origin.clone(),
        holds_by: select::holds_by(requirement, host, devices.first().copied()).map(str::to_owned),
    });
    let compat = compat.as_ref().map(|compat| {
        let note = unknown_brand(&devices, compat).unwrap_or_default();
        (compat, plan.compat_obstacle.clone().map_or(Ok(note), Err))
    });
    let steps = plan.steps.iter().filter(|step| is_possible(step));
    Ok(Report {
        requested: true,
        origin: if request.claim.number().is_some() { COUNT } else { request.origin },
        gpus: devices.iter().map(Gpu::of).collect(),
        hold: assignment.hold()?.name(),
        capabilities: request.capabilities.to_string(),
        requirements: requirements.collect(),
        libcuda: libcuda(&assignment.resolved, rootfs, &libdir, compat),
        steps: steps.map(|step| report::Step::of(step, request, host)).collect(),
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
/// `compat` is the image's own, with a note if it is used, or else the reason why not.
fn libcuda(
    Resolved { requested, host, .. }: &Resolved,
    rootfs: Option<&Rootfs>,
    libdir: &Path,
    compat: Option<(&Compat, Result<String, String>)>,
) -> Libcuda {
    let named = requested.container.env.filled("LD_LIBRARY_PATH").unwrap_or_default();
    let mut ahead = named.split([':', ';']).map(Path::new).take_while(|dir| *dir != libdir);
    let has_one = |dir: &&Path| {
        rootfs.and_then(|rootfs| rootfs.tree.file(dir.join("libcuda.so.1")).ok()?).is_some()
    };
    let hosts = format!("the driver {}", host.driver);
    let (from, why) = if let Some(dir) = ahead.find(has_one).map(Path::display) {
        ("image", format!("LD_LIBRARY_PATH names {dir}, which comes before all that rungpu does"))
    } else if !requested.request.capabilities.intersects(Capabilities::CUDA_OR_DRAWING) {
        ("none", "it takes the capability compute, video, graphics or display".into())
    } else if let Some((compat, verdict)) = compat {
        let its = format!("{} in {}", compat.version, compat.dir.display());
        match verdict {
            Ok(note) => ("compat", format!("{its} is newer than {hosts}, and works with it{note}")),
            Err(why) => ("host", format!("{hosts}; not {its}, since {why}")),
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
