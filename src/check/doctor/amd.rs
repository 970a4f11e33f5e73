//! What `rungpuctl doctor` checks of AMD's driver.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{Gid, Group};
use rungpu_linux::{file, user};
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::gpu::{Gpu, Vendor};
use rungpu_runtime::makes::amd::nodes::KFD;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::{makes, state, text};
use rustix::fs::Access;
use rustix::io::Errno;
use serde_json::Value;

use super::{Check, Findings};
use crate::engine::Engine;

/// With one of these on its path, Docker takes `--gpus` to mean NVIDIA's.
const HIDE_AMD_FROM_DOCKER: [&str; 2] = ["nvidia-container-runtime-hook", "nvidia-cdi-hook"];

pub fn examine(found: &mut Findings, config: &Config) -> Option<Host> {
    if !makes::of(Vendor::Amd).has_driver(config) {
        found.of("module").error("the amdgpu module is not loaded", "modprobe amdgpu");
        return None;
    }
    let host = match makes::discover(Vendor::Amd, config, Refresh::Always) {
        Ok(host) => host,
        Err(error) => {
            found.of("module").error(error, "dmesg | grep -E 'amdgpu|kfd'");
            return None;
        }
    };
    found.of("module").ok(format!("amdgpu {}", host.driver));
    gpus(found.of("gpus"), &host);
    device_nodes(found.of("nodes"), &host);
    if Engine::Docker.is_installed() && makes::first(config) == Vendor::Amd {
        docker(&mut found.of("docker"));
    }
    Some(host)
}

fn gpus(mut check: Check, host: &Host) {
    for gpu in &host.missing {
        if gpu.is_lost() {
            check.error(gpu, "dmesg | grep -E 'amdgpu|kfd'");
        } else {
            check.warning(gpu, "cat /proc/self/cgroup");
        }
    }
    if host.gpus.is_empty() && host.missing.is_empty() {
        check.error("the driver finds no GPU", "lspci -k -d 1002:");
    }
    check.ok(format!("{} of AMD's answer", host.gpus.len()));
}

fn device_nodes(mut check: Check, host: &Host) {
    let needed = [KFD.to_owned()].into_iter().chain(host.gpus.iter().map(Gpu::node));
    let missing = Vec::from_iter(needed.filter(|node| !Path::new(node).exists()));
    if !missing.is_empty() {
        let message = format!("the kernel has not made {}", missing.join(", "));
        return check.error(message, "findmnt /dev; udevadm trigger -s kfd -s drm");
    }
    if rustix::fs::access(KFD, Access::READ_OK | Access::WRITE_OK) == Err(Errno::ACCESS) {
        let gid = Path::new(KFD).metadata().map_or(0, |node| node.gid());
        let group = Group::from_gid(Gid::from_raw(gid)).ok().flatten();
        let group = group.map_or(gid.to_string(), |group| group.name);
        let message = format!(
            "you may not open {KFD}, and so neither may your programs and rootless containers; \
             join the group {group}, and log in again"
        );
        let name = state::user_name(user::host_uid());
        let [group, name] = [&group, &name].map(|word| text::shell_word(word));
        check.warning(message, format!("sudo usermod -aG {group} {name}"));
    }
    check.ok("all of AMD's are there");
}

fn docker(check: &mut Check) {
    if let Ok(path) = runtime::find(&HIDE_AMD_FROM_DOCKER) {
        let message = format!(
            "`docker run --gpus` will ask for NVIDIA's GPUs and not for AMD's, because Docker finds \
             {}; remove the package that has it, and restart Docker",
            path.display()
        );
        check.warning(message, format!("dpkg -S {}", text::shell_word(&path.to_string_lossy())));
    } else if runtime::find(&[Vendor::Amd.names().docker_looks_for]).is_ok()
        && !has_default_runtime()
    {
        check.warning(
            "`docker run --gpus` will start containers without GPUs unless it also has `--runtime \
             rungpu`, because for AMD that flag only sets a variable",
            "rungpuctl register docker --default",
        );
    }
}

fn has_default_runtime() -> bool {
    let text = file::read_text(Engine::Docker.config_path(), 1 << 20).unwrap_or_default();
    let settings: Value = serde_json::from_str(&text).unwrap_or_default();
    settings.get("default-runtime").is_some_and(|name| name != "runc")
}
