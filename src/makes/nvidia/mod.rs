//! NVIDIA's GPUs. A container gets the host's driver with them, so this finds the driver's files and
//! tells the image's loader of them. Only this module knows NVML.

mod cache;
pub mod cuda;
mod discovery;
mod doctor;
mod explain;
mod files;
pub mod image;
mod jetson;
mod libraries;
pub mod listing;
mod missing;
pub mod module;
pub mod nodes;
mod nvml;
pub mod places;
pub mod plan;
pub mod request;
mod search;
pub mod selftest;
mod source;
pub mod specs;
pub mod table;
mod wsl;

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Make, Names, Variable, Vendor};
use crate::cdi;
use crate::check::doctor::Findings;
use crate::check::explain::Libcuda;
use crate::check::selftest::Trial;
use crate::config::Config;
use crate::container::{LINK_DIR, Rootfs};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor, with_prefix};
use crate::plan::{Inputs, Plan, Step};
use crate::request::{Capabilities, Container, Policy, Reading, Request, Selection};
use nodes::Need;
use plan::Image;

pub const NVIDIA: Vendor = &Nvidia;

const NAMES: Names = Names {
    name: "nvidia",
    title: "NVIDIA",
    variable: "NVIDIA_VISIBLE_DEVICES",
    variable_is_binding: true,
    cdi_kind: crate::config::nvidia::CDI_KIND,
    node_prefix: "/dev/nvidia",
    node_drivers: nodes::GPU_DRIVERS,
    node_patterns: &["nvidia*", "nvidia*/*", "dri/*", "dxg", "nvgpu/*/*", "nvhost*", "nvmap"],
    compute_nodes: &["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"],
    has_xserver_label: true,
    version_file: "/proc/driver/nvidia/version",
    arch_prefix: None,
    smi: "nvidia-smi",
    trial: "nvidia-smi",
    runtime: "nvidia-container-runtime",
    docker_looks_for: "nvidia-container-runtime-hook",
};

struct Nvidia;

impl Make for Nvidia {
    fn names(&self) -> &'static Names {
        &NAMES
    }

    fn is_present(&self, config: &Config) -> bool {
        discovery::is_present(config)
    }

    fn has_driver(&self, config: &Config) -> bool {
        source::Source::detect(&config.without_loading()).is_ok()
    }

    fn discover(&self, config: &Config, refresh: Refresh) -> Result<Host> {
        discovery::discover(config, refresh)
    }

    fn is_asked_for(&self, container: &Container, policy: &Policy) -> bool {
        request::is_asked_for(container, policy)
    }

    fn read(
        &self,
        container: &Container,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Option<Request>> {
        request::read(container, reading, policy)
    }

    fn request_for(
        &self,
        container: &Container,
        selection: Selection,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Request> {
        request::for_selection(container, selection, reading, policy)
    }

    fn nodes(&self, inputs: &Inputs, is_preview: bool) -> Result<Nodes> {
        let needs = plan::needs(inputs.request, inputs.host, inputs.devices);
        if is_preview {
            nodes::preview(&needs, inputs.config)
        } else {
            nodes::find(&needs, inputs.config)
        }
    }

    fn own_nodes(
        &self,
        devices: &[Device],
        lost: &[Minor],
        config: &Config,
    ) -> Result<Vec<DeviceNode>> {
        let mut needs = plan::needs_of_gpus(devices);
        needs.extend(lost.iter().copied().map(Need::Gpu));
        Ok(nodes::preview(&needs, config)?.nodes)
    }

    fn steps(
        &self,
        inputs: &Inputs,
        plan: &Plan,
        extra: Vec<Step>,
        root: Option<&Rootfs>,
    ) -> Result<Vec<Step>> {
        let cache_file = root.map(image::cache_file).transpose()?.unwrap_or_default();
        let image = match root {
            Some(root) => {
                let image = image::read_image(root, &cache_file, inputs.request.capabilities)?;
                image::ensure_driver_is_found(root, &image, &inputs.request.library_path)?;
                image
            }
            None => Image::unknown(image::USUAL_LIBDIR, LINK_DIR),
        };
        Ok(plan::steps(inputs, &plan.nodes, plan.node_steps(), extra, image))
    }

    fn variables(&self, devices: &[Device]) -> Vec<Variable> {
        let uuids = Vec::from_iter(devices.iter().map(|device| with_prefix(device.uuid())));
        vec![("CUDA_VISIBLE_DEVICES", Some(uuids.join(",")))]
    }

    fn examine(&self, found: &mut Findings, config: &Config) -> Option<Host> {
        doctor::examine(found, config)
    }

    fn selftest(&self, trial: &mut Trial) {
        selftest::run(trial);
    }

    fn last_known(&self) -> Option<Host> {
        cache::last_known()
    }

    fn device_steps(&self, inputs: &Inputs, nodes: &Nodes, root: &Rootfs) -> Result<Vec<Step>> {
        let image = Image {
            proc_dir: image::proc_dir(root)?,
            module_files: module::status_files(),
            ..Image::unknown("", "")
        };
        Ok(plan::device_steps(inputs, nodes, &image))
    }

    fn nodes_of_slice(&self, device: &Device) -> Result<Vec<PathBuf>> {
        plan::mig_access_files(&[*device]).iter().map(|file| nodes::capability_path(file)).collect()
    }

    fn cap_memory(
        &self,
        host: &Host,
        uuids: &[String],
        cgroup: &Path,
        limits: [u64; 2],
        config: &Config,
    ) -> Result<bool> {
        nvml::cap_memory(host, uuids, cgroup, limits, config.nvml_timeout)
    }

    fn is_library(&self, name: &[u8]) -> bool {
        libraries::looks_like_one(name)
    }

    fn is_socket(&self, on_host: &Path) -> bool {
        table::channels(Capabilities::all()).any(|(path, _)| on_host.ends_with(path))
    }

    fn given_with(&self, host: &Host, on_host: &Path) -> Option<Capabilities> {
        let library = host.libraries.iter().find(|library| library.path == on_host);
        let file = host.files.iter().find(|file| file.path == on_host);
        library.map(table::given_to).or(file.map(|file| table::place_of(file).0))
    }

    fn static_mounts(&self, inputs: &Inputs) -> Vec<cdi::Mount> {
        specs::driver_mounts(inputs)
    }

    fn expected_spec(&self, policy: &Policy) -> Result<Option<PathBuf>> {
        specs::in_toolkits_place(&policy.cdi_spec_dirs)
    }

    fn libcuda(&self, inputs: &Inputs, root: Option<&Rootfs>) -> Result<Option<Libcuda>> {
        explain::libcuda(inputs, root).map(Some)
    }
}
