//! The current releases of the engines, which `make test-engines` downloads.

use serde_json::json;

use super::{CUDA, NO_SUCH_GPU, SEE, containerd, fails_with};
use crate::manual::blocks;
use crate::sim::engines::{self, Daemon, IMAGE};
use crate::sim::{Cgroups, Host, Sim, Way, as_user, sh, write};

const RUN: &str = "docker run --rm --network none";
/// Like `SEE`, for a container that has no device filter to ask.
const NODES: &str = "sh -c 'echo $(ls /dev/nvidia[0-9]; probe load libcuda.so.1)'";

fn on_todays_engines(part: impl FnOnce(&mut Sim)) {
    Host::with_gpus(4).cgroups(Cgroups::V1).run(|sim| {
        engines::install_todays(sim);
        part(sim);
    });
}

/// The words that run a command as a user who may hold GPUs and run a rootless engine.
fn member() -> String {
    sh("echo 1000:100000:65536 | tee /etc/subuid >/etc/subgid
        echo rungpu:x:2999: >>/etc/group; rungpuctl status
        grep -q :1000: /etc/passwd || echo user:x:1000:1000::/:/bin/sh >>/etc/passwd");
    format!("env --chdir=/ {}", as_user(1000, Some(2999)))
}

#[track_caller]
fn assert_major_version(line: &str, least: u32) {
    let said = sh(line);
    let version =
        said.split([' ', 'v']).find_map(|word| word.split_once('.')?.0.parse::<u32>().ok());
    assert!(version >= Some(least), "{said}");
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn docker_with_gpus_the_runtime_and_cdi() {
    on_todays_engines(|sim| {
        engines::add_nvidias_names();
        write("/etc/docker/daemon.json", "\u{feff}{\r\n \"debug\": false,\n \"runtimes\": {}\r\n}");
        sh("rungpuctl register docker; dockerd --validate
            nvidia-ctk runtime configure --cdi.enabled; dockerd --validate
            rungpuctl cdi --output /etc/cdi/rungpu.json");
        let _daemon = engines::dockerd();
        assert_major_version("docker info --format {{.ServerVersion}}", 28);
        for (flags, gpus) in [
            ("--gpus all", "0,1,2,3"),
            ("--gpus 2", "0,1"),
            ("--gpus '\"device=1,3\"'", "1,3"),
            ("--gpus all -e RUNGPU_COUNT=2", "0,1"),
            ("--runtime rungpu -e NVIDIA_VISIBLE_DEVICES=2", "2"),
            ("--runtime nvidia --gpus device=3", "3"),
            ("--device nvidia.com/gpu=1", "1"),
            ("--runtime rungpu --device nvidia.com/gpu=1", "1"),
        ] {
            assert_eq!(
                sh(&format!("{RUN} {flags} {IMAGE} {SEE}")),
                format!("{gpus} {CUDA}"),
                "{flags}"
            );
        }
        fails_with(&format!("{RUN} --gpus device=9 {IMAGE}"), NO_SUCH_GPU);
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn docker_without_root() {
    Host::with_gpus(4).run(|sim| {
        engines::install_todays(sim);
        engines::add_nvidias_names();
        let user = member();
        sh(&format!("chown 1000 /var/lib/docker; {user} rungpuctl register docker"));
        write(
            "/run/sim/rootless",
            "rm -f /run/docker /run/containerd
             exec unshare --net dockerd --data-root /var/lib/docker --bridge=none \
             --iptables=false --ip6tables=false --ip-forward=false",
        );
        let docker = format!("{user} docker -H unix:///run/user/1000/docker.sock");
        let start = "rootlesskit --copy-up=/etc --copy-up=/run --propagation=rslave";
        let _daemon = Daemon::start(
            &format!("{user} {start} sh /run/sim/rootless"),
            &format!("{docker} info"),
        );
        sh(&format!("{docker} load -qi {}", engines::IMAGE_FILE));
        let run = format!("{docker} run --network host");
        sh(&format!("{run} -d --name train --runtime rungpu -e RUNGPU_COUNT=1 {IMAGE}"));
        assert_eq!(sim.column("leases", "name"), "train");
        for (flags, gpu) in [("--gpus device=3", 3), ("--gpus all -e RUNGPU_COUNT=1", 1)] {
            let seen = sh(&format!("{run} --rm {flags} {IMAGE} {NODES}"));
            assert_eq!(seen, format!("/dev/nvidia{gpu} {CUDA}"));
        }
        sh(&format!("{docker} rm -f train"));
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn compose_in_each_of_its_ways_to_ask() {
    on_todays_engines(|sim| {
        engines::add_nvidias_names();
        sh("rungpuctl register docker");
        let _daemon = engines::dockerd();
        let reserving =
            |device| json!({"deploy": {"resources": {"reservations": {"devices": [device]}}}});
        let compose = engines::compose(
            "lab",
            json!({
                "listed": reserving(json!({"driver": "nvidia", "device_ids": ["0"], "capabilities": ["gpu"]})),
                "short": {"gpus": "all", "environment": ["RUNGPU_COUNT=1"], "depends_on": ["listed"]},
                "pair": {"runtime": "rungpu", "scale": 2, "environment": ["RUNGPU_COUNT=1"], "depends_on": ["short"]},
            }),
        );
        sh(&format!("{compose} up -d"));
        let mut seen = ["listed-1", "short-1", "pair-1", "pair-2"]
            .map(|name| sh(&format!("docker exec lab-{name} {SEE}")));
        seen[2..].sort();
        assert_eq!(seen, [0, 1, 2, 3].map(|gpu| format!("{gpu} {CUDA}")));
        assert!(sim.column("leases", "name").contains("lab-short-1"));
        sh(&format!("{compose} down"));
        assert_eq!(sim.states(), "free free free free");
    });
}

/// `manual.rs` runs the page's other blocks, on a Docker that has neither Compose nor NVIDIA's names.
#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn the_examples_of_gpus_and_compose_in_the_docs() {
    on_todays_engines(|sim| {
        let page = include_str!("../../../docs/reference/engines.md");
        let block = |kind: &str| blocks(page, kind).remove(0);
        engines::add_nvidias_names();
        sh("rungpuctl register docker");
        let _daemon = engines::dockerd();
        sh(&format!("docker tag {IMAGE} debian"));
        let gpus_in = |output: String| output.matches("NVIDIA A100").count();
        let console = block("console");
        let lines = console.lines().map(|line| line.trim_start_matches("$ "));
        assert_eq!(Vec::from_iter(lines.map(sh).map(gpus_in)), [4, 2, 2]);

        write("/run/sim/docs/compose.yaml", block("yaml"));
        let offline = json!({"network_mode": "none"});
        let services = json!({"services": {"train": offline, "notebook": offline}});
        write("/run/sim/docs/compose.override.yaml", services.to_string());
        let run = |service| sh(&format!("cd /run/sim/docs; docker compose run --rm {service}"));
        assert_eq!(["train", "notebook"].map(run).map(gpus_in), [2, 1]);
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn containerd_2_loads_what_register_writes() {
    on_todays_engines(|_| {
        assert_major_version("containerd --version", 2);
        containerd::versions_1_and_2();
        containerd::version_3();
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn containerd_2_serves_each_strategy_of_the_device_plugin() {
    on_todays_engines(|sim| {
        engines::configure_containerd();
        sh("containerd config migrate >/run/new; mv /run/new /etc/containerd/config.toml
            rungpuctl register containerd --config /etc/containerd/conf.d/gpu.toml
            grep -q 'version = [3-9]' /etc/containerd/conf.d/gpu.toml");
        let _daemon = engines::containerd();
        super::kubernetes::try_each_strategy(sim, true);
    });
}

fn on_podman_5(part: impl FnOnce(&mut Sim)) {
    Host::with_gpus(4).run(|sim| {
        engines::install_todays(sim);
        engines::configure_podman();
        assert_major_version("podman --version", 5);
        sh("rungpuctl cdi --output /etc/cdi/rungpu.json");
        part(sim);
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn podman_5_as_root() {
    on_podman_5(|sim| {
        sh("rungpuctl register podman");
        for (flags, gpus) in [
            ("--runtime rungpu -e RUNGPU_COUNT=1", "0"),
            ("--gpus all", "0,1,2,3"),
            ("--gpus 2", "2"),
            ("--runtime rungpu --device nvidia.com/gpu=1", "1"),
        ] {
            assert_eq!(
                sh(&format!("podman run --rm {flags} {IMAGE} {SEE}")),
                format!("{gpus} {CUDA}")
            );
        }
        assert_eq!(sim.states(), "free free free free");

        let without_cgroups = format!(
            "podman --runtime rungpu run --rm --cgroups=disabled -e NVIDIA_VISIBLE_DEVICES=3 {IMAGE} {NODES}"
        );
        fails_with(&without_cgroups, "not compatible with NoCgroups");
        write(
            "/etc/containers/containers.conf.d/cgroups.conf",
            "[engine]\nruntime_supports_nocgroup = [\"crun\", \"krun\", \"rungpu\"]\n",
        );
        assert_eq!(sh(&without_cgroups), format!("/dev/nvidia3 {CUDA}"));
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn podman_5_names_a_container_that_it_will_remove() {
    on_podman_5(|sim| {
        sh("rungpuctl register podman");
        let run = "podman --runtime rungpu run -d --rm";
        sh(&format!("{run} --name x -e NVIDIA_VISIBLE_DEVICES=0 {IMAGE}"));
        assert_eq!(sim.column("leases", "name"), "x");
        sh("rungpuctl attach x 1");
        assert_eq!(sh("podman exec x gpus"), "0,1");
        sim.config("[allocator]\ngrace = 0");
        sh("rungpuctl evict x");
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn podman_5_without_root() {
    on_podman_5(|sim| {
        let user = member();
        sh(&format!("{user} podman load -qi {}", engines::IMAGE_FILE));
        sh(&format!("{user} rungpuctl register podman"));
        let seen = |flags: &str| sh(&format!("{user} podman run --rm {flags} {IMAGE} {NODES}"));
        assert_eq!(
            seen("--runtime rungpu -e NVIDIA_VISIBLE_DEVICES=1"),
            format!("/dev/nvidia1 {CUDA}")
        );
        assert_eq!(seen("--device nvidia.com/gpu=2"), format!("/dev/nvidia2 {CUDA}"));

        let counting = "--runtime rungpu -e RUNGPU_COUNT=1";
        sh(&format!("{user} podman run -d --name train {counting} {IMAGE}"));
        assert_eq!(sim.column("leases", "name"), "train");
        assert_eq!(seen(counting), format!("/dev/nvidia1 {CUDA}"));
        sh(&format!("{user} podman rm -f -t 0 train"));
        assert_eq!(sim.states(), "free free free free");

        let hook = include_str!("../../../hooks/rungpu.json");
        write("/usr/share/containers/oci/hooks.d/rungpu.json", hook);
        assert_eq!(seen("-e NVIDIA_VISIBLE_DEVICES=3"), format!("/dev/nvidia3 {CUDA}"));
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn crun_under_systemd_keeps_its_gpus_through_a_reload() {
    Host::with_gpus(2).cgroups(Cgroups::Systemd).run(|sim| {
        engines::install_todays(sim);
        sim.config("runtimes = ['crun']");
        let bundle = sim.bundle().gpus("1");
        let bundle =
            bundle.edit(|spec| spec["linux"]["cgroupsPath"] = "system.slice:test:c".into());
        bundle.run_command(Way::Shim, "exec sleep 600");
        let dir = bundle.dir.display();
        sh(&format!(
            "rungpu --systemd-cgroup run -d --bundle {dir} c >{dir}/log 2>&1 || ! cat {dir}/log"
        ));
        sh("systemctl is-active test-c.scope; systemctl daemon-reload");
        assert_eq!(sh(&format!("rungpu exec c {SEE}")), format!("1 {CUDA}"));
        sh("rungpu --systemd-cgroup delete --force c");
    });
}
