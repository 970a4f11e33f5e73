//! The checks, in the order in which a start depends on them.

use std::path::{Path, PathBuf};

use rungpu_linux::cgroupfs::Cgroupfs;
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::{Device, Vendor};
use rungpu_runtime::oci::runtime;
use rungpu_runtime::{cdi, makes, text};

use super::findings::Check;
use crate::engine::{Engine, is_kubernetes_node};
use crate::specs;

pub fn config(mut check: Check, loaded: &Loaded) {
    if let Some((path, error)) = loaded.error() {
        check.error(error, edit(path));
    }
    if let Some(path) = &loaded.nvidia_path {
        loaded.warnings().for_each(|warning| check.warning(warning, edit(path)));
        // NVIDIA's guide has it set for rootless engines, so a warning at each start would be noise.
        if loaded.nvidia.has_no_cgroups {
            let message = format!(
                "{} sets no-cgroups, but rungpu still lets root's containers open the GPUs that \
                 they ask for; rootless ones work without that key",
                path.display()
            );
            check.warning(message, edit(path));
        }
    }
    let files = loaded.path.iter().chain(&loaded.nvidia_path);
    let files = Vec::from_iter(files.map(|path| path.display().to_string()));
    check.ok(if files.is_empty() { "the defaults".into() } else { files.join(" over ") });
}

pub fn runtime(mut check: Check, config: &Config) {
    match runtime::find(&config.runtimes) {
        Ok(path) => check.ok(path.display()),
        Err(error) => check.error(error, "apt install runc"),
    }
}

pub fn cgroups(mut check: Check) {
    match Cgroupfs::filtering() {
        Some(Cgroupfs::V1) => check.ok("v1"),
        Some(Cgroupfs::V2) => check.ok("v2"),
        None => check.error(
            "no cgroup that filters devices is mounted, so containers cannot be kept from GPUs",
            "mount -t cgroup2 none /sys/fs/cgroup",
        ),
    }
}

pub fn engine(mut check: Check, engine: Engine, config: &Config) {
    let (name, path) = (engine.name(), engine.config_path());
    let (register, shown) = (format!("rungpuctl register {name}"), path.display());
    let programs = match engine.registered_programs(&path) {
        Ok(programs) => programs,
        Err(error) => return check.error(error, edit(&path)),
    };
    // A user's engine also reads what the system has registered.
    let is_registered = |path: &PathBuf| {
        engine.registered_programs(path).is_ok_and(|programs| !programs.is_empty())
    };
    if programs.is_empty()
        && !engine.config_paths().iter().chain([&engine.system_config_path()]).any(is_registered)
    {
        if engine == Engine::Containerd && !is_kubernetes_node() {
            return check.ok("only Kubernetes would need rungpu in its config");
        }
        let is_for_people = matches!(engine, Engine::Docker | Engine::Podman);
        let fix = if is_for_people { "sudo rungpuctl setup" } else { &register };
        check.warning(format!("rungpu is not in {shown}"), fix);
    }
    if let Some(gone) = programs.iter().find(|&program| runtime::find(&[program]).is_err()) {
        let fix = format!("rungpuctl unregister {name} && {register}");
        check.error(format!("{shown} names {gone}, which is gone"), fix);
    }
    if engine == Engine::Docker {
        super::docker::check(&mut check, config);
    }
    check.ok(format!("registered in {shown}"));
}

pub fn cdi_specs(mut check: Check, config: &Config, hosts: &[Host]) {
    let served = makes::served(config);
    let mut count = 0;
    let specs = cdi::installed(&config.policy.cdi_spec_dirs);
    let sound =
        Vec::from_iter(specs.iter().filter_map(|(path, spec)| Some((path, spec.as_ref().ok()?))));
    for ((first, ours), (second, theirs)) in
        sound.iter().flat_map(|a| sound.iter().map(move |b| (a, b)))
    {
        if let Some(name) = (first < second && first.parent() == second.parent())
            .then(|| ours.clash(theirs))
            .flatten()
        {
            let [first, second] = [first, second].map(|path| path.to_string_lossy());
            let message = format!(
                "{first} and {second} both define {name}, so engines use neither; keep one of them"
            );
            check.error(message, format!("mv {0} {0}.off", text::shell_word(&first)));
        }
    }
    for (path, spec) in specs {
        let shown = path.display();
        match spec {
            Ok(spec) => {
                let Some(of) = specs::vendor_of(&spec).filter(|it| served.contains(it)) else {
                    continue;
                };
                count += 1;
                let host = hosts.iter().find(|host| host.vendor == of);
                if let Some(why) = staleness(&spec, host) {
                    let fix = format!("rungpuctl cdi{} --output {shown}", vendor_flag(of, config));
                    check.error(format!("{shown} is stale: {why}"), fix);
                }
            }
            // It may be another vendor's.
            Err(error) => check.warning(format!("{shown} cannot be read: {error}"), edit(&path)),
        }
    }
    let kinds = Vec::from_iter(served.iter().map(|vendor| vendor.names().cdi_kind));
    check.ok(format!("{count} specs of {}", kinds.join(" and ")));
}

fn vendor_flag(vendor: Vendor, config: &Config) -> String {
    if config.vendors.is_secondary(vendor) {
        format!(" --vendor {}", vendor.name())
    } else {
        String::new()
    }
}

fn staleness(spec: &cdi::Spec, host: Option<&Host>) -> Option<String> {
    if let Some(file) = spec.host_paths().find(|file| !file.exists()) {
        return Some(format!("{} is gone", file.display()));
    }
    let host = host?;
    let has_moved = |listed: &&cdi::Device| {
        let has_node = |device: Device| {
            let node = PathBuf::from(device.gpu.node());
            listed.container_edits.device_nodes.iter().any(|its| its.path == node)
        };
        !host.device(&listed.name).is_some_and(has_node)
    };
    // Only a UUID says which GPU was meant.
    let moved = spec.devices.iter().filter(|listed| listed.name.contains('-')).find(has_moved)?;
    Some(format!("{} has moved or is gone", moved.name))
}

pub fn edit(path: &Path) -> String {
    format!("sudoedit {}", text::shell_word(&path.to_string_lossy()))
}
