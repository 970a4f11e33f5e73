//! What NVIDIA's variables, mounts and annotations mean.

mod features;
mod list;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail, ensure};

use crate::cdi;
use crate::gpu::Vendor;
use crate::request::{
    Capabilities, Container, DeviceList, Environment, List, NvidiaOptions, OnUnmet, Policy,
    Reading, Request, Selection, requirement,
};

pub use features::{check_mig_right, memory_limits, parse_imex_channels};
pub use list::{is_asked_for, is_insisted_on};

const CAPABILITIES: &str = "NVIDIA_DRIVER_CAPABILITIES";
const MANIFEST_VARIABLES: [&str; 3] =
    ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"];

/// All that a container asks for. `None` if it wants nothing of the driver.
pub fn read(container: &Container, reading: Reading, policy: &Policy) -> Result<Option<Request>> {
    let Some(List { origin, items }) = list::of(container, policy)? else { return Ok(None) };
    let (cdi_names, items) = list::split_off_cdi(&items, default_kind(policy));
    let devices = DeviceList::parse(origin, &items)?;
    let selection = Selection::read(devices, origin, &container.env)?;
    // A CDI name stands for the whole driver.
    let parts = if cdi_names.is_empty() { reading } else { Reading::Everything };
    let request = for_selection(container, selection, parts, policy)?;
    Ok(Some(Request { cdi_names, reading, ..request }))
}

/// A host that is set to CDI and has no spec of the usual kind gets its GPUs all the same.
fn default_kind(policy: &Policy) -> &str {
    let usual = Vendor::Nvidia.names().cdi_kind;
    let has_spec = || cdi::has_kind(usual, &policy.cdi_spec_dirs);
    if policy.cdi_default_kind == usual && !has_spec() { "" } else { &policy.cdi_default_kind }
}

/// These GPUs, with the parts of the driver that the container's variables ask for.
pub fn for_selection(
    container: &Container,
    selection: Selection,
    reading: Reading,
    policy: &Policy,
) -> Result<Request> {
    let (capabilities, on_unmet) = match reading {
        Reading::Plain => (capabilities(&container.env, policy)?, OnUnmet::Refuse),
        Reading::Everything | Reading::Cdi => (policy.allow_capabilities, OnUnmet::Warn),
        Reading::Nodes => {
            return Ok(Request { reading, ..Request::new(Vendor::Nvidia, selection) });
        }
    };
    let mut requirements = requirement::of_image(&container.env)?;
    if !policy.check_requirements {
        requirements.clear();
    }
    let channels = list::imex_channels(container, policy);
    let nvidia = NvidiaOptions {
        capabilities,
        requirements,
        on_unmet,
        imex_channels: parse_imex_channels(list::IMEX_CHANNELS, &channels)?,
        features: features::read(container, &selection.devices)?,
        ..options_of(container)?
    };
    Ok(Request { reading, nvidia, ..Request::new(Vendor::Nvidia, selection) })
}

/// What follows from the container, whichever parts of the driver it is to get.
pub fn options_of(container: &Container) -> Result<NvidiaOptions> {
    let env = &container.env;
    Ok(NvidiaOptions {
        memory_limits: memory_limits(env)?,
        names_manifests: MANIFEST_VARIABLES.iter().any(|name| env.filled(name).is_some()),
        library_path: env.filled("LD_LIBRARY_PATH").unwrap_or_default().into(),
        may_cover_proc: !container.has_uncovered_proc,
        ..NvidiaOptions::default()
    })
}

fn capabilities(env: &Environment, policy: &Policy) -> Result<Capabilities> {
    let allowed = policy.allow_capabilities;
    let items = match env.list(CAPABILITIES) {
        None if env.legacy_cuda().is_some() => return Ok(allowed),
        Some(items) if !items.is_empty() => items,
        _ => return Ok(Capabilities::DEFAULT.intersection(allowed)),
    };
    let asked = match Capabilities::parse(&items) {
        Ok(asked) => asked,
        Err(error) => bail!("{CAPABILITIES} names {error}"),
    };
    let refused = asked.difference(allowed);
    ensure!(
        refused.is_empty() || asked == Capabilities::all(),
        "{CAPABILITIES} names {refused}, but this host allows only {allowed} (allow-capabilities \
         in rungpu's config)"
    );
    Ok(asked.intersection(allowed))
}
