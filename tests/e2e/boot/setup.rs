//! From the debs to a container with a GPU, by `rungpuctl setup`.

use crate::sim::engines::IMAGE;
use crate::sim::{Host, Machine, System, sh, write};

const INSTALL: &str = "cd /root; apt-get install -qy ./rungpu_*.deb ./rungpu-*-compat_*.deb";
const DOCKER: &str = "docker run --rm --network none";
/// `gpus` makes device nodes.
const PODMAN: &str = "podman run --rm --network none --cap-add MKNOD";
const AGREEING: &str = "printf 'y\\ny\\n' | rungpuctl setup";

#[test]
#[ignore = "needs the packages and an emulator: run `make test-boot`"]
fn with_nvidias_gpus() {
    Host::with_gpus(2).run(|sim| {
        sim.install_cuda("");
        build_a_stand_in_for_the_toolkit();
        let files = "dist/rungpu_*_amd64.deb dist/rungpu-nvidia-compat_*.deb /run/toolkit.deb";
        let machine = &mut Machine::boot(sim, System::Stable, files);
        machine
            .sh("modprobe nvidia; cd /root; docker load -qi image.tar; podman load -qi image.tar");
        under_a_running_docker_and_with_a_step_that_fails(machine);
        after_nvidias_toolkit(machine);
        with_podman_alone(machine);
    });
}

#[test]
#[ignore = "needs the packages and an emulator: run `make test-boot`"]
fn with_amds_gpus() {
    Host::with_amd(2).run(|sim| {
        let files = "dist/rungpu_*_amd64.deb dist/rungpu-amd-compat_*.deb";
        let machine = &mut Machine::boot(sim, System::Stable, files);
        machine.sh("cd /root; docker load -qi image.tar; podman load -qi image.tar");
        machine.sh(INSTALL);
        let said = set_up(machine, AGREEING);
        // Debian 13 has Docker 26.
        assert!(said.contains("as the default") && said.contains("only from 28.3"), "{said}");
        // The image says NVIDIA_VISIBLE_DEVICES=all, as Ollama's does.
        for (command, minors) in [
            (format!("{DOCKER} --device /dev/kfd --device /dev/dri"), "128,129"),
            (format!("{DOCKER} --runtime amd -e AMD_VISIBLE_DEVICES=0"), "129"),
            (format!("{DOCKER} -e RUNGPU_COUNT=1"), "129"),
            (format!("{PODMAN} --device amd.com/gpu=1"), "128"),
        ] {
            assert_eq!(machine.sh(&format!("{command} {IMAGE} gpus")), minors, "{command}");
        }
    });
}

/// It has only the names that Docker looks for.
fn build_a_stand_in_for_the_toolkit() {
    let control = "Package: nvidia-container-toolkit\nVersion: 1.19.0-1\nArchitecture: all\n\
                   Maintainer: -\nDescription: -\n";
    write("/run/toolkit/DEBIAN/control", control);
    for name in ["nvidia-container-runtime", "nvidia-container-runtime-hook"] {
        write(format!("/run/toolkit/usr/bin/{name}"), "#!/bin/sh\nexit 1\n");
    }
    sh("chmod 755 /run/toolkit/usr/bin/*; dpkg-deb -b /run/toolkit /run/toolkit.deb");
}

#[track_caller]
fn set_up(machine: &mut Machine, command: &str) -> String {
    let said = machine.sh(command);
    eprintln!("# {command}\n{said}\n");
    said
}

fn is_running(machine: &mut Machine, container: &str) -> bool {
    machine.sh(&format!("docker inspect -f '{{{{.State.Running}}}}' {container}")) == "true"
}

fn under_a_running_docker_and_with_a_step_that_fails(machine: &mut Machine) {
    machine.sh(&format!("docker run -d --name db --stop-timeout 0 --network none {IMAGE}"));
    assert!(machine.sh(INSTALL).contains("sudo rungpuctl setup"));
    let findings = machine.sh("rungpuctl doctor");
    assert!(
        findings.contains("until Docker is restarted") && findings.contains("no runtime nvidia")
    );

    machine.sh("mount --bind -o ro /etc/containers /etc/containers");
    let said = set_up(machine, "! rungpuctl setup --yes");
    assert!(said.contains("step 4 has failed") && said.contains("Read-only"), "{said}");
    let said = set_up(machine, "umount /etc/containers; rungpuctl setup --yes");
    assert!(!said.contains("daemon.json") && said.contains("stops these containers: db"), "{said}");
    assert!(is_running(machine, "db"));

    assert!(set_up(machine, AGREEING).ends_with("This host is set up."));
    assert!(!is_running(machine, "db"));
    each_way_gives_a_gpu(machine);
    assert!(machine.sh("rungpuctl setup").contains("There is nothing to change."));
}

fn each_way_gives_a_gpu(machine: &mut Machine) {
    for command in [
        format!("{DOCKER} --gpus 1"),
        format!("{DOCKER} --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=0"),
        format!("{DOCKER} --runtime rungpu -e RUNGPU_COUNT=1"),
        format!("{PODMAN} --device nvidia.com/gpu=0"),
    ] {
        let seen = machine.sh(&format!("{command} {IMAGE} sh -c 'gpus; probe load libcuda.so.1'"));
        assert!(seen.starts_with("0\nlibcuda"), "{command}: {seen}");
    }
}

fn remove_rungpu(machine: &mut Machine) {
    machine.sh("rungpuctl unregister podman; dpkg -P rungpu-nvidia-compat rungpu
                rm -f /etc/docker/daemon.json /run/cdi/*");
}

/// Docker knows `--gpus` already, so nothing is restarted.
fn after_nvidias_toolkit(machine: &mut Machine) {
    remove_rungpu(machine);
    machine.sh(
        r#"dpkg -i /root/toolkit.deb
           echo '{"runtimes": {"nvidia": {"args": [], "path": "nvidia-container-runtime"}}}' >/etc/docker/daemon.json
           systemctl restart docker; docker start db"#,
    );
    machine.sh(INSTALL);
    let said = set_up(machine, AGREEING);
    assert!(!said.contains("Restart") && said.ends_with("This host is set up."), "{said}");
    assert!(is_running(machine, "db"));
    each_way_gives_a_gpu(machine);
}

fn with_podman_alone(machine: &mut Machine) {
    remove_rungpu(machine);
    machine.sh(
        "systemctl stop docker docker.socket; rm /usr/sbin/dockerd; dpkg -i /root/rungpu_*.deb",
    );
    let said = set_up(machine, "rungpuctl setup --yes");
    assert!(said.contains("Found Podman.") && said.ends_with("This host is set up."), "{said}");
    for flags in ["--device nvidia.com/gpu=1", "--runtime rungpu -e NVIDIA_VISIBLE_DEVICES=1"] {
        assert_eq!(machine.sh(&format!("{PODMAN} {flags} {IMAGE} gpus")), "1", "{flags}");
    }
}
