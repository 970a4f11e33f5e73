//! From a request, the host and a few facts about the image to a list of steps. No I/O.

mod compat;
mod devices;
mod image;
mod libraries;
mod loader;
pub mod manifests;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use compat::obstacle as compat_obstacle;
pub use devices::{mig_access_files, needs, needs_of_all_gpus, needs_of_gpus, proc_view, profile};
pub use image::{Compat, Glibc, Image};
pub use libraries::steps as library_steps;
pub use loader::{CONF_FILE, PARTIAL_SCAN, musl_path_file};

use crate::config::Config;
use crate::driver::module::PROC;
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::driver::{DriverFile, Host, Kind, Library, table};
use crate::gpu::Device;
use crate::linux::elf::Abi;
use crate::request::{Capabilities, Feature, Request};

/// The last thing that is put into the link directory: with it, a container has been served.
pub const SERVED: &str = ".served";

/// Everything that a container is to get.
#[derive(Debug, Default)]
pub struct Plan {
    /// The device nodes, which its cgroup must allow.
    pub nodes: Nodes,
    /// The nodes that its engine gave it, and that it must lose.
    pub withdrawn: Vec<DeviceNode>,
    /// The mounts, links and files. There are none in a plan that was made without an image.
    pub steps: Vec<Step>,
    /// Why the newer libcuda that the image carries is not used, if it has one.
    pub compat_obstacle: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    /// In the container.
    pub path: PathBuf,
    pub action: Action,
    /// Whether the container starts even if this fails, or if the host lacks the source.
    pub optional: bool,
}

#[derive(Debug, PartialEq)]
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
    /// Takes away a device node.
    Remove,
    /// Takes away a file system of ours.
    Unmount,
    /// Mounts an empty file system, which becomes read-only after the last step.
    Tmpfs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadOnly,
    Writable,
    /// Writable: a socket, or a directory of them.
    Channel,
    Device,
    /// A directory in which the container may make device nodes.
    DeviceDir,
}

/// All that a plan is made from.
pub struct Inputs<'a> {
    pub request: &'a Request,
    pub host: &'a Host,
    pub config: &'a Config,
    pub devices: &'a [Device<'a>],
    /// The text of the kernel module's `params` and its like, by name.
    pub module_files: &'a [(&'a str, String)],
}

impl Plan {
    /// Works out only the steps that depend on which GPUs it has. `ours` are the places where we
    /// have mounted a file system in it before.
    pub fn fill_devices(&mut self, inputs: &Inputs, image: &Image, ours: &[PathBuf]) {
        let paths =
            self.withdrawn.iter().flat_map(|node| [&node.path].into_iter().chain(&node.alias));
        self.steps = paths.map(|path| Step::new(path, Action::Remove)).collect();
        for step in devices::steps(inputs, &self.nodes, image) {
            if step.action == Action::Tmpfs && ours.contains(&step.path) {
                self.steps.push(Step::new(&step.path, Action::Unmount).optional());
            }
            self.steps.push(step);
        }
    }

    /// Works out the steps. `extra` are those that a CDI spec asks for.
    pub fn fill(&mut self, inputs: &Inputs, extra: Vec<Step>, image: Image) {
        let chosen = libraries::choose(inputs);
        self.compat_obstacle =
            image.compat.as_ref().and_then(|compat| compat::obstacle_for(inputs, compat));
        self.fill_devices(inputs, &image, &[]);
        let mut body = std::mem::take(&mut self.steps);
        body.extend(libraries::steps(&chosen, &image));
        let wants_extra = inputs.request.features.contains(&Feature::ExtraFiles);
        let files =
            inputs.host.files.iter().chain(inputs.host.extra_files.iter().filter(|_| wants_extra));
        for file in files.filter(|file| !inputs.excludes(&file.name)) {
            body.extend(file_steps(inputs, file, &chosen, &image));
        }
        body.extend(shared_steps(inputs).into_iter().chain(extra));
        let served = Step::new(image.link_dir.join(SERVED), Action::Write(Vec::new()));
        self.steps = with_loader(body, &chosen, self.compat_obstacle.is_none(), image);
        self.steps.push(served);
    }
}

