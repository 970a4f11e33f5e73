//! The distribution's container engines, which `make test` has unpacked, on the simulated host.

use std::fs::File;
use std::process::Child;

use serde_json::{Value, json};

use super::shell::{command, link, run, sh, wait_until, write};
use super::{Sim, downloaded};

/// Like a CUDA image, it asks for all GPUs. It also serves as a pod's sandbox.
pub const IMAGE: &str = "localhost/image:1";
pub const IMAGE_FILE: &str = "/run/sim/image.tar";

/// Installs the engines, and builds the image.
pub fn install(sim: &Sim) {
    add_files_of("engines");
    // dockerd and the kubelet would set these for the whole machine, unless they read so already.
    for (name, value) in [
        ("kernel/keys/root_maxbytes", 25_000_000),
        ("kernel/keys/root_maxkeys", 1_000_000),
        ("kernel/panic", 10),
        ("kernel/panic_on_oops", 1),
        ("vm/overcommit_memory", 1),
        ("vm/panic_on_oom", 0),
    ] {
        write(format!("/run/sim/sysctl/{name}"), format!("{value}\n"));
        sh(&format!("mount --bind /run/sim/sysctl/{name} /proc/sys/{name}"));
    }
    // An overlay cannot keep its changes on the overlay that /var is here.
    sh("ip link set lo up; rm -rf /etc/docker /etc/containerd /etc/containers/containers.conf
        for dir in containerd containers docker kubelet; do mkdir -p /var/lib/$dir; mount -t tmpfs \
        data /var/lib/$dir; done");
    build_image(sim);
}

pub fn build_image(sim: &Sim) {
    let rootfs = sim.bundle().rootfs;
    let digest = sh(&format!(
        "cd /run/sim; tar -C {} --owner=0 --group=0 -cf layer.tar .; sha256sum layer.tar",
        rootfs.display()
    ));
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]},
        "config": {
            "Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"],
            "Cmd": ["sh", "-c", "exec sleep 600"],
        },
    });
    write("/run/sim/image.json", config.to_string());
    write(
        "/run/sim/manifest.json",
        json!([{"Config": "image.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]).to_string(),
    );
    sh(&format!("tar -C /run/sim -cf {IMAGE_FILE} manifest.json image.json layer.tar"));
}

/// The same with Docker 28 and its Compose, containerd 2 and Podman 5, which `make test-engines`
/// has downloaded. [`dockerd`], [`containerd`] and [`configure_podman`] then start those.
pub fn install_todays(sim: &Sim) {
    install(sim);
    let podman = downloaded("testing-podman").expect("run `make test-engines`");
    add_files_of("testing");
    // These programs have been told to take their libraries from there.
    sh(&format!(
        "mkdir /run/sim/podman; mount --bind -o ro {} /run/sim/podman; cd /run/sim/podman/usr/bin
         cp --remove-destination podman crun /usr/bin; install -m 4755 new?idmap /usr/bin
         cp ../sbin/criu /usr/sbin; install -D -t /usr/lib/podman ../lib/podman/netavark",
        podman.display()
    ));
    link("/usr/local/lib/docker/cli-plugins/docker-compose", "/usr/bin/docker-compose");
}

/// Gives rungpu's programs the names of NVIDIA's, as the compat package does.
pub fn add_nvidias_names() {
    for (name, program) in [
        ("container-runtime", "rungpu"),
        ("container-runtime-hook", "rungpu-hook"),
        ("container-cli", "rungpuctl"),
        ("ctk", "rungpuctl"),
        ("cdi-hook", "rungpuctl"),
    ] {
        link(format!("/usr/local/bin/nvidia-{name}"), program);
    }
}

/// Writes a Compose project, and returns the words that run Compose on it. Each service gets the
/// image and no network, unless it says otherwise.
pub fn compose(project: &str, mut services: Value) -> String {
    for service in services.as_object_mut().unwrap().values_mut() {
        let defaults = [("image", IMAGE), ("network_mode", "none"), ("stop_grace_period", "0s")];
        for (key, value) in defaults {
            service.as_object_mut().unwrap().entry(key).or_insert(value.into());
        }
    }
    let file = format!("/run/sim/compose/{project}/compose.yaml");
    write(&file, json!({"services": services}).to_string());
    format!("docker compose -f {file}")
}

/// Links the files of unpacked packages into this machine.
pub fn add_files_of(name: &str) {
    let download = downloaded(name).expect("run `make test`").display().to_string();
    // The checkout may be in a home that the simulated users cannot enter.
    let dir = format!("/usr/unpacked/{name}");
    sh(&format!(
        "mkdir -p {dir}; mount --bind -o ro {download} {dir}
         cp -rs --remove-destination {dir}/usr/bin /usr; cp -rsn {dir}/usr {dir}/etc / || true
         [ ! -d {dir}/usr/sbin ] || cp -rs --remove-destination {dir}/usr/sbin /usr
         [ ! -d {dir}/lib ] || cp -rsn {dir}/lib /usr || true
         for program in $(ls {dir}/usr/bin); do rm -f /usr/local/bin/$program; done"
    ));
}

/// A daemon, which is stopped when this is dropped.
pub struct Daemon {
    child: Child,
    log: String,
}

impl Daemon {
    /// Returns once the command `ready` succeeds.
    pub fn start(line: &str, ready: &str) -> Self {
        let log =
            format!("/run/sim/{}.log", line.split(' ').next().unwrap().rsplit('/').next().unwrap());
        let file = File::create(&log).unwrap();
        let child = command(line).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        let mut daemon = Self { child, log };
        wait_until("the daemon is ready", || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "{line} has ended");
            run(command("sh -c").arg(ready)).ok
        });
        daemon
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", sh(&format!("tail -n 15 {}", self.log)));
        }
        let _ = run(&mut command(&format!("kill {}", self.pid())));
        let _ = self.child.wait();
    }
}

/// It reads `/etc/docker/daemon.json`.
pub fn dockerd() -> Daemon {
    let daemon = Daemon::start(
        "dockerd --iptables=false --ip-forward=false --bridge=none --shutdown-timeout=1",
        "docker info",
    );
    sh(&format!("docker load -qi {IMAGE_FILE}"));
    daemon
}

/// What the tests need in `/etc/containerd/config.toml`, before `register` adds to it.
pub fn configure_containerd() {
    let settings =
        format!("sandbox_image = {IMAGE:?}\nrestrict_oom_score_adj = true\nenable_cdi = true\n");
    write(
        "/etc/containerd/config.toml",
        format!("version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\n{settings}"),
    );
}

pub fn containerd() -> Daemon {
    let daemon = Daemon::start("containerd", "ctr --connect-timeout 1s version");
    sh(&format!("ctr -n k8s.io images import {IMAGE_FILE}"));
    wait_until("CRI has the image", super::cri::has_image);
    daemon
}

pub fn configure_podman() {
    write(
        "/etc/containers/containers.conf",
        "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=4096:4096']\npids_limit = \
         0\nnetns = 'none'\ndefault_capabilities = ['MKNOD']\n[engine]\ncgroup_manager = \
         'cgroupfs'\nevents_logger = 'file'\n",
    );
    // The package that has this is not unpacked where the machine has it installed.
    let policy = json!({"default": [{"type": "insecureAcceptAnything"}]});
    write("/etc/containers/policy.json", policy.to_string());
    sh(&format!("podman load -qi {IMAGE_FILE}"));
}
