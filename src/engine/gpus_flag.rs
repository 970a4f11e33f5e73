//! What keeps `docker run --gpus` from reaching us. Compose's `devices` with `gpu` is the same flag.

use rungpu_runtime::config::Config;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::version::Version;
use rungpu_runtime::{cdi, makes};

use super::docker::Runtimes;
use super::{Engine, dockerd, is_ours};

#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    NoCompatPackage(Vendor),
    /// The maker's own toolkit has the names that Docker looks for.
    Toolkit(Vendor),
    NotRestarted,
    /// The daemon is older than the package, and has not been asked.
    PerhapsNotRestarted,
    TooOldForAmd,
    NoSpecForAmd,
    NotDefaultForAmd,
    NvidiasNamesOnAmd,
}

impl Obstacle {
    /// It may have the daemon try a container, which is removed again.
    pub fn here(config: &Config) -> Option<Self> {
        match Self::without_asking(config)? {
            Self::PerhapsNotRestarted => match dockerd::knows_gpus_flag() {
                Ok(knows) => (!knows).then_some(Self::NotRestarted),
                Err(error) => {
                    log::debug!("{error:#}");
                    Some(Self::PerhapsNotRestarted)
                }
            },
            other => Some(other),
        }
    }

    pub fn without_asking(config: &Config) -> Option<Self> {
        match makes::first(config) {
            Vendor::Nvidia => with_program_of(Vendor::Nvidia),
            Vendor::Amd => for_amd(config),
        }
    }
}

fn for_amd(config: &Config) -> Option<Obstacle> {
    if runtime::find(&[Vendor::Nvidia.names().docker_looks_for, "nvidia-cdi-hook"]).is_ok() {
        return Some(Obstacle::NvidiasNamesOnAmd);
    }
    let version = dockerd::version();
    let is_at_least = |major, minor| version >= Some(Version::new(major, minor));
    if version.is_some() && !is_at_least(28, 3) {
        return Some(Obstacle::TooOldForAmd);
    }
    // With AMD's program Docker only sets the variable, and adds no hook.
    let runtimes = Runtimes::in_file(&Engine::Docker.config_path());
    let is_default = runtimes.is_ok_and(|runtimes| runtimes.is_shim_the_default());
    let of_program = with_program_of(Vendor::Amd);
    if is_at_least(29, 3) {
        let has_spec = cdi::has_kind(Vendor::Amd.names().cdi_kind, &config.policy.cdi_spec_dirs);
        let works = has_spec || is_default && of_program.is_none();
        return (!works).then_some(Obstacle::NoSpecForAmd);
    }
    of_program.or((!is_default).then_some(Obstacle::NotDefaultForAmd))
}

fn with_program_of(vendor: Vendor) -> Option<Obstacle> {
    let Ok(program) = runtime::find(&[vendor.names().docker_looks_for]) else {
        return Some(Obstacle::NoCompatPackage(vendor));
    };
    if !is_ours(&program) {
        return Some(Obstacle::Toolkit(vendor));
    }
    // An older daemon may still have found the toolkit's program, or that of an earlier package.
    dockerd::is_older_than(&program).then_some(Obstacle::PerhapsNotRestarted)
}
