//! What a container is to get, as plain data: device nodes, and a list of steps.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::driver::Host;
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::gpu::Device;
use crate::request::{NvidiaOptions, Request};

/// The last thing that is put into the link directory: with it, a container has been served.
pub const SERVED: &str = ".served";

/// Everything that a container is to get.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Plan {
    /// The device nodes, which its cgroup must allow.
    pub nodes: Nodes,
    /// The nodes that its engine gave it, and that it must lose.
    pub withdrawn: Vec<DeviceNode>,
    /// The mounts, links and files. There are none in a plan that was made without an image.
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Step {
    /// In the container.
    pub path: PathBuf,
    pub action: Action,
    /// Whether the container starts even if this fails, or if the host lacks the source.
    pub optional: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Action {
    /// Mounts a file or directory of the host.
    Bind {
        source: PathBuf,
        access: Access,
    },
    /// Makes a symbolic link. If the image has a file there, `source` is mounted on it instead.
    Link {
        points_to: PathBuf,
        source: PathBuf,
    },
    /// Makes a symbolic link, unless the image has something of that name.
    LinkIfMissing(PathBuf),
    Write(Vec<u8>),
    /// Makes a device node like this one of the host, but open to everybody. Where no node can be
    /// made, the host's is mounted.
    Node(PathBuf),
    /// Takes away a device node.
    Remove,
    /// Takes away a file system of ours.
    Unmount,
    /// Mounts an empty file system, which becomes read-only after the last step.
    Tmpfs,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Access {
    ReadOnly,
    Writable,
    /// Writable: a socket, or a directory of them.
    Channel,
    Device,
    /// A directory in which the container may make device nodes.
    DeviceDir,
}

/// All that a plan is made from, beside the container's own files.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub options: &'a NvidiaOptions,
    pub host: &'a Host,
    pub devices: &'a [Device<'a>],
    /// The config's `files.exclude`.
    pub exclude: &'a [glob::Pattern],
    pub cuda_compat: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(
        request: &'a Request,
        host: &'a Host,
        config: &'a Config,
        devices: &'a [Device<'a>],
    ) -> Self {
        Self {
            options: &request.nvidia,
            host,
            devices,
            exclude: &config.files.exclude,
            cuda_compat: config.cuda_compat,
        }
    }
}

impl Plan {
    /// The steps that take away the withdrawn nodes, and bring the others.
    pub fn node_steps(&self) -> Vec<Step> {
        let gone =
            self.withdrawn.iter().flat_map(|node| [&node.path].into_iter().chain(&node.alias));
        let mut steps = Vec::from_iter(gone.map(|path| Step::new(path, Action::Remove)));
        for node in &self.nodes.nodes {
            if node.is_for_all {
                steps.push(Step::new(&node.path, Action::Node(node.source.clone())));
            } else {
                steps.push(Step::bind(&node.source, &node.path, Access::Device));
            }
            if let (Some(alias), Some(name)) = (&node.alias, node.path.file_name()) {
                let sibling = Path::new("..").join(name);
                steps.push(Step::link(alias, sibling, &node.source).optional());
            }
        }
        steps
    }
}

impl Step {
    pub fn new(path: impl Into<PathBuf>, action: Action) -> Self {
        Self { path: path.into(), action, optional: false }
    }

    pub fn bind(source: impl Into<PathBuf>, path: impl Into<PathBuf>, access: Access) -> Self {
        let source = source.into();
        Self::new(path, Action::Bind { source, access })
    }

    pub fn link(path: impl Into<PathBuf>, points_to: impl Into<PathBuf>, source: &Path) -> Self {
        let (points_to, source) = (points_to.into(), source.to_owned());
        Self::new(path, Action::Link { points_to, source })
    }

    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }
}
