//! Debian under qemu: a whole machine that boots, with the GPUs of a simulated host.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Child;
use std::time::Duration;

use super::hardware::majors;
use super::shell::{copy, sh, write};
use super::{LIBDIR, Sim, downloaded, engines, source_dir, target_dir};

/// The files that the machine gets.
const STAGE: &str = "/run/sim/stage";
const CONSOLE: &str = "/run/sim/console";
const SHELL: &str = "/run/sim/shell";
/// It only keeps a broken test from hanging. An emulator on a busy host is very slow.
const PATIENCE: Duration = Duration::from_secs(900);

/// Puts the simulated host's cards among what the kernel shows, until the next boot.
const SHOW_AMD: &str = "mkdir /run/sys; mount -t sysfs sysfs /run/sys
    for dir in module class bus/pci/devices; do
        mount -t tmpfs -o mode=755 sim /sys/$dir; ln -s /run/sys/$dir/* /sys/$dir
    done
    rm -f /sys/class/drm; tar -C / -xpf /root/amd.tar
    sed '/^Character/r /root/amd-majors' /proc/devices >/run/devices; mount --bind /run/devices /proc/devices";

/// What a machine boots.
#[derive(Clone, Copy, PartialEq)]
pub enum System {
    /// Debian 13, with Docker.
    Stable,
    /// Debian's testing suite, with Docker and Podman, under AppArmor.
    AppArmor,
    /// The same under SELinux, which starts permissive.
    Selinux,
}

impl System {
    /// What `scripts/fetch-machine` calls it.
    fn name(self) -> &'static str {
        match self {
            Self::Stable => "amd64",
            Self::AppArmor | Self::Selinux => "testing",
        }
    }

    fn kernel_arguments(self) -> &'static str {
        match self {
            Self::Stable | Self::AppArmor => "",
            // Podman is the engine of such hosts, and the others would only slow the boot.
            Self::Selinux => {
                "security=selinux systemd.mask=docker.socket systemd.mask=docker.service systemd.mask=containerd.service"
            }
        }
    }
}

/// It is switched off when this is dropped.
pub struct Machine {
    qemu: Child,
    /// A root shell, on the second serial port.
    shell: BufReader<UnixStream>,
}

impl Machine {
    /// The machine has the driver of `sim`, whose module is not loaded. In `/root` it has `files`,
    /// and [`engines::IMAGE`] as `image.tar`.
    pub fn boot(sim: &Sim, system: System, files: &str) -> Self {
        let debian = downloaded(&format!("machine-{}", system.name()));
        let debian = debian.expect("run this test through `make`");
        let has_amd = !sim.host.amd.is_empty();
        if has_amd {
            stage_amd();
        } else {
            stage_module(&debian.join("root"));
            stage_driver();
        }
        engines::build_image(sim);
        let image = engines::IMAGE_FILE;
        sh(&format!(
            "install -Dt {STAGE}/root {image} {files}; tar -C {STAGE} -cf {STAGE}.tar $(ls {STAGE})"
        ));

        let port = UnixListener::bind(SHELL).unwrap();
        let mut qemu = std::process::Command::new(source_dir().join("qemu"));
        qemu.arg(target_dir().join("downloads")).args([system.name(), &format!("{STAGE}.tar")]);
        qemu.arg(format!(
            "console=ttyS0 systemd.default_timeout_start_sec=900 {}",
            system.kernel_arguments()
        ));
        qemu.args(["-serial", &format!("file:{CONSOLE}"), "-serial", &format!("unix:{SHELL}")]);
        let mut qemu = qemu.spawn().unwrap();
        port.set_nonblocking(true).unwrap();
        let mut shell = None;
        super::wait_until("qemu has started", || {
            assert_eq!(qemu.try_wait().unwrap(), None, "qemu has ended");
            shell = port.accept().ok();
            shell.is_some()
        });
        let (shell, _) = shell.unwrap();
        shell.set_read_timeout(Some(PATIENCE)).unwrap();

        let mut machine = Self { qemu, shell: BufReader::new(shell) };
        machine.wait_for_boot();
        machine.sh(
            "modprobe virtio_blk; tar -C / -xf /dev/vda --keep-directory-symlink; depmod; ldconfig",
        );
        machine.sh(if has_amd { SHOW_AMD } else { "systemd-tmpfiles --create sim.conf" });
        machine
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        self.send(&format!("(set -e\n{script}\n) </dev/null 2>&1; echo \"\n@ $?\""));
        let (output, status) = self.read_until("@ ");
        assert_eq!(status, "0", "on the machine: {script}\n{output}");
        output.trim_end().to_owned()
    }

    /// Runs a command that brings the machine down, and waits until it is up again.
    pub fn restart(&mut self, by: &str) {
        self.send(by);
        self.wait_for_boot();
    }

    fn wait_for_boot(&mut self) {
        self.read_until("ready");
        self.sh("systemctl is-system-running --wait || { systemctl --failed; journalctl -bp err; \
                 false; }");
    }

    fn send(&mut self, line: &str) {
        writeln!(self.shell.get_mut(), "{line}").unwrap();
    }

    /// What comes before a line that starts with `mark`, and the rest of that line.
    fn read_until(&mut self, mark: &str) -> (String, String) {
        let mut before = String::new();
        for line in self.shell.by_ref().lines() {
            let line = line.unwrap_or_else(|error| panic!("no {mark:?} after {before:?}: {error}"));
            if let Some(rest) = line.strip_prefix(mark) {
                return (before, rest.to_owned());
            }
            before += &(line + "\n");
        }
        panic!("qemu has ended, after {before:?}");
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", sh(&format!("tail -n 30 {CONSOLE}")));
        }
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

/// Builds `module/nvidia.c` with the machine's own compiler, to show what our procfs shows.
fn stage_module(debian: &Path) {
    let found = |kind| sh(&format!("cd /proc; find driver/nvidia -type {kind}"));
    let text = |path: &str| fs::read_to_string(format!("/proc/{path}")).unwrap();
    let directories = String::from_iter(found("d").lines().map(|path| format!("{path:?},")));
    let files = String::from_iter(
        found("f").lines().map(|path| format!("{{{path:?}, {:?}}},", text(path))),
    );
    let header = format!(
        "enum {{ NVIDIA_MAJOR = {}, UVM_MAJOR = {} }};\n\
         static char *directories[] = {{{directories}}};\nstatic char *files[][2] = {{{files}}};\n",
        majors::NVIDIA,
        majors::UVM
    );
    write("/run/sim/module/host.h", header);
    write("/run/sim/module/Kbuild", "obj-m := nvidia.o\n");
    copy(source_dir().join("module/nvidia.c"), "/run/sim/module/nvidia.c");
    let debian = debian.display();
    sh(&format!(
        "release=$(ls {debian}/usr/lib/modules)
         mount --bind /run/sim/module {debian}/mnt; mount --bind /dev {debian}/dev
         mount -t proc proc {debian}/proc
         chroot {debian} env TMPDIR=/mnt make -sC /usr/lib/modules/$release/build M=/mnt modules
         install -Dt {STAGE}/usr/lib/modules/$release/updates /run/sim/module/nvidia.ko"
    ));
}

/// The driver's libraries, and at each boot the files through which the stand-in for NVML works.
fn stage_driver() {
    sh(&format!(
        "install -Dt {STAGE}/usr/bin /usr/bin/nvidia-smi; install -Dt {STAGE}/etc/sim /run/sim/nvml
         mkdir -p {STAGE}{LIBDIR}; cp -a {LIBDIR}/libcuda.so* {LIBDIR}/libnvidia-* {STAGE}{LIBDIR}"
    ));
    write(format!("{STAGE}/etc/tmpfiles.d/sim.conf"), "C /run/sim - - - - /etc/sim\n");
}

fn stage_amd() {
    sh(&format!(
        "mkdir -p {STAGE}/root; grep -E 'drm|kfd' /proc/devices >{STAGE}/root/amd-majors; cd /
         tar -cf {STAGE}/root/amd.tar sys/module/amdgpu sys/class/kfd sys/class/drm \
             sys/bus/pci/devices/* dev/kfd dev/dri"
    ));
}
