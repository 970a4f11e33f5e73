//! What we know of a container, whether from its bundle or from a command line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rungpu_linux::device_filter::Rule;

use super::devices::{DEVICE_MOUNTS, DeviceList};
use super::environment::Environment;
use crate::gpu::{Minor, Vendor};
use crate::text;

#[derive(Clone, Debug, Default)]
pub struct Container {
    /// A command on the host has none.
    pub id: Option<String>,
    /// What its user calls it, if that is known without asking the engine.
    pub name: Option<String>,
    /// The directory of its bundle.
    pub bundle: PathBuf,
    /// Its `config.json`.
    pub spec: PathBuf,
    /// Its root directory on the host.
    pub root: Option<PathBuf>,
    pub env: Environment,
    /// Whether it may have `CAP_SYS_ADMIN`.
    pub privileged: bool,
    pub annotations: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    /// The device nodes that its engine gives it.
    pub nodes: Vec<PathBuf>,
    /// The host's path for those that may have another, as after
    /// `--device /dev/nvidia2:/dev/nvidia0`.
    pub renamed_nodes: BTreeMap<PathBuf, PathBuf>,
    pub device_rules: Vec<Rule>,
    pub hooks: Vec<HookCall>,
    pub mount_label: Option<String>,
    /// The user and group of its process.
    pub user: [u32; 2],
    /// Whether Podman has made it, which passes an image's annotations on.
    pub is_podmans: bool,
    pub has_terminal: bool,
    /// Whether its bundle shows that the shim has started it before.
    pub was_granted_before: bool,
    pub has_user_namespace: bool,
    /// Whether its bundle leaves it in the mount namespace of its runtime.
    pub lacks_mount_namespace: bool,
    /// Whether nothing covers any part of its `/proc`. Only then does the kernel let a sandbox or
    /// an engine inside it mount a new one.
    pub has_uncovered_proc: bool,
}

/// One of the mounts that the runtime makes.
#[derive(Clone, Debug)]
pub struct Mount {
    pub destination: PathBuf,
    pub is_tmpfs: bool,
    /// The host's file, for a bind mount.
    pub bound: Option<PathBuf>,
}

/// One of the hooks that the runtime runs while it creates the container, or once that has ended.
#[derive(Clone, Debug)]
pub struct HookCall {
    pub path: PathBuf,
    pub args: Vec<String>,
}

impl Container {
    /// For a caller that knows only the root. A tmpfs on `/dev` is taken to be the container's own.
    pub fn with_root(root: PathBuf) -> Self {
        let dev = Mount { destination: "/dev".into(), is_tmpfs: true, bound: None };
        Self { root: Some(root), mounts: vec![dev], ..Self::default() }
    }

    /// Its Kubernetes namespace and pod, as containerd or CRI-O give them.
    pub fn pod(&self) -> Option<(&str, &str)> {
        let namespace = ["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"];
        let name = ["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];
        self.annotation(&namespace).zip(self.annotation(&name)).filter(|_| !self.is_podmans)
    }

    /// Whether it only holds a pod's namespaces open.
    pub fn is_sandbox(&self) -> bool {
        let names = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
        self.annotation(&names) == Some("sandbox")
    }

    pub fn annotation(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.annotations.get(*name)).map(String::as_str)
    }

    /// The CDI devices that its annotations with this prefix name.
    pub fn cdi_annotations(&self, prefix: &str) -> impl Iterator<Item = &str> {
        let lists = self.annotations.iter().filter(move |(key, _)| key.starts_with(prefix));
        lists.flat_map(|(_, list)| text::items(list))
    }

    /// The mounts of `/dev/null` beneath [`DEVICE_MOUNTS`], relative to it.
    pub fn device_mounts(&self) -> impl Iterator<Item = &str> {
        self.mounts.iter().filter_map(|mount| {
            let id = mount.destination.strip_prefix(DEVICE_MOUNTS).ok()?.to_str()?;
            (mount.bound.as_ref()? == Path::new("/dev/null") && !id.is_empty()).then_some(id)
        })
    }

    /// The host's files that are bound into it.
    pub fn bound(&self) -> impl Iterator<Item = &Path> {
        self.mounts.iter().filter_map(|mount| mount.bound.as_deref())
    }

    /// What the host calls one of its nodes.
    pub fn on_host<'a>(&'a self, node: &'a Path) -> &'a Path {
        self.renamed_nodes.get(node).map_or(node, PathBuf::as_path)
    }

    pub fn nodes_on_host(&self) -> impl Iterator<Item = &Path> {
        self.nodes.iter().map(|node| self.on_host(node))
    }

    /// The GPUs of a vendor whose nodes its engine gives it.
    pub fn gpu_minors(&self, vendor: Vendor) -> impl Iterator<Item = Minor> {
        self.nodes_on_host().filter_map(move |path| vendor.minor_of(path))
    }

    pub fn has_gpu_nodes(&self, vendor: Vendor) -> bool {
        self.gpu_minors(vendor).next().is_some()
    }

    /// Whether its nodes of a vendor's GPUs are for more than drawing.
    pub fn can_compute_on(&self, vendor: Vendor) -> bool {
        let has = |path: &str| self.nodes_on_host().any(|node| node == Path::new(path));
        self.has_gpu_nodes(vendor) && vendor.names().companion_node.is_none_or(has)
    }

    /// Whether it has set a vendor's list so as to ask for nothing, as every CDI spec does.
    pub fn has_void_list(&self, vendor: Vendor) -> bool {
        self.env.list(vendor.names().variable).is_some_and(|items| DeviceList::is_void(&items))
    }
}

impl HookCall {
    pub fn is_one_of(&self, programs: &[&str]) -> bool {
        programs.iter().any(|program| self.path.ends_with(program))
    }
}
