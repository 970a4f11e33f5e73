//! AMD's GPUs, as sysfs and `/dev` show them.

use std::fs;
use std::path::Path;

use rustix::fs::{CWD, FileType, Gid, Mode};

use super::hardware::majors;
use super::shell::{link, sh, write};

pub const KFD: &str = "/sys/class/kfd/kfd";
pub const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
/// The group of the nodes. No image knows it.
pub const RENDER_GROUP: u32 = 993;
const DRIVER: &str = "/sys/module/amdgpu/drivers/pci:amdgpu";
/// KFD's first nodes are those of the processors.
const PROCESSORS: u32 = 2;
/// The properties of an MI210 that only ROCm reads.
const SHAPE: &str = "mem_banks_count 1\ncaches_count 1\nwave_front_size 64\nmax_waves_per_simd 8\nsimd_per_cu 4\n\
    array_count 8\nsimd_arrays_per_engine 1\ncu_per_simd_array 14\nlds_size_in_kb 64\n\
    max_slots_scratch_cu 32\nnum_sdma_engines 2\nnum_cp_queues 24\nfw_version 78\n\
    max_engine_clk_fcompute 1700\ncapability 746037888\n";

#[derive(Clone)]
pub struct Card {
    pub domain: u32,
    pub bus: u32,
    pub name: &'static str,
    pub gfx_version: u32,
    pub unique_id: u64,
    /// 0 if it has no xGMI links.
    pub hive: u64,
    /// Of each partition.
    pub gibibytes: u64,
    /// `None` if it cannot be divided.
    pub mode: Option<&'static str>,
    /// The render minor of each partition that it could have.
    pub minors: Vec<u32>,
    /// How many of those it has.
    pub partitions: u32,
}

/// A whole card, or a partition.
#[derive(Clone)]
pub struct Gpu {
    pub uuid: String,
    pub minor: u32,
    /// Its number in KFD's topology.
    pub node: u32,
    /// Its card's directory in sysfs.
    pub dir: String,
}

impl Card {
    /// The `number`th that the driver finds. As on real servers, that is not the order of the bus.
    pub fn mi210(number: u32, minor: u32) -> Self {
        Self {
            domain: 0,
            bus: [0x63, 0x43, 0x03, 0x26, 0xe3, 0xc3, 0x83, 0xa3][number as usize] + 1,
            name: "AMD Instinct MI210",
            gfx_version: 90010,
            unique_id: 0x1901_ec2b_55d3_7a6b_u64.wrapping_mul(u64::from(number) + 1),
            hive: 0,
            gibibytes: 64,
            mode: None,
            minors: vec![minor],
            partitions: 1,
        }
    }

    /// Divided into eight.
    pub fn mi300(number: u32) -> Self {
        Self {
            name: "AMD Instinct MI300X",
            gfx_version: 90402,
            hive: 7,
            gibibytes: 24,
            mode: Some("CPX"),
            minors: Vec::from_iter((0..8).map(|partition| 128 + number * 8 + partition)),
            partitions: 8,
            ..Self::mi210(number, 0)
        }
    }

    pub fn bus_id(&self) -> String {
        format!("{:04x}:{:02x}:00.0", self.domain, self.bus)
    }

    fn dir(&self) -> String {
        format!("/sys/bus/pci/devices/{}", self.bus_id())
    }
}

/// In the order of their indexes.
pub fn gpus(cards: &[Card]) -> Vec<Gpu> {
    let mut nodes = PROCESSORS..;
    let mut all = Vec::new();
    for card in cards {
        for (partition, &minor) in (0..card.partitions).zip(&card.minors) {
            let suffix = if card.partitions > 1 { format!("-{partition}") } else { String::new() };
            let uuid = format!("GPU-{:016x}{suffix}", card.unique_id);
            all.push(Gpu { uuid, minor, node: nodes.next().unwrap(), dir: card.dir() });
        }
    }
    all.sort_by_key(|gpu| (gpu.dir.clone(), gpu.minor));
    all
}

