//! `rungpuctl explain`: what a container would get, and why. It changes nothing.

mod libcuda;
mod report;

use std::path::Path;

use anyhow::Result;
use rungpu_linux::life::Life;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::container::Rootfs;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::oci::bundle::{Bundle, SPEC_NAME};
use rungpu_runtime::plan::{Action, Step};
use rungpu_runtime::request::{COUNT, Container};
use rungpu_runtime::select;
use rungpu_runtime::start::{self, Assignment, Caller, Resolved};

use report::{Gpu, Report, Requirement};

/// For the bundle, or for an empty image, with these further variables. `None` if such a container
/// asks for no GPU.
pub fn explain(bundle: Option<&Path>, env: &[String], loaded: &Loaded) -> Result<Option<Report>> {
    let mut container = match bundle {
        Some(dir) => open(dir)?,
        None => Container { id: Some(String::new()), ..Container::default() },
    };
    container.env = container.env.with(env);
    let Some(start) = start::read(&container, Caller::preview(), loaded)? else {
        return Ok(None);
    };
    if start.has_only_unknown_nodes()? {
        return Ok(None);
    }
    let rootfs = if bundle.is_some() { Some(Rootfs::open(&container)?) } else { None };
    let assignment = start.resolve()?.assign(Life::ours()?)?;
    describe(&assignment, rootfs.as_ref()).map(Some)
}

fn open(dir: &Path) -> Result<Container> {
    let mut bundle = Bundle::open(dir, Path::new(SPEC_NAME))?;
    let was_granted_before = bundle.revoke()?;
    Ok(Container { was_granted_before, ..bundle.container("")? })
}

fn describe(assignment: &Assignment, rootfs: Option<&Rootfs>) -> Result<Report> {
    let resolved = &assignment.resolved;
    let Resolved { host, selection, .. } = resolved;
    let request = &resolved.start.request;
    let devices = assignment.devices()?;
    let plan = resolved.delivery(&devices)?.whole_plan(rootfs)?;
    let requirements = request.nvidia.requirements.iter().map(|requirement| Requirement {
        variable: requirement.origin.clone(),
        holds_by: select::holds_by(requirement, host, devices.first().copied()).map(str::to_owned),
    });
    let steps = plan.steps.iter().filter(|step| is_possible(step));
    Ok(Report {
        requested: true,
        vendor: request.vendor,
        origin: if selection.number().is_some() { COUNT } else { selection.origin },
        gpus: devices.iter().map(Gpu::of).collect(),
        hold: resolved.hold()?.name(),
        capabilities: request.nvidia.capabilities.to_string(),
        requirements: requirements.collect(),
        libcuda: match request.vendor {
            Vendor::Nvidia if !request.wants_no_driver() => {
                Some(libcuda::loaded(&resolved.inputs(&devices), rootfs)?)
            }
            Vendor::Nvidia | Vendor::Amd => None,
        },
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
