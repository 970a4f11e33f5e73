//! The devices beside GPUs that a container can ask for, and the limits on its GPU memory.

use anyhow::{Context, Result, bail, ensure};

use crate::logging::TO_USER;
use crate::request::{Container, DeviceList, Environment, Feature, MEMORY_LIMIT};
use crate::text::{self, Quoted};

const MEMORY_REQUEST: &str = "NVIDIA_GPU_MEMORY_REQUEST";
const MAX_IMEX_CHANNELS: usize = 64;

pub(super) fn read(container: &Container, devices: &DeviceList) -> Result<Vec<Feature>> {
    let mut features = Vec::new();
    for (name, feature) in [
        ("NVIDIA_GDS", Feature::Gds),
        ("NVIDIA_MOFED", Feature::Mofed),
        ("NVIDIA_NVSWITCH", Feature::Nvswitch),
        ("NVIDIA_GDRCOPY", Feature::Gdrcopy),
    ] {
        if container.env.switch(name)? {
            features.push(feature);
        }
    }
    for (name, feature) in [
        ("NVIDIA_MIG_CONFIG_DEVICES", Feature::MigConfig),
        ("NVIDIA_MIG_MONITOR_DEVICES", Feature::MigMonitor),
    ] {
        let Some(value) = container.env.filled(name) else { continue };
        check_mig_right(name, value, devices)?;
        ensure!(
            container.privileged,
            "{name} needs a privileged container: add CAP_SYS_ADMIN, or unset the variable"
        );
        features.push(feature);
    }
    let jetpack = container.env.filled("NVIDIA_REQUIRE_JETPACK");
    if jetpack.is_some_and(|value| value.eq_ignore_ascii_case("csv-mounts=all")) {
        features.push(Feature::ExtraFiles);
    }
    Ok(features)
}

/// `name` is the variable or the flag that asks for the right to change or to watch MIG.
pub fn check_mig_right(name: &str, value: &str, devices: &DeviceList) -> Result<()> {
    let shown = Quoted(value);
    ensure!(value.eq_ignore_ascii_case("all"), "{name} is {shown}, but only `all` is valid");
    ensure!(
        !devices.names_mig(),
        "{name} cannot be used with single MIG devices: ask for their GPUs instead"
    );
    Ok(())
}

pub fn parse_imex_channels(origin: &str, items: &[&str]) -> Result<Vec<u32>> {
    let mut channels = Vec::new();
    for item in items {
        let lower = item.to_ascii_lowercase();
        let id = lower.trim_start_matches("imex/").trim_start_matches("channel");
        match text::number::<u32>(id) {
            Some(channel) if channel < 1 << 20 => channels.push(channel),
            // A channel is a secret shared by one job, so `all` has never meant any.
            _ if matches!(id, "all" | "none" | "void") => {}
            _ => bail!("{origin} names {}, but a channel is a number below 1048576", Quoted(item)),
        }
    }
    channels.sort_unstable();
    channels.dedup();
    ensure!(
        channels.len() <= MAX_IMEX_CHANNELS,
        "{origin} names more than {MAX_IMEX_CHANNELS} channels"
    );
    Ok(channels)
}

/// NVIDIA's soft and hard limit on the memory of each GPU, in bytes. A soft one of 0 is none.
pub fn memory_limits(env: &Environment) -> Result<Option<[u64; 2]>> {
    let Some(hard) = mebibytes(env, MEMORY_LIMIT)? else {
        if env.filled(MEMORY_REQUEST).is_some() {
            log::warn!(target: TO_USER, "{MEMORY_REQUEST} has no effect without {MEMORY_LIMIT}");
        }
        return Ok(None);
    };
    let soft = mebibytes(env, MEMORY_REQUEST)?.unwrap_or(0);
    ensure!(soft <= hard, "{MEMORY_REQUEST} is larger than {MEMORY_LIMIT}");
    Ok(Some([soft, hard]))
}

fn mebibytes(env: &Environment, name: &str) -> Result<Option<u64>> {
    let Some(value) = env.filled(name) else { return Ok(None) };
    let size: u32 = text::number(value)
        .with_context(|| format!("{name} is {}, but it is a whole number of MiB", Quoted(value)))?;
    Ok(Some(u64::from(size) << 20))
}
