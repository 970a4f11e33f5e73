//! The simulated GPUs, as procfs, sysfs, `/dev` and NVML show them.

use std::fmt::Write;
use std::fs;

use rustix::fs::{CWD, FileType, Mode};

use super::shell::{sh, write};
use super::{Host, amd};

/// From the range that Linux leaves unassigned. So no real driver can answer for these nodes,
/// and a program that assumes the real 195 fails.
pub mod majors {
    pub const NVIDIA: u32 = 120;
    pub const UVM: u32 = 121;
    pub const CAPS: u32 = 122;
    pub const IMEX: u32 = 123;
    pub const DRM: u32 = 124;
    pub const OTHER: u32 = 125;
    pub const KFD: u32 = 126;
}

/// In [`Gpu::nvlinks`], a link to a switch.
pub const NVSWITCH: u32 = 99;
const PROC: &str = "/proc/driver/nvidia";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Sound,
    OffTheBus,
    /// NVML says that it is lost, but it still answers on the bus.
    SilentlyLost,
    /// NVML describes it, and says that it is lost only when asked for its processes.
    LostLater,
    /// It failed `RmInitAdapter`, so NVML does not count it.
    NotStarted,
    /// NVML answers NO_PERMISSION.
    Denied,
}

#[derive(Clone)]
pub struct Gpu {
    pub minor: u32,
    pub uuid: String,
    pub bus: u32,
    pub model: &'static str,
    /// NVML's number: 2 is Tesla, 5 GeForce, 14 Nvidia.
    pub brand: u32,
    pub arch: &'static str,
    /// 0 if it uses the machine's memory, and reports none.
    pub mebibytes: u64,
    pub health: Health,
    /// The profile in each slot, or "" for an empty one. Slot `n` is GPU instance `n + 7`.
    pub migs: Option<Vec<&'static str>>,
    /// The GPU at the far end of each link.
    pub nvlinks: Vec<u32>,
    pub pcie_switch: u32,
    pub socket: u32,
    /// A process that is computing on it.
    pub process: Option<u32>,
}

impl Gpu {
    pub fn new(index: u32, minor: u32) -> Self {
        let id = 0x5d3c_91e7_u32.wrapping_mul(index + 1);
        Self {
            minor,
            uuid: format!(
                "GPU-{id:08x}-6b1f-4c8e-a2d4-{:012x}",
                0x70e3_c95b_8a00 + u64::from(index)
            ),
            bus: 0x1a + index * 4,
            model: "NVIDIA A100-SXM4-80GB",
            brand: 14,
            arch: "8.0",
            mebibytes: 80 << 10,
            health: Health::Sound,
            migs: None,
            nvlinks: Vec::new(),
            pcie_switch: 0,
            socket: 0,
            process: None,
        }
    }

    pub fn bus_id(&self) -> String {
        format!("0000:{:02x}:00.0", self.bus)
    }

    pub fn mig_uuid(&self, slot: u32) -> String {
        let profile = self.migs.as_ref().unwrap()[slot as usize];
        format!("MIG-{slot}{:02x}{}", profile.as_bytes()[0], &self.uuid[7..])
    }

    /// The minor of a slot's GPU instance, as the driver numbers it. The next is that of its
    /// compute instance.
    pub fn mig_minor(&self, slot: u32) -> u32 {
        3 + self.minor * 135 + (slot + 7) * 9
    }

    fn slots(&self) -> impl Iterator<Item = (u32, &'static str)> {
        (0..).zip(self.migs.iter().flatten().copied()).filter(|(_, profile)| !profile.is_empty())
    }
}

