//! NVIDIA's GPUs. A container gets the host's driver with them, so this finds the driver's files and
//! tells the image's loader of them. Only this module knows NVML.

mod cache;
pub mod cuda;
mod deadline;
pub mod discovery;
mod files;
pub mod image;
mod jetson;
pub mod libraries;
pub mod listing;
mod missing;
pub mod module;
pub mod nodes;
mod nvml;
mod ordinary;
pub mod plan;
pub mod request;
mod search;
pub mod source;
pub mod table;
pub mod unusable;
mod wsl;

pub use nvml::cap_memory;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rungpu_linux::file;

use super::Make;
use crate::config::Config;
use crate::container::{LINK_DIR, Rootfs};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor, Usage};
use crate::plan::{Inputs, Plan, Step};
use crate::request::{Capabilities, Container, Policy, Reading, Request, Selection};
use nodes::Need;
use plan::Image;

pub(super) struct Nvidia;

impl Make for Nvidia {
    fn is_present(&self, config: &Config) -> bool {
        discovery::is_present(config)
    }

    fn has_driver(&self, config: &Config) -> bool {
        source::Source::detect(&config.without_loading()).is_ok()
    }

    fn shares_nodes(&self, config: &Config) -> bool {
        let source = source::Source::detect(&config.without_loading());
        source.is_ok_and(|source| !matches!(source, source::Source::Module(_)))
    }

    fn discover(&self, config: &Config, refresh: Refresh) -> Result<Host> {
        discovery::discover(config, refresh)
    }

    /// Every process that uses CUDA has `/dev/nvidia-uvm` open.
    fn may_be_in_use(&self) -> bool {
        !file::read("/sys/module/nvidia_uvm/refcnt", 64).is_ok_and(|count| count == b"0\n")
    }

    fn usage(&self, host: &Host, uuids: &[String], limit: Duration) -> Result<Vec<Usage>> {
        nvml::usage_of(host, uuids, limit)
    }

    fn is_asked_for(&self, container: &Container, policy: &Policy) -> bool {
        request::is_asked_for(container, policy)
    }

    fn is_insisted_on(&self, container: &Container, policy: &Policy) -> bool {
        request::is_insisted_on(container, policy)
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

    fn nodes(&self, inputs: &Inputs, config: &Config, is_preview: bool) -> Result<Nodes> {
        let needs = plan::needs(inputs.options, inputs.host, inputs.devices);
        if is_preview { nodes::preview(&needs, config) } else { nodes::find(&needs, config) }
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
                let image = image::read_image(root, &cache_file, inputs.options.capabilities)?;
                image::ensure_driver_is_found(root, &image, &inputs.options.library_path)?;
                image
            }
            None => Image::unknown(image::USUAL_LIBDIR, LINK_DIR),
        };
        Ok(plan::steps(inputs, &plan.nodes, plan.node_steps(), extra, image))
    }

    fn brings(&self, on_host: &Path) -> bool {
        let name = on_host.file_name().unwrap_or_default();
        let mut sockets = table::channels(Capabilities::all());
        libraries::looks_like_one(name.as_encoded_bytes())
            || sockets.any(|(socket, _)| on_host.ends_with(socket))
    }

    fn last_known(&self) -> Option<Host> {
        cache::last_known()
    }

    fn known_to_root(&self, config: &Config, refresh: Refresh) -> Option<Host> {
        cache::roots(config, refresh, &source::Source::detect(&config.without_loading()).ok()?)
    }

    fn device_steps(&self, inputs: &Inputs, nodes: &Nodes, root: &Rootfs) -> Result<Vec<Step>> {
        let image = Image {
            proc_dir: image::proc_dir(root)?,
            module_files: module::status_files(),
            ..Image::unknown("", "")
        };
        Ok(plan::device_steps(inputs, nodes, &image))
    }
}

/// The nodes that tell a MIG device from its siblings.
pub fn mig_nodes(device: &Device) -> Result<Vec<PathBuf>> {
    plan::mig_access_files(&[*device]).iter().map(|file| nodes::capability_path(file)).collect()
}
