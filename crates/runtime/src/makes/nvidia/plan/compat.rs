//! CUDA forward compatibility: when the image's newer libcuda may run on the host's module.

use serde::Deserialize;

use super::{Compat, Inputs, wants};
use crate::gpu::Device;
use crate::request::Capabilities;
use crate::version::Version;

/// What a compat libcuda says of itself.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Note {
    /// The driver branches that it works on.
    #[serde(alias = "Driver")]
    driver: Vec<u32>,
    /// The brands that it works on.
    #[serde(alias = "Device")]
    device: Vec<u32>,
}

pub fn obstacle_for(inputs: &Inputs, compat: &Compat) -> Option<String> {
    let obstacle = if !inputs.cuda_compat {
        Some("cuda-compat is off in the config".into())
    } else if inputs.host.lacks_compat {
        Some("this host's kind of driver has no forward compatibility".into())
    } else if !wants(inputs, Capabilities::CUDA) {
        Some("that takes the capability compute or video".into())
    } else {
        obstacle(compat, &inputs.host.driver, inputs.devices)
    };
    let (version, dir) = (&compat.version, compat.dir.display());
    match &obstacle {
        Some(why) => log::debug!("not using libcuda {version} in {dir}: {why}"),
        None => log::debug!("using libcuda {version} in {dir} for forward compatibility"),
    }
    obstacle
}

/// Why it cannot be used, unless it can.
pub fn obstacle(compat: &Compat, driver: &Version, devices: &[Device]) -> Option<String> {
    let note = compat.note.as_ref().and_then(|json| serde_json::from_slice::<Note>(json).ok());
    let note = note.unwrap_or_default();
    let branch_fits = match note.driver.as_slice() {
        [] => compat.version.major() > driver.major(),
        branches => branches.contains(&driver.major()),
    };
    // The list of brands is older than a brand that is new, and so says nothing of it.
    let mut judged = devices.iter().map(|device| device.gpu).filter(|gpu| gpu.brand.is_known());
    let unfit = judged.find(|gpu| match note.device.as_slice() {
        [] => gpu.brand.is_consumer(),
        brands => !brands.contains(&gpu.brand.0),
    });
    if compat.version <= *driver {
        Some(format!("the host's driver {driver} is not older"))
    } else if !branch_fits {
        Some(format!("it is not made for the host's driver {driver}"))
    } else {
        unfit.map(|gpu| {
            format!("GPU {} ({}) has no forward compatibility", gpu.index, gpu.brand.name())
        })
    }
}
