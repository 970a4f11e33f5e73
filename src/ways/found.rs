//! What the host's processes tell of running containers, without any record.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use rungpu_linux::tree::{Node, Tree, split};
use rungpu_linux::{file, mountinfo, processes};
use rungpu_runtime::container::LINK_DIRS;
use rungpu_runtime::gpu::{Minor, Vendor};
use rungpu_runtime::request::{Container, Environment};
use rustix::fs::CWD;

pub struct Running {
    /// Its oldest process.
    pub pid: u32,
    /// The GPUs whose nodes it has. Only its owner and root can see them.
    pub gpus: Vec<(Vendor, Minor)>,
}

pub fn served(vendors: &[Vendor]) -> Vec<Running> {
    let mut all = Vec::from_iter(processes::all().filter(|(_, stat)| !processes::is_dead(stat)));
    all.sort_by_key(|(pid, stat)| (stat.starttime, *pid));
    let mut seen = HashSet::from([processes::mounts("self"), None]);
    let firsts =
        all.into_iter().map(|(pid, _)| pid).filter(|pid| seen.insert(processes::mounts(pid)));
    let is_ours = |mount: &mountinfo::Mount| {
        mount.fs_type == "tmpfs" && LINK_DIRS.iter().any(|dir| mount.point == Path::new(dir))
    };
    let ours = firsts.filter(|pid| mountinfo::of(*pid).iter().any(is_ours));
    let gpus = |pid| vendors.iter().flat_map(move |vendor| gpus(pid, *vendor).unwrap_or_default());
    ours.map(|pid| Running { pid, gpus: gpus(pid).collect() }).collect()
}

fn gpus(pid: u32, vendor: Vendor) -> Option<Vec<(Vendor, Minor)>> {
    let (path, _) = split(Path::new(vendor.names().node_prefix))?;
    let dir = Tree::new(Node::at(CWD, format!("/proc/{pid}/root")).ok()?).dir(path).ok()??;
    let minors = dir.names().ok()?.take(4096).filter_map(|name| vendor.minor_of(&path.join(name)));
    Some(minors.map(|minor| (vendor, minor)).collect())
}

/// What procfs tells of a container whose bundle we do not have.
pub fn describe(pid: u32) -> Result<Container> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let read = |name: &str| {
        let bytes = file::read(format!("/proc/{pid}/{name}"), 16 << 20);
        bytes.with_context(|| format!("cannot read /proc/{pid}/{name}"))
    };
    let environ = read("environ")?;
    let bounding = processes::status(pid).and_then(|status| status.capbnd);
    let cgroups =
        processes::cgroups(pid).with_context(|| format!("cannot read /proc/{pid}/cgroup"))?;
    let cgroups = String::from_iter(cgroups.into_iter().map(|cgroup| cgroup.pathname));
    let mounts = Vec::from_iter(mountinfo::parse(&read("mountinfo")?));
    let dev = mounts.iter().find(|mount| mount.point == Path::new("/dev"));
    let context = dev.and_then(|dev| dev.options.split_once("context=\"")?.1.split('"').next());
    let mut parents = mounts.iter().filter_map(|mount| mount.point.parent());
    // Engines name a container's cgroup after its id.
    let id = cgroups.split(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64);
    let pod =
        ["namespace", "name"].map(|key| (format!("io.kubernetes.pod.{key}"), "unknown".into()));
    Ok(Container {
        id: Some(id.map_or(pid.to_string(), str::to_owned)),
        name: Some(format!("{}[{pid}]", processes::name(pid))),
        env: Environment::new(String::from_utf8_lossy(&environ).split('\0')),
        privileged: bounding.is_none_or(|bits| bits & CAP_SYS_ADMIN != 0),
        annotations: pod.into_iter().filter(|_| cgroups.contains("kubepods")).collect(),
        mount_label: context.map(str::to_owned),
        has_uncovered_proc: !parents.any(|dir| dir.starts_with("/proc")),
        ..Container::with_root(format!("/proc/{pid}/root").into())
    })
}
