//! The way in for `nvidia-container-cli configure`, whose caller names a root and perhaps a process.

use std::path::Path;

use anyhow::{Context, Result};
use rungpu_linux::mountinfo;
use rungpu_runtime::config::Config;
use rungpu_runtime::container::{Rootfs, Target};
use rungpu_runtime::oci::bundle::{Bundle, SPEC_NAME};
use rungpu_runtime::request::{Container, Mount, Reading, Request};
use rungpu_runtime::start::{Caller, Start};

/// How the container is reached, and what its caller does by itself.
pub struct Options {
    /// Without one, we are in the container's mount namespace.
    pub pid: Option<u32>,
    pub sets_cgroup: bool,
    pub binds_nodes: bool,
}

pub fn configure(
    container: &Container,
    request: Request,
    config: &Config,
    options: &Options,
) -> Result<()> {
    let mut target = match options.pid {
        Some(pid) => Target::process(pid, container)?,
        None => Target::current_namespace(container)?,
    };
    if !options.binds_nodes {
        target = target.without_nodes();
    }
    Start::for_container(container, request, config, Caller::hook(Reading::Plain))
        .serve(&target, options.sets_cgroup)
}

/// The container that has this root. containerd has its bundle just above that. Without a bundle,
/// nothing is known of it but the root.
pub fn container_at(root: &Path) -> Result<Container> {
    let root = root.canonicalize().with_context(|| format!("cannot find {}", root.display()))?;
    let name = |dir: &Path| dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let above = root.parent().unwrap_or(&root);
    if let Ok(bundle) = Bundle::open(above, Path::new(SPEC_NAME))
        && let Ok(container) = bundle.container(&name(above))
        && Rootfs::path(&container).is_ok_and(|its_root| its_root == root)
    {
        return Ok(container);
    }
    let mut container = Container { id: Some(name(&root)), ..Container::with_root(root.clone()) };
    container.mounts.extend(own_tmpfs_mounts(&root));
    Ok(container)
}

/// Those beneath the root that are mounted nowhere else, and so show nothing of the host. enroot puts
/// one on `/run` and on `/tmp`, where the sockets of NVIDIA's daemons go.
fn own_tmpfs_mounts(root: &Path) -> Vec<Mount> {
    let all = mountinfo::of("self");
    let (inside, outside): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.point.starts_with(root));
    let mut own = Vec::new();
    for mount in inside {
        let is_the_hosts = outside.iter().any(|other| other.device == mount.device);
        if mount.fs_type == "tmpfs"
            && !is_the_hosts
            && let Ok(path) = mount.point.strip_prefix(root)
        {
            own.push(Mount { destination: Path::new("/").join(path), is_tmpfs: true, bound: None });
        }
    }
    own
}
