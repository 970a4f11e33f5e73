//! GPUs, their MIG devices and their links, as plain data.

mod bus_id;
mod vendor;

pub use bus_id::BusId;
pub use vendor::Vendor;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::text;
use crate::version::Version;

/// Processes that have this many bytes of a GPU leave it to no other job.
pub const OCCUPYING_MEMORY: u64 = 1 << 30;

/// The number in the name of a GPU's device node. It is not the GPU's index.
///
/// Leases tell GPUs apart by it, so one that has no such node is given a number all the same. No two
/// makes have the same: NVIDIA's count from 0, and render nodes from 128.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Minor(pub u32);

/// NVML's number for a product line.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Brand(pub u32);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Gpu {
    pub vendor: Vendor,
    /// The number that its vendor's tools show when they see every GPU of the host.
    pub index: u32,
    /// Whether another vendor comes first on this host, so that it is called as in `amd:0`.
    #[serde(skip)]
    pub is_secondary: bool,
    pub minor: Minor,
    /// `None` if it has only the node of its minor, beside those that all GPUs need.
    pub nodes: Option<NodeList>,
    pub uuid: String,
    /// What its vendor's library takes from a program on the host, if that is not its UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// A GPU that is part of the processor's chip has none. The partitions of a card have the same.
    pub bus_id: Option<BusId>,
    pub model: String,
    pub brand: Brand,
    /// The compute capability.
    pub arch: Option<Version>,
    /// The name of its architecture, if that is not a version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// In bytes. For a GPU that shares the machine's memory, it is all of that.
    pub memory: Option<u64>,
    /// `None` unless MIG is on.
    pub migs: Option<Vec<Mig>>,
    /// How it is connected to each other GPU.
    pub links: Vec<(Minor, Link)>,
    /// GPUs with the same value are all linked to each other, whatever `links` says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<u64>,
    /// Whether the driver keeps it initialised while nothing uses it.
    pub is_persistent: bool,
    /// Whether its driver says that a monitor is plugged into it.
    pub has_display: bool,
    /// Whether it is only the graphics of the processor, on a host that has a card of its make too.
    pub is_beside_a_card: bool,
    pub usage: Usage,
}

/// The device nodes through which a GPU is used. Other GPUs may have the same.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct NodeList {
    /// The one that must be there.
    pub main: String,
    /// Patterns for those that are given if the host has them.
    pub others: Vec<PathBuf>,
    /// The same, but only for an image that asks for all that the host lists.
    pub extra: Vec<PathBuf>,
}

/// What a GPU or a MIG device was doing when the driver was asked. Not every one says all of it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    /// How much of the last moment it was computing, encoding or decoding.
    pub percent: Option<u32>,
    /// The stamp of the latest work that the driver remembers. If it is another than at an earlier
    /// look, there was work in between. The clock is the driver's, so it says no more than that.
    pub last_work: Option<u64>,
    /// In bytes.
    pub memory: Option<u64>,
    /// Those that were computing on it. MPS's server is not among them, and its clients are.
    pub processes: Vec<Computing>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Mig {
    /// Its number within the GPU, as `nvidia-smi -L` shows it.
    pub slot: u32,
    pub uuid: String,
    /// The GPU instance and the compute instance.
    pub ids: [u32; 2],
    pub profile: String,
    pub memory: Option<u64>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Link {
    /// Direct, or through switches.
    pub nvlinks: u8,
    /// From 0 between two sockets, through a NUMA node and a host bridge, to 5 on one board.
    pub pcie: u8,
}

/// A process that computes on a GPU.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Computing {
    pub pid: u32,
    /// In bytes.
    pub memory: Option<u64>,
    /// Whether it also does graphics, as a browser or a desktop does.
    pub draws: bool,
    /// Whether it has lately had the GPU work. Not every driver says that of single processes.
    pub has_worked: Option<bool>,
}

/// A GPU that the host has, but that the driver does not describe to us.
#[derive(Debug, Deserialize, Serialize)]
pub struct MissingGpu {
    pub vendor: Vendor,
    pub index: u32,
    #[serde(skip)]
    pub is_secondary: bool,
    pub fault: Fault,
    pub uuid: Option<String>,
    pub bus_id: Option<BusId>,
    pub minor: Option<Minor>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Fault {
    /// The driver counts it, and fails with this error when asked about it.
    Lost(String),
    /// The kernel module lists it, and NVML does not count it.
    NotStarted,
    /// It may be sound, but this process may not open it.
    Forbidden,
}

/// What a container can be given: a GPU, or one MIG device of it.
#[derive(Clone, Copy, Debug)]
pub struct Device<'a> {
    pub gpu: &'a Gpu,
    pub mig: Option<&'a Mig>,
}

