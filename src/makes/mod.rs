//! The makes of GPU. Each has a folder here that implements [`Make`], and a place in [`ALL`].
//!
//! All else is common to them, and never asks which make it serves. A request is for the GPUs of
//! one vendor, so a start looks at only that part of the host.

pub mod amd;
mod choice;
pub mod nvidia;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cdi;
use crate::check::doctor::Findings;
use crate::check::explain::Libcuda;
use crate::check::selftest::Trial;
use crate::config::Config;
use crate::container::Rootfs;
use crate::driver::nodes::{DeviceNode, Majors, Nodes};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor};
use crate::linux::processes;
use crate::plan::{Inputs, Plan, Step};
use crate::request::{Capabilities, Container, Policy, Reading, Request, Selection};
use crate::text::{self, Quoted};

pub use choice::{Vendors, ensure_served, first, for_container, for_list, served};

pub type Vendor = &'static dyn Make;

/// In the order in which `vendors = "auto"` looks for them.
pub const ALL: [Vendor; 2] = [nvidia::NVIDIA, amd::AMD];

/// What a vendor calls things.
pub struct Names {
    /// In the config, in JSON and in `amd:0`. Records store it, so it must stay.
    pub name: &'static str,
    /// In a sentence.
    pub title: &'static str,
    /// The variable in which a container lists its GPUs.
    pub variable: &'static str,
    /// Whether a container that sets it is refused on a host that does not serve this vendor.
    /// Otherwise it starts with a warning.
    pub variable_is_binding: bool,
    pub cdi_kind: &'static str,
    /// With a [`Minor`] after it, this is the path of a GPU's node.
    pub node_prefix: &'static str,
    /// What `/proc/devices` may call the major of those nodes.
    pub node_drivers: &'static [&'static str],
    /// The patterns beneath `/dev` for the nodes that a bug report lists.
    pub node_patterns: &'static [&'static str],
    /// The nodes without which nothing computes.
    pub compute_nodes: &'static [&'static str],
    /// Whether SELinux's policies label all those nodes as devices of the X server.
    pub has_xserver_label: bool,
    /// The file that has the version of the kernel module.
    pub version_file: &'static str,
    /// What the name of an architecture begins with, unless those are version numbers.
    pub arch_prefix: Option<&'static str>,
    /// The vendor's program that lists the GPUs.
    pub smi: &'static str,
    /// A command that shows a container's GPUs, in an image that has nothing of the vendor's.
    pub trial: &'static str,
    /// The vendor's own shim.
    pub runtime: &'static str,
    /// The program without which Docker's `--gpus` does not know this vendor.
    pub docker_looks_for: &'static str,
}

