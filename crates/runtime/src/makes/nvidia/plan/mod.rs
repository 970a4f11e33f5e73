//! From a request, the host and a few facts about the image to a list of steps. No I/O.

pub mod compat;
mod devices;
mod image;
mod libraries;
mod loader;
pub mod manifests;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use rungpu_linux::elf::Abi;

use super::module::PROC;
use super::table;
use crate::driver::nodes::Nodes;
use crate::driver::{DriverFile, Kind, Library};
use crate::plan::{Access, Action, Inputs, SERVED, Step};
use crate::request::{Capabilities, Feature};

pub use devices::steps as device_steps;
pub use devices::{mig_access_files, needs, needs_of_gpus, proc_view, profile};
pub use image::{Compat, Glibc, Image};
pub use libraries::steps as library_steps;
pub use loader::{CONF_FILE, PARTIAL_SCAN, musl_path_file};

/// All steps for a container that is yet to get the driver. `of_nodes` come first, and `extra`,
/// which a CDI spec asks for, after the driver's files.
pub fn steps(
    inputs: &Inputs,
    nodes: &Nodes,
    of_nodes: Vec<Step>,
    extra: Vec<Step>,
    image: Image,
) -> Vec<Step> {
    let chosen = libraries::choose(inputs);
    let obstacle = image.compat.as_ref().and_then(|compat| compat::obstacle_for(inputs, compat));
    let mut body = of_nodes;
    body.extend(devices::steps(inputs, nodes, &image));
    body.extend(libraries::steps(&chosen, &image));
    let wants_extra = inputs.options.features.contains(&Feature::ExtraFiles);
    let files =
        inputs.host.files.iter().chain(inputs.host.extra_files.iter().filter(|_| wants_extra));
    for file in files.filter(|file| !excludes(inputs, &file.name)) {
        body.extend(file_steps(inputs, file, &chosen, &image));
    }
    body.extend(shared_steps(inputs));
    body.extend(extra);
    let served = Step::new(image.link_dir.join(SERVED), Action::Write(Vec::new()));
    let mut steps = with_loader(body, &chosen, obstacle.is_none(), image);
    steps.push(served);
    steps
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
    if !inputs.options.capabilities.intersects(given_to) {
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
    let paths = manifests::places(path, image, inputs.options.names_manifests);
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
    for (on_host, inside) in table::channels(inputs.options.capabilities) {
        if !excludes(inputs, Path::new(on_host)) {
            steps.push(Step::bind(inputs.host.root.join(on_host), inside, Access::Channel));
        }
    }
    if inputs.options.features.contains(&Feature::Gds) {
        steps.push(Step::bind("/run/udev", "/run/udev", Access::ReadOnly));
        let settings = inputs.host.root.join("etc/cufile.json");
        steps.push(Step::bind(settings, "/etc/cufile.json", Access::ReadOnly));
    }
    steps.into_iter().map(Step::optional).collect()
}

fn wants(inputs: &Inputs, any_of: Capabilities) -> bool {
    inputs.options.capabilities.intersects(any_of)
}

/// Whether a pattern of the config matches a name in `path`, so that a socket can be excluded by
/// the name of its directory.
fn excludes(inputs: &Inputs, path: &Path) -> bool {
    let mut names = path.iter().filter_map(|name| name.to_str());
    names.any(|name| inputs.exclude.iter().any(|pattern| pattern.matches(name)))
}

/// A path beneath the module's directory in procfs, which is the same on both sides.
fn in_proc(name: impl AsRef<Path>) -> PathBuf {
    Path::new(PROC).join(name)
}