/// A UUID as CUDA takes it. That of a Jetson Orin comes without `GPU-`.
pub fn with_prefix(uuid: &str) -> String {
    let has_one = uuid.starts_with("GPU-") || uuid.starts_with("MIG-");
    if has_one { uuid.into() } else { format!("GPU-{uuid}") }
}

/// What stands before an index.
fn prefix(vendor: Vendor, is_secondary: bool) -> String {
    if is_secondary { format!("{}:", vendor.name()) } else { String::new() }
}

impl Minor {
    /// The highest that the name of a lease can have.
    pub const MAX: u32 = 255;
}

impl Link {
    const WITHIN_FABRIC: Self = Self { nvlinks: 1, pcie: 0 };

    /// One NVLink counts for more than the best PCIe path.
    pub fn closeness(self) -> u64 {
        u64::from(self.nvlinks) * 10 + u64::from(self.pcie)
    }
}

impl Brand {
    /// As `NVIDIA_REQUIRE_*` spells it.
    pub fn name(self) -> &'static str {
        let names = "Unknown Quadro Tesla NVS GRID GeForce TITAN VApps VPC VCS VWS CloudGaming \
                     QuadroRTX NvidiaRTX Nvidia GeForceRTX TitanRTX";
        names.split(' ').nth(self.0 as usize).unwrap_or("Unknown")
    }

    /// Newer GPUs have brands that neither we nor older CUDA libraries have heard of.
    pub fn is_known(self) -> bool {
        self.name() != "Unknown"
    }

    pub fn is_consumer(self) -> bool {
        matches!(self.name(), "GeForce" | "GeForceRTX" | "TITAN" | "TitanRTX")
    }
}

impl Gpu {
    /// That of a GPU which the host has, but of which its driver says nothing.
    pub const UNKNOWN_UUID: &str = "GPU-00000000-0000-0000-0000-000000000000";

    /// One of which nothing more is known yet.
    pub fn new(vendor: Vendor) -> Self {
        Self {
            vendor,
            index: 0,
            is_secondary: false,
            minor: Minor(0),
            nodes: None,
            uuid: String::new(),
            alias: None,
            bus_id: None,
            model: String::new(),
            brand: Brand(0),
            arch: None,
            target: None,
            memory: None,
            migs: None,
            links: Vec::new(),
            fabric: None,
            is_persistent: false,
            has_display: false,
            is_beside_a_card: false,
            usage: Usage::default(),
        }
    }

    pub fn node(&self) -> String {
        self.nodes.as_ref().map_or_else(|| self.vendor.node(self.minor), |nodes| nodes.main.clone())
    }

    /// The minor, if that is more than a number of ours.
    pub fn real_minor(&self) -> Option<u32> {
        (self.node() == self.vendor.node(self.minor)).then_some(self.minor.0)
    }

    /// Its index as commands take it.
    pub fn name(&self) -> String {
        format!("{}{}", prefix(self.vendor, self.is_secondary), self.index)
    }

    /// The UUID that its vendor's library has for it, if that is not a part of ours. From Linux 6.18,
    /// each of AMD's partitions has one.
    pub fn second_uuid(&self) -> Option<&str> {
        self.alias.as_deref().filter(|it| it.starts_with("GPU-") && !self.uuid.starts_with(it))
    }

    /// Whether the two are one GPU, or partitions of one card.
    pub fn is_on_card_of(&self, other: &Self) -> bool {
        self.minor == other.minor || self.bus_id.is_some() && self.bus_id == other.bus_id
    }

    /// Its architecture, for a person to read.
    pub fn arch_name(&self) -> &str {
        self.arch.as_ref().map(Version::as_str).or(self.target.as_deref()).unwrap_or("unknown")
    }

    pub fn whole(&self) -> Device<'_> {
        Device { gpu: self, mig: None }
    }

    pub fn slices(&self) -> impl Iterator<Item = Device<'_>> {
        self.migs.iter().flatten().map(|mig| Device { gpu: self, mig: Some(mig) })
    }
}