/// A variable for a program on the host, and its value. `None` takes it away.
pub type Variable = (&'static str, Option<String>);

/// What differs between makes. The `Host` that a function gets is always that vendor's part.
pub trait Make: Sync {
    fn names(&self) -> &'static Names;

    /// Whether the host has the driver, or a card that lacks it. It loads nothing.
    fn is_present(&self, config: &Config) -> bool;

    /// Whether the driver is loaded.
    fn has_driver(&self, config: &Config) -> bool;

    /// The GPUs, and with [`Refresh::Always`] what they are doing.
    fn discover(&self, config: &Config, refresh: Refresh) -> Result<Host>;

    /// Whether the container names this vendor's GPUs, whatever the policy says to that.
    fn is_asked_for(&self, container: &Container, policy: &Policy) -> bool;

    /// What the container asks of this vendor. A count is enough, if it has no list.
    fn read(
        &self,
        container: &Container,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Option<Request>>;

    /// These GPUs, with whatever else the container's variables ask for.
    fn request_for(
        &self,
        container: &Container,
        selection: Selection,
        reading: Reading,
        policy: &Policy,
    ) -> Result<Request>;

    /// All nodes that a container needs for these devices. A preview makes and loads nothing.
    fn nodes(&self, inputs: &Inputs, is_preview: bool) -> Result<Nodes>;

    /// The nodes that these devices, and these GPUs that may be lost, share with no other GPU.
    fn own_nodes(
        &self,
        devices: &[Device],
        lost: &[Minor],
        config: &Config,
    ) -> Result<Vec<DeviceNode>>;

    /// All steps for a container that has not been served, with those for the plan's nodes and the
    /// `extra` ones of a CDI spec. Without a root, the image is taken to be an empty one.
    fn steps(
        &self,
        inputs: &Inputs,
        plan: &Plan,
        extra: Vec<Step>,
        root: Option<&Rootfs>,
    ) -> Result<Vec<Step>>;

    /// What shows a program on the host these devices, and no others.
    fn variables(&self, devices: &[Device]) -> Vec<Variable>;

    /// For `doctor`. Returns the host unless the driver does not answer.
    fn examine(&self, found: &mut Findings, config: &Config) -> Option<Host>;

    fn selftest(&self, trial: &mut Trial);

    // The rest is for a driver that has a cache, files for containers, MIG or limits on memory.

    /// What the driver last said in this boot, however stale.
    fn last_known(&self) -> Option<Host> {
        None
    }

    /// The steps beside the nodes that must be taken again when a container's GPUs change.
    fn device_steps(&self, _: &Inputs, _: &Nodes, _: &Rootfs) -> Result<Vec<Step>> {
        Ok(Vec::new())
    }

    /// The nodes that tell a MIG device from its siblings.
    fn nodes_of_slice(&self, _: &Device) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    /// Limits the memory of a cgroup on these GPUs, and says whether the driver can do that.
    fn cap_memory(
        &self,
        _: &Host,
        _uuids: &[String],
        _cgroup: &Path,
        _soft_and_hard: [u64; 2],
        _: &Config,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Whether a file of this name may be a library of some release of the driver.
    fn is_library(&self, _name: &[u8]) -> bool {
        false
    }

    /// Whether this is one of the sockets that a plan shares with the driver's services.
    fn is_socket(&self, _on_host: &Path) -> bool {
        false
    }

    /// The capabilities that get this file of the driver.
    fn given_with(&self, _: &Host, _on_host: &Path) -> Option<Capabilities> {
        None
    }

    /// The driver's files, for a CDI spec that runs no hook.
    fn static_mounts(&self, _: &Inputs) -> Vec<cdi::Mount> {
        Vec::new()
    }

    /// A CDI spec that we must keep although nobody has asked us to write it.
    fn expected_spec(&self, _: &Policy) -> Result<Option<PathBuf>> {
        Ok(None)
    }

    /// For `explain`: which libcuda the container's programs will load.
    fn libcuda(&self, _: &Inputs, _: Option<&Rootfs>) -> Result<Option<Libcuda>> {
        Ok(None)
    }
}

impl dyn Make {
    pub fn name(&self) -> &'static str {
        self.names().name
    }

    /// The path of the node of a GPU.
    pub fn node(&self, Minor(minor): Minor) -> String {
        format!("{}{minor}", self.names().node_prefix)
    }

    /// The GPU whose node has this path.
    pub fn minor_of(&self, path: &Path) -> Option<Minor> {
        text::number(path.to_str()?.strip_prefix(self.names().node_prefix)?).map(Minor)
    }

    /// Those of its GPUs that a process has open.
    pub fn opened_by(&self, pid: u32) -> Vec<Minor> {
        processes::open_files(pid).iter().filter_map(|path| self.minor_of(path)).collect()
    }

    /// That of its GPUs' nodes, if the driver is loaded.
    pub fn major(&self) -> Result<Option<u32>> {
        Ok(Majors::read()?.of(self.names().node_drivers))
    }
}

pub fn by_name(name: &str) -> Result<Vendor> {
    match ALL.into_iter().find(|vendor| vendor.name().eq_ignore_ascii_case(name.trim())) {
        Some(vendor) => Ok(vendor),
        None => {
            let known = ALL.map(|vendor| vendor.name()).join(" and ");
            bail!("there is no vendor {}; rungpu knows {known}", Quoted(name))
        }
    }
}

/// What is stored without a vendor is from a release that served only NVIDIA.
impl Default for Vendor {
    fn default() -> Self {
        nvidia::NVIDIA
    }
}

/// For `skip_serializing_if`, so that earlier releases read what they always have.
pub fn is_default(vendor: &Vendor) -> bool {
    *vendor == Vendor::default()
}

impl PartialEq for dyn Make {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl fmt::Debug for dyn Make {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for dyn Make {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Vendor {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        by_name(&String::deserialize(from)?).map_err(D::Error::custom)
    }
}
