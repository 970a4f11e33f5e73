//! `rungpuctl doctor`: what keeps containers from their GPUs here, and how to mend it.

mod amd;
mod checks;
mod docker;
mod fence;
mod findings;
mod ledger;
mod nvidia;
mod podman;
mod scheduler;
mod selinux;
mod spelling;

use clap::ValueEnum;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes;

use crate::engine::Engine;

pub use findings::{Check, Findings};

/// The findings, and the part of the host of each vendor whose driver answers. It leaves nothing changed.
pub fn examine(loaded: &Loaded) -> (Findings, Vec<Host>) {
    let config = &loaded.lenient().without_loading();
    let mut found = Findings::default();
    checks::config(found.of("config"), loaded);
    spelling::check(found.of("spelling"), loaded);
    checks::runtime(found.of("runtime"), config);
    checks::cgroups(found.of("cgroups"));
    let served = makes::served(config);
    let mut hosts = Vec::new();
    for vendor in &served {
        hosts.extend(match vendor {
            Vendor::Nvidia => nvidia::examine(&mut found, config),
            Vendor::Amd => amd::examine(&mut found, config),
        });
    }
    selinux::check(found.of("selinux"), &served);
    for &engine in Engine::value_variants().iter().filter(|engine| engine.is_installed()) {
        checks::engine(found.of(engine.name()), engine, config);
    }
    if Engine::Podman.is_installed() {
        podman::check(found.of("podman"), config);
    }
    checks::cdi_specs(found.of("cdi"), config, &hosts);
    scheduler::check(found.of("scheduler"), config);
    ledger::check(found.of("ledger"), &served);
    ledger::sharing(found.of("sharing"), config);
    fence::check(found.of("fence"), config, &hosts);
    (found, hosts)
}

/// Only what is ambiguous or wrong in the config. It says nothing if nothing is.
pub fn examine_spelling(loaded: &Loaded) -> Findings {
    let mut found = Findings::default();
    if let Some((path, error)) = loaded.error() {
        found.of("config").error(error, checks::edit(path));
    }
    spelling::check(found.of("spelling"), loaded);
    found
}