impl<'a> Device<'a> {
    pub fn uuid(&self) -> &'a str {
        self.mig.map_or(&self.gpu.uuid, |mig| &mig.uuid)
    }

    pub fn model(&self) -> String {
        self.mig.map_or(self.gpu.model.clone(), |mig| format!("MIG {}", mig.profile))
    }

    /// Itself, the GPU that it is a part of, and its own parts.
    pub fn overlapping(&self) -> Vec<Self> {
        match self.mig {
            Some(_) => vec![*self, self.gpu.whole()],
            None => [*self].into_iter().chain(self.gpu.slices()).collect(),
        }
    }

    /// How well two devices can work together. Parts of one card are the closest.
    pub fn closeness(&self, other: &Self) -> u64 {
        let (ours, theirs) = (self.gpu, other.gpu);
        if self == other {
            return 0;
        }
        if ours.is_on_card_of(theirs) {
            return 1 << 16;
        }
        if ours.fabric.is_some() && ours.fabric == theirs.fabric {
            return Link::WITHIN_FABRIC.closeness();
        }
        let link = ours.links.iter().find(|(far, _)| *far == theirs.minor);
        link.map_or(0, |(_, link)| link.closeness())
    }

    /// Their UUIDs, as `CUDA_VISIBLE_DEVICES` takes them.
    pub fn uuid_list(devices: &[Self]) -> String {
        Vec::from_iter(devices.iter().map(|device| with_prefix(device.uuid()))).join(",")
    }

    /// Their indexes, with runs joined: `0-2,amd:0-1,4:1`.
    pub fn list(devices: &[Self]) -> String {
        let mut by_prefix: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for gpu in devices.iter().filter(|device| device.mig.is_none()).map(|device| device.gpu) {
            by_prefix.entry(prefix(gpu.vendor, gpu.is_secondary)).or_default().push(gpu.index);
        }
        let mut items = Vec::new();
        for (prefix, indexes) in by_prefix {
            items.extend(text::ranges(indexes).split(',').map(|run| format!("{prefix}{run}")));
        }
        items.extend(devices.iter().filter(|device| device.mig.is_some()).map(Self::to_string));
        items.join(",")
    }

    pub fn memory(&self) -> Option<u64> {
        self.mig.map_or(self.gpu.memory, |mig| mig.memory)
    }

    pub fn usage(&self) -> &'a Usage {
        self.mig.map_or(&self.gpu.usage, |mig| &mig.usage)
    }
}

impl PartialEq for Device<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.uuid() == other.uuid()
    }
}

/// The index, as commands take it.
impl fmt::Display for Device<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.gpu.name())?;
        self.mig.map_or(Ok(()), |mig| write!(f, ":{}", mig.slot))
    }
}

impl MissingGpu {
    pub fn new(vendor: Vendor, index: u32, fault: Fault) -> Self {
        Self { vendor, index, is_secondary: false, fault, uuid: None, bus_id: None, minor: None }
    }

    /// Its index as commands take it.
    pub fn name(&self) -> String {
        format!("{}{}", prefix(self.vendor, self.is_secondary), self.index)
    }

    pub fn is_lost(&self) -> bool {
        self.fault != Fault::Forbidden
    }

    pub fn state(&self) -> &'static str {
        if self.is_lost() { "lost" } else { "forbidden" }
    }

    pub fn reason(&self) -> String {
        let place = self.bus_id.map(|id| format!(" (PCI bus id {id})")).unwrap_or_default();
        match &self.fault {
            Fault::Lost(error) => format!("{error}{place}"),
            Fault::NotStarted => format!(
                "the kernel lists it{place} but the driver did not start it, so look for \
                 RmInitAdapter in `dmesg`"
            ),
            Fault::Forbidden => format!(
                "this process has no permission to open it{place}, because of its cgroup or the \
                 mode of the device node"
            ),
        }
    }
}

impl fmt::Display for MissingGpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "GPU {} is {}: {}", self.name(), self.state(), self.reason())
    }
}

#[cfg(test)]
impl Gpu {
    /// An A100 whose minor is its index.
    pub fn sample(index: u32) -> Self {
        Self {
            index,
            minor: Minor(index),
            uuid: format!("GPU-{index:08x}-0000-0000-0000-000000000000"),
            bus_id: BusId::parse(&format!("0000:{index:02x}:00.0")),
            model: "NVIDIA A100".into(),
            brand: Brand(2),
            arch: Some(Version::new(8, 0)),
            memory: Some(80 << 30),
            is_persistent: true,
            ..Self::new(Vendor::Nvidia)
        }
    }
}
