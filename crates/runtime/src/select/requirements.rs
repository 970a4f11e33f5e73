//! Refusing a container that cannot work on this driver or these GPUs.

use anyhow::{Result, bail};

use crate::driver::Host;
use crate::gpu::Device;
use crate::request::requirement::{Facts, GpuFacts, Requirement, Value};
use crate::text::Quoted;

/// Every requirement must hold for every device.
pub fn check(requirements: &[Requirement], host: &Host, devices: &[Device]) -> Result<()> {
    let each = devices.iter().copied().map(Some);
    for device in each.chain(devices.is_empty().then_some(None)) {
        let facts = facts(host, device);
        if let Some(unmet) = requirements.iter().find(|requirement| !requirement.holds(&facts)) {
            let skip = "set NVIDIA_DISABLE_REQUIRE=1 to skip this check";
            if let Err(invalid) = unmet.validate() {
                bail!("{invalid}; correct it, or {skip}");
            }
            bail!("{}, or {skip}", explain(unmet, &facts, device));
        }
    }
    Ok(())
}

/// The alternative by which a requirement holds.
pub fn holds_by<'a>(
    requirement: &'a Requirement,
    host: &Host,
    device: Option<Device>,
) -> Option<&'a str> {
    requirement.holds_by(&facts(host, device))
}

pub fn facts<'a>(host: &'a Host, device: Option<Device<'a>>) -> Facts<'a> {
    Facts {
        cuda: host.cuda.as_ref(),
        driver: &host.driver,
        gpu: device.map(|device| GpuFacts {
            arch: device.gpu.arch.as_ref(),
            target: device.gpu.target.as_deref(),
            brand: device.gpu.brand.name(),
            memory: device.memory(),
            model: &device.gpu.model,
            profile: device.mig.map_or("", |mig| &mig.profile),
        }),
    }
}

/// Speaks of the first alternative: images put what they need there, and exceptions after it.
fn explain(unmet: &Requirement, facts: &Facts, device: Option<Device>) -> String {
    let first = unmet.alternatives.first();
    let terms = first.into_iter().flat_map(|first| first.terms.iter().flatten());
    let failed = terms.into_iter().find(|term| !term.holds(facts)).map(|term| &term.value);
    let driver = facts.driver;
    let found = match (failed, device) {
        (Some(Value::Cuda(_)), _) => format!(
            "the host's driver {driver} sets the limit at CUDA {}; upgrade the driver, use an \
             image for that CUDA",
            facts.cuda.map_or("(unknown)", |cuda| cuda.as_str())
        ),
        (Some(Value::Driver(_)), _) | (_, None) => {
            format!("the host's driver is {driver}; change the driver or the image")
        }
        (_, Some(device)) => format!(
            "GPU {device} ({}) has arch {} and brand {}; choose another GPU or image",
            device.gpu.model,
            device.gpu.arch_name(),
            device.gpu.brand.name()
        ),
    };
    let others = match unmet.alternatives.len() {
        0 | 1 => "",
        _ => " (and its other alternatives do not hold either)",
    };
    let need = Quoted(first.map_or("", |first| &first.text));
    format!("{} needs {need}{others}, but {found}", unmet.origin)
}