/// Puts around `body` the steps that make the image's loader find the `chosen` libraries.
pub fn with_loader(
    body: Vec<Step>,
    chosen: &[&Library],
    use_compat: bool,
    mut image: Image,
) -> Vec<Step> {
    let (link_dir, compat) = (Step::new(&image.link_dir, Action::Tmpfs), image.compat.take());
    // The cache comes last: a directory that is newer than it is scanned at the next start.
    let loader = loader::steps(chosen, compat.filter(|_| use_compat), image);
    [link_dir].into_iter().chain(body).chain(loader).collect()
}

fn file_steps(inputs: &Inputs, file: &DriverFile, chosen: &[&Library], image: &Image) -> Vec<Step> {
    let (given_to, dir) = table::place_of(file);
    if !inputs.request.capabilities.intersects(given_to) {
        return Vec::new();
    }
    let path = match file.kind {
        Kind::Xorg if image.libdir(Abi::NATIVE).ends_with("lib64") => {
            Path::new("/usr/lib64").join(dir)
        }
        Kind::Xorg => Path::new("/usr/lib").join(dir),
        _ => PathBuf::from(dir),
    }
    .join(&file.name);
    let paths = manifests::places(path, image, inputs.request.names_manifests);
    let at = |path: &PathBuf| steps_at(path, inputs, file, chosen, image);
    paths.iter().flat_map(at).map(Step::optional).collect()
}

fn steps_at(
    path: &Path,
    inputs: &Inputs,
    file: &DriverFile,
    chosen: &[&Library],
    image: &Image,
) -> Vec<Step> {
    let mut steps = vec![match file.points_to.clone() {
        None => Step::bind(&file.path, path, Access::ReadOnly),
        Some(dir) if file.kind == Kind::LinkToDir => Step::new(path, Action::LinkIfMissing(dir)),
        Some(target) => Step::link(path, target, &file.path),
    }];
    // X asks for the name without the version.
    if file.kind == Kind::Xorg
        && let Some(plain) =
            path.to_string_lossy().strip_suffix(&format!(".{}", inputs.host.driver))
    {
        steps.push(Step::link(plain, &file.name, &file.path));
    }
    let by_path = file.mentions.iter().filter_map(|name| manifests::library_path(path, name));
    steps.extend(by_path.filter_map(|library| libraries::alias(&library, chosen, image)));
    // NixOS points each program at a loader in its store. The image's own does as well.
    let usual = Path::new(Abi::NATIVE.interpreter());
    let unusual = file.interpreter.iter().filter(|its| *its != usual);
    steps.extend(unusual.map(|its| Step::new(its, Action::LinkIfMissing(usual.into()))));
    steps
}

/// What is shared with services on the host. Those come and go, so they are not discovered.
fn shared_steps(inputs: &Inputs) -> Vec<Step> {
    let mut steps = Vec::new();
    for (on_host, inside) in table::channels(inputs.request.capabilities) {
        if !inputs.excludes(Path::new(on_host)) {
            steps.push(Step::bind(inputs.host.root.join(on_host), inside, Access::Channel));
        }
    }
    if inputs.request.features.contains(&Feature::Gds) {
        steps.push(Step::bind("/run/udev", "/run/udev", Access::ReadOnly));
        let settings = inputs.host.root.join("etc/cufile.json");
        steps.push(Step::bind(settings, "/etc/cufile.json", Access::ReadOnly));
    }
    steps.into_iter().map(Step::optional).collect()
}

impl Inputs<'_> {
    fn wants(&self, any_of: Capabilities) -> bool {
        self.request.capabilities.intersects(any_of)
    }

    /// Whether a pattern of the config matches a name in `path`, so that a socket can be
    /// excluded by the name of its directory.
    fn excludes(&self, path: &Path) -> bool {
        let mut names = path.iter().filter_map(|name| name.to_str());
        names.any(|name| self.config.files.exclude.iter().any(|pattern| pattern.matches(name)))
    }
}

impl Step {
    pub fn new(path: impl Into<PathBuf>, action: Action) -> Self {
        Self { path: path.into(), action, optional: false }
    }

    fn bind(source: impl Into<PathBuf>, path: impl Into<PathBuf>, access: Access) -> Self {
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

/// A path beneath the module's directory in procfs, which is the same on both sides.
fn in_proc(name: impl AsRef<Path>) -> PathBuf {
    Path::new(PROC).join(name)
}
