//! Whether Podman's users get their GPUs on a server that is shared out. Where they do not, Podman
//! starts their containers all the same, and says nothing.

use rungpu_runtime::config::Config;
use rungpu_runtime::{cdi, makes};

use super::findings::Check;
use crate::engine::podman;

/// Earlier releases take `--gpus` and do nothing with it.
const FIRST_WITH_GPUS_FLAG: u32 = 5;

pub fn check(mut check: Check, config: &Config) {
    let settings = &config.allocator;
    if !settings.engine_counts && settings.default_count.is_none() {
        return;
    }
    if podman::shim_is_default().is_ok_and(|is_default| !is_default) {
        check.warning(
            "rungpu is not Podman's default runtime, so a container that has RUNGPU_COUNT or \
             RUNGPU_LEASE gets no GPU unless it is started with --runtime rungpu",
            "rungpuctl register podman --default",
        );
    }
    let names = makes::first(config).names();
    let Some(version) = podman::version() else { return };
    if version.major() < FIRST_WITH_GPUS_FLAG {
        check.warning(
            format!(
                "Podman {version} ignores --gpus, and may start such a container with no GPU; tell \
                 its users to ask for a count"
            ),
            format!("podman run --rm -e RUNGPU_COUNT=1 debian {}", names.trial),
        );
    } else if !cdi::has_kind(names.cdi_kind, &config.policy.cdi_spec_dirs) {
        check.warning(
            format!(
                "`podman run --gpus` will fail, because there is no CDI spec of {}",
                names.cdi_kind
            ),
            "rungpuctl cdi --output /etc/cdi/rungpu.json",
        );
    }
}