/// Puts files that we can write in the place of the kernel's, and takes `modprobe` away.
pub fn mount_kernel_views() {
    sh("for dir in /proc/driver /sys/bus/pci/devices /sys/module; do mount -t tmpfs -o mode=755 \
        sim $dir; done
        install -m 644 /dev/null /run/sim/devices && mount --bind /run/sim/devices /proc/devices
        install -m 666 /dev/null /run/sim/nvml-loads");
    // A module can be loaded if the test has left a script for it.
    write(
        "/usr/local/sbin/modprobe",
        "#!/bin/sh\n[ -e \"/run/sim/modules/$1\" ] && exec sh \"/run/sim/modules/$1\"\necho \
         \"modprobe: FATAL: Module $1 not found\" >&2; exit 1\n",
    );
    sh("chmod 755 /usr/local/sbin/modprobe");
}

pub fn show(host: &Host) {
    sh("rm -rf /proc/driver/* /sys/bus/pci/devices/*");
    let mut devices = String::from("Character devices:\n  1 mem\n");
    if let Some(version) = host.version {
        use majors::*;
        for (major, name) in [
            (NVIDIA, "nvidia"),
            (NVIDIA, "nvidiactl"),
            (UVM, "nvidia-uvm"),
            (CAPS, "nvidia-caps"),
            (IMEX, "nvidia-caps-imex-channels"),
        ] {
            writeln!(devices, "{major} {name}").unwrap();
        }
        show_module(version);
        host.gpus.iter().for_each(show_gpu);
        write("/proc/driver/nvidia-caps/mig-minors", mig_minors(host));
        write("/run/sim/nvml", for_nvml(host));
        write("/run/sim/module-version", version);
    }
    if !host.amd.is_empty() {
        writeln!(devices, "{} drm\n{} kfd", majors::DRM, majors::KFD).unwrap();
        amd::show(&host.amd);
    }
    fs::write("/run/sim/devices", devices + "\nBlock devices:\n120 not-a-gpu\n").unwrap();
}

fn show_module(version: &str) {
    fs::create_dir_all("/sys/module/nvidia").unwrap();
    fs::create_dir_all(format!("{PROC}/gpus")).unwrap();
    write(
        format!("{PROC}/version"),
        format!(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Thu Feb 22 01:44:30 UTC \
             2024\nGCC version:  gcc version 12.2.0 (Debian 12.2.0-14)\n"
        ),
    );
    let params = "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n";
    write(format!("{PROC}/params"), params);
    write(format!("{PROC}/registry"), "Binary: \"\"\n");
    show_capability("mig/config", 1, 0o400);
    show_capability("mig/monitor", 2, 0o444);
}

fn show_gpu(gpu: &Gpu) {
    let (bus_id, Gpu { model, uuid, minor, .. }) = (gpu.bus_id(), gpu);
    write(
        format!("{PROC}/gpus/{bus_id}/information"),
        format!(
            "Model: \t\t {model}\nIRQ:   \t\t 42\nGPU UUID: \t {uuid}\nBus Location: \t \
             {bus_id}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
        ),
    );
    let pci = format!("/sys/bus/pci/devices/{bus_id}");
    write(format!("{pci}/vendor"), "0x10de\n");
    write(format!("{pci}/class"), "0x030200\n");
    write(
        format!("{pci}/config"),
        if gpu.health == Health::OffTheBus { [0xff, 0xff] } else { [0xde, 0x10] },
    );
    for name in [format!("card{}", minor + 1), format!("renderD{}", minor + 128)] {
        fs::create_dir_all(format!("{pci}/drm/{name}")).unwrap();
    }
    for (slot, _) in gpu.slots() {
        let instance = format!("gpu{minor}/mig/gi{}", slot + 7);
        show_capability(&format!("{instance}/access"), gpu.mig_minor(slot), 0o444);
        show_capability(&format!("{instance}/ci0/access"), gpu.mig_minor(slot) + 1, 0o444);
    }
}

fn show_capability(name: &str, minor: u32, mode: u32) {
    let text = format!("DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n");
    write(format!("{PROC}/capabilities/{name}"), text);
}

/// Every instance that a GPU could have.
fn mig_minors(host: &Host) -> String {
    let mut text = String::from("config 1\nmonitor 2\n");
    for (gpu, n) in host.gpus.iter().flat_map(|gpu| (0..135).map(|n| (gpu.minor, n))) {
        let part = if n % 9 == 0 { String::new() } else { format!("/ci{}", n % 9 - 1) };
        writeln!(text, "gpu{gpu}/gi{}{part}/access {}", n / 9, 3 + gpu * 135 + n).unwrap();
    }
    text
}

/// The lines that `c/machine.h` reads.
pub fn for_nvml(host: &Host) -> String {
    let (delay, persistent) = (host.nvml_delay.as_millis(), u8::from(host.is_persistent));
    let mut text = format!("driver {} {delay} {persistent}\n", host.cuda);
    for (index, gpu) in host.gpus.iter().enumerate() {
        let Gpu { minor, uuid, bus, brand, arch, model, pcie_switch, socket, .. } = gpu;
        let (memory, process) = (gpu.mebibytes << 20, gpu.process.unwrap_or(0));
        let (health, mig) = (gpu.health as u8, u8::from(gpu.migs.is_some()));
        write!(text, "gpu {minor} {uuid} 00000000:{bus:02X}:00.0 {brand} {arch} {memory} ")
            .unwrap();
        writeln!(text, "{health} {mig} {pcie_switch} {socket} {process} {model}").unwrap();
        for (slot, profile) in gpu.slots() {
            let size: u64 =
                profile.split('.').next_back().unwrap().trim_end_matches("gb").parse().unwrap();
            let (instance, uuid, memory) = (slot + 7, gpu.mig_uuid(slot), size << 30);
            writeln!(text, "mig {index} {slot} {instance} 0 {uuid} {memory} {model} MIG {profile}")
                .unwrap();
        }
        gpu.nvlinks.iter().for_each(|far| writeln!(text, "link {index} {far}").unwrap());
    }
    text
}

/// The nodes that a host has once someone has used its GPUs. Those of MIG are made on demand.
pub fn make_nodes(host: &Host) {
    if !host.amd.is_empty() {
        amd::make_nodes(&host.amd);
    }
    if host.version.is_none() {
        return;
    }
    let node = |path: &str, major, minor, mode| {
        let number = rustix::fs::makedev(major, minor);
        rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), number).unwrap();
        rustix::fs::chmod(path, Mode::from(mode)).unwrap();
    };
    fs::create_dir_all("/dev/dri").unwrap();
    node("/dev/nvidiactl", majors::NVIDIA, 255, 0o666);
    node("/dev/nvidia-modeset", majors::NVIDIA, 254, 0o666);
    node("/dev/nvidia-uvm", majors::UVM, 0, 0o666);
    node("/dev/nvidia-uvm-tools", majors::UVM, 1, 0o666);
    for minor in host.gpus.iter().map(|gpu| gpu.minor) {
        node(&format!("/dev/nvidia{minor}"), majors::NVIDIA, minor, 0o666);
        node(&format!("/dev/dri/card{}", minor + 1), majors::DRM, minor + 1, 0o660);
        node(&format!("/dev/dri/renderD{}", minor + 128), majors::DRM, minor + 128, 0o660);
    }
}