impl Gpu {
    pub fn bus_id(&self) -> &str {
        self.dir.rsplit('/').next().unwrap()
    }

    /// In one step, so that programs may be running.
    pub fn set_on_the_bus(&self, is_on: bool) {
        write(format!("{}/next", self.dir), if is_on { [0x02, 0x10] } else { [0xff, 0xff] });
        fs::rename(format!("{}/next", self.dir), format!("{}/config", self.dir)).unwrap();
    }

    /// Shows a process that has this much memory on it, and changes nothing else.
    pub fn list_process(&self, pid: u32, mebibytes: u64) {
        write(
            format!("{KFD}/proc/{pid}/vram_{}", gpu_id(self.node)),
            format!("{}\n", mebibytes << 20),
        );
    }

    pub fn vacate(&self) {
        sh(&format!("rm -f {KFD}/proc/*/vram_{}", gpu_id(self.node)));
    }

    /// Shows a process that has this much memory on it, and how busy its card is.
    pub fn set_use(&self, pid: u32, mebibytes: u64, percent: u32) {
        let bytes = format!("{}\n", mebibytes << 20);
        self.list_process(pid, mebibytes);
        write(format!("{}/mem_info_vram_used", self.dir), &bytes);
        write(format!("{}/gpu_busy_percent", self.dir), format!("{percent}\n"));
    }
}

