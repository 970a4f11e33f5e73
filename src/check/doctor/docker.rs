//! Whether each usual way of asking Docker for a GPU works, in its config and in the running daemon.

use rungpu_linux::user;
use rungpu_runtime::config::Config;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::makes;

use super::findings::Check;
use crate::engine::docker::Runtimes;
use crate::engine::gpus_flag::Obstacle;
use crate::engine::{Engine, dockerd};

const SETUP: &str = "sudo rungpuctl setup";
const RELOAD: &str = "sudo systemctl reload docker";

pub fn check(check: &mut Check, config: &Config) {
    if let Ok(configured) = Runtimes::in_file(&Engine::Docker.config_path()) {
        runtimes(check, &configured, config);
    }
    if let Some(obstacle) = Obstacle::here(config) {
        gpus_flag(check, obstacle);
    }
}

fn runtimes(check: &mut Check, configured: &Runtimes, config: &Config) {
    let loaded = match dockerd::is_running().then(dockerd::runtimes).transpose() {
        Ok(loaded) => loaded,
        Err(error) => {
            // Most users may not ask it.
            if user::is_admin() {
                let message =
                    format!("{error:#}, so it may not have the runtimes that are in its config");
                check.warning(message, RELOAD);
            }
            None
        }
    };
    if loaded.as_ref().is_some_and(|loaded| !loaded.has_all_of(configured)) {
        let message = "the running Docker does not have the runtimes that are in its config";
        check.warning(message, RELOAD);
    }
    for name in makes::served(config).into_iter().map(Vendor::name) {
        // A flag of dockerd's can add one too.
        if loaded.iter().chain([configured]).all(|it| !it.programs.contains_key(name)) {
            let message = format!(
                "Docker has no runtime {name}, so `--runtime {name}` and Compose's `runtime: {name}` \
                 will fail"
            );
            check.warning(message, SETUP);
        }
    }
}

fn gpus_flag(check: &mut Check, obstacle: Obstacle) {
    let install = |vendor: Vendor| {
        format!("sudo apt install ./dist/rungpu-{}-compat_*.deb && {SETUP}", vendor.name())
    };
    let fails = "`docker run --gpus` will fail";
    let (message, fix) = match obstacle {
        Obstacle::NoCompatPackage(vendor) => {
            let name = vendor.name();
            (
                format!("{fails}, because the package rungpu-{name}-compat is missing"),
                install(vendor),
            )
        }
        Obstacle::Toolkit(vendor) => (
            format!(
                "`docker run --gpus` goes to {}'s own toolkit, which keeps no jobs apart; the package \
                 rungpu-{}-compat takes its place",
                vendor.names().title,
                vendor.name()
            ),
            install(vendor),
        ),
        Obstacle::NotRestarted => (
            format!("{fails} until Docker is restarted, which stops its containers"),
            "sudo systemctl restart docker".into(),
        ),
        Obstacle::PerhapsNotRestarted => (
            "Docker has run since before the compat package was installed, and cannot be asked \
             whether it knows --gpus"
                .into(),
            "sudo rungpuctl doctor".into(),
        ),
        Obstacle::TooOldForAmd => (
            format!("{fails}, because Docker knows AMD's GPUs only from 28.3; use the variable"),
            "docker run --rm --runtime rungpu -e AMD_VISIBLE_DEVICES=all debian ls /dev/dri".into(),
        ),
        Obstacle::NoSpecForAmd => {
            (format!("{fails}, because there is no CDI spec of amd.com/gpu"), SETUP.into())
        }
        Obstacle::NotDefaultForAmd => (
            "`docker run --gpus` will give no GPU, because rungpu is not the default runtime"
                .into(),
            "sudo rungpuctl register docker --default && sudo systemctl reload docker".into(),
        ),
        Obstacle::NvidiasNamesOnAmd => (
            format!("{fails}, because Docker finds NVIDIA's programs and asks for NVIDIA's GPUs"),
            "sudo apt remove rungpu-nvidia-compat nvidia-container-toolkit".into(),
        ),
    };
    check.warning(message, fix);
}