/// Puts directories that we can write in the place of the kernel's, with the other classes kept.
pub fn mount_kernel_views() {
    sh("for dir in class dev/char devices/platform devices/virtual; do
            mount -t tmpfs -o mode=755 sim /sys/$dir
        done
        for dir in class devices/virtual; do ln -s /run/sys/$dir/* /sys/$dir; done
        rm -f /sys/class/drm /sys/class/kfd
        ln -sfn /sys/class/kfd /sys/devices/virtual/kfd");
}

pub fn show(cards: &[Card]) {
    sh("rm -rf /sys/module/amdgpu /sys/class/drm /sys/class/kfd /sys/devices/platform/*");
    fs::create_dir_all(DRIVER).unwrap();
    write("/sys/module/amdgpu/version", "6.10.5\n");
    write("/sys/module/amdgpu/initstate", "live\n");
    write(format!("{KFD}/topology/generation_id"), "1\n");
    write(format!("{KFD}/topology/system_properties"), "platform_id 0\n");
    write("/sys/class/drm/card0/device/vendor", "0x1a03\n");
    (0..PROCESSORS).for_each(show_processor);
    let mut nodes = PROCESSORS..;
    for card in cards {
        show_card(card);
        for partition in 0..card.partitions {
            show_node(nodes.next().unwrap(), card, partition);
        }
    }
}

fn show_processor(node: u32) {
    // ROCm looks for the first core in /proc/cpuinfo, so it must be one that every machine has.
    let properties =
        "cpu_cores_count 64\ncpu_core_id_base 0\nmem_banks_count 1\ndrm_render_minor 0\n";
    write(format!("{NODES}/{node}/properties"), properties);
    write(format!("{NODES}/{node}/gpu_id"), "0\n");
    fs::create_dir_all(format!("{NODES}/{node}/io_links")).unwrap();
    let memory = format!("heap_type 0\nsize_in_bytes {}\n", 256u64 << 30);
    write(format!("{NODES}/{node}/mem_banks/0/properties"), memory);
}

fn show_card(card: &Card) {
    let dir = card.dir();
    for (name, text) in [
        ("vendor", "0x1002"),
        ("device", "0x740f"),
        ("subsystem_vendor", "0x1002"),
        ("subsystem_device", "0x0c34"),
        ("revision", "0x02"),
        ("class", "0x038000"),
        ("uevent", &format!("PCI_SLOT_NAME={}", card.bus_id())),
        ("product_name", card.name),
        ("unique_id", &format!("{:016x}", card.unique_id)),
        ("gpu_busy_percent", "0"),
        ("mem_info_vram_used", "10960896"),
    ] {
        write(format!("{dir}/{name}"), format!("{text}\n"));
    }
    if let Some(mode) = card.mode {
        write(format!("{dir}/current_compute_partition"), format!("{mode}\n"));
    }
    write(format!("{dir}/config"), [0x02, 0x10]);
    write(format!("{dir}/power/runtime_status"), "active\n");
    link(format!("{dir}/subsystem"), "/sys/bus/pci");
    link(format!("{DRIVER}/{}", card.bus_id()), &dir);
    for (partition, minor) in card.minors.iter().enumerate() {
        let platform = format!("/sys/devices/platform/amdgpu_xcp_{}", minor - 128);
        let device = if partition == 0 { &dir } else { &platform };
        for (name, minor) in node_names(*minor).iter().zip([minor - 127, *minor]) {
            let node = format!("{device}/drm/{name}");
            link(format!("{node}/device"), device);
            link(format!("/sys/class/drm/{name}"), &node);
            link(format!("/sys/dev/char/{}:{minor}", majors::DRM), &node);
        }
    }
}

fn show_node(node: u32, card: &Card, partition: u32) {
    let Card { domain, gfx_version, hive, unique_id, .. } = card;
    let (location, minor) = (card.bus << 8 | partition, card.minors[partition as usize]);
    write(
        format!("{NODES}/{node}/properties"),
        format!(
            "cpu_cores_count 0\nsimd_count 416\ngfx_target_version {gfx_version}\nvendor_id \
             4098\ndevice_id 29711\nlocation_id {location}\ndomain {domain}\ndrm_render_minor \
             {minor}\nhive_id {hive}\nunique_id {unique_id}\n{SHAPE}"
        ),
    );
    write(format!("{NODES}/{node}/gpu_id"), format!("{}\n", gpu_id(node)));
    let memory = format!("heap_type 1\nsize_in_bytes {}\n", card.gibibytes << 30);
    write(format!("{NODES}/{node}/mem_banks/0/properties"), memory);
    fs::create_dir_all(format!("{NODES}/{node}/io_links")).unwrap();
    write(format!("{NODES}/{node}/caches/0/properties"), "level 1\nsize 16\ntype 9\n");
}

pub fn make_nodes(cards: &[Card]) {
    let node = |path: &Path, major, minor| {
        let number = rustix::fs::makedev(major, minor);
        rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), number).unwrap();
        rustix::fs::chown(path, None, Some(Gid::from_raw(RENDER_GROUP))).unwrap();
        rustix::fs::chmod(path, Mode::from(0o660)).unwrap();
    };
    let dri = Path::new("/dev/dri");
    fs::create_dir_all(dri).unwrap();
    node("/dev/kfd".as_ref(), majors::KFD, 0);
    for &minor in cards.iter().flat_map(|card| &card.minors) {
        let [card, render] = node_names(minor);
        node(&dri.join(card), majors::DRM, minor - 127);
        node(&dri.join(render), majors::DRM, minor);
    }
}

/// The emulated KFD asks the kernel about these, to learn which GPUs a cgroup denies.
pub(super) fn make_nodes_for_kfd(cards: &[Card]) {
    sh("mkdir /run/sim/kfd-nodes");
    for Gpu { node, minor, .. } in gpus(cards) {
        sh(&format!("mknod -m 444 /run/sim/kfd-nodes/{node} c {} {minor}", majors::DRM));
    }
}

/// `card0` is the server's own graphics.
fn node_names(render_minor: u32) -> [String; 2] {
    [format!("card{}", render_minor - 127), format!("renderD{render_minor}")]
}

fn gpu_id(node: u32) -> u32 {
    41_000 + node * 7
}
