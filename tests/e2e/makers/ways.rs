//! By each way in, the maker's programs in the container see exactly the GPUs that were given.

use super::{amd_host, assert_sees, gpus_in, look, with_each_driver, with_each_driver_on_v1};
use crate::sim::emulated::VOLUMES;
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Sim, Way, command, link, people, run, sh};

fn variable(sim: &Sim) -> &'static str {
    if sim.host.amd.is_empty() { "NVIDIA_VISIBLE_DEVICES" } else { "AMD_VISIBLE_DEVICES" }
}

fn by_the_shim_and_the_hook(sim: &mut Sim) {
    let asking = |list: &str| sim.bundle().env(&format!("{}={list}", variable(sim)));
    for way in Way::ALL {
        assert_sees(sim, &asking("1,3").output(way, look(sim)), "1,3");
    }
    for way in Way::BOTH {
        assert_sees(sim, &asking("all").output(way, look(sim)), "0,1,2,3");
        let as_user = asking("2").edit(|spec| spec["process"]["user"]["uid"] = 1234.into());
        assert_sees(sim, &as_user.output(way, look(sim)), "2");
    }
    let _first = asking("0").sleeper(Way::Shim);
    assert_sees(sim, &sim.bundle().count(3).output(Way::Shim, look(sim)), "1,2,3");
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_by_the_shim_and_the_hook() {
    with_each_driver(by_the_shim_and_the_hook);
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_and_amd_smi_by_the_shim_and_the_hook() {
    amd_host().run(by_the_shim_and_the_hook);
}

fn through_attach_and_detach(sim: &mut Sim) {
    let bundle = sim.bundle().env(&format!("{}=none", variable(sim)));
    let container = bundle.capabilities("compute,utility").sleeper(Way::ShimCreate);
    for (line, gpus) in [("attach c0 3", "3"), ("attach c0 0", "0,3"), ("detach c0 3", "0")] {
        sh(&format!("rungpuctl {line}"));
        assert_sees(sim, &container.exec(look(sim)), gpus);
    }
    sh("rungpuctl detach c0");
    assert_sees(sim, &container.exec(look(sim)), "none");
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_through_attach_and_detach() {
    with_each_driver(through_attach_and_detach);
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_and_amd_smi_through_attach_and_detach() {
    amd_host().run(through_attach_and_detach);
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_by_nvidia_container_cli() {
    with_each_driver(|sim| {
        engines::add_nvidias_names();
        let bundle = sim.bundle();
        let container = bundle.create(Way::Plain, look(sim)).unwrap();
        let (pid, rootfs) = (container.pid(), bundle.rootfs.display());
        sh(&format!(
            "nvidia-container-cli configure --device=0,2 --compute --utility --pid={pid} {rootfs}"
        ));
        run(&mut container.call("start")).success();
        assert_sees(sim, &container.finish().stdout, "0,2");
    });
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_under_docker_run_gpus() {
    with_each_driver_on_v1(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        let _daemon = engines::dockerd();
        let docker = format!("docker run --rm --network none {VOLUMES}");

        let listed = sh(&format!("{docker} --gpus device=2 {IMAGE} nvidia-smi -L"));
        let driver = sim.host.version.unwrap();
        eprintln!("docker run --gpus device=2 nvidia-smi -L, with driver {driver}:\n{listed}");
        assert_eq!(listed, format!("GPU 0: NVIDIA A100-SXM4-80GB (UUID: {})", sim.uuid(2)));

        for (flags, gpus) in [
            ("--gpus all", "0,1,2,3"),
            ("--gpus 2", "0,1"),
            ("--gpus '\"device=1,3\"' --user 1234", "1,3"),
            ("--gpus all -e RUNGPU_COUNT=1", "0"),
        ] {
            assert_sees(sim, &sh(&format!("{docker} {flags} {IMAGE} sh -c '{}'", look(sim))), gpus);
        }
    });
}

/// Docker's own `--gpus` for AMD, which only sets this variable, is in `make test-engines`.
#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_and_amd_smi_under_docker() {
    amd_host().cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        link("/usr/local/bin/amd-container-runtime", "rungpu");
        sh("rungpuctl register docker --default");
        let _daemon = engines::dockerd();
        let docker = format!("docker run --rm --network none {VOLUMES}");
        let seen =
            sh(&format!("{docker} -e AMD_VISIBLE_DEVICES=1,3 {IMAGE} sh -c '{}'", look(sim)));
        assert_sees(sim, &seen, "1,3");
    });
}

/// Returns what the programs print in a container of root's, and in one of a user's.
fn under_podman(sim: &Sim, flags: &str) -> [String; 2] {
    ["", &people::by("ann")].map(|user| {
        let line = format!("{user} podman run --rm --pull never {VOLUMES} {flags} {IMAGE} sh -c");
        run(command(&line).arg(look(sim))).success()
    })
}

fn set_up_podman(sim: &Sim) {
    engines::install(sim);
    engines::configure_podman();
    people::add();
    // Without ranges of ids, a rootless Podman needs no `newuidmap`.
    sh(&format!(
        ": >/etc/subuid; : >/etc/subgid; {} podman load -qi {}
         rungpuctl register podman; rungpuctl cdi --output /etc/cdi/rungpu.json",
        people::by("ann"),
        engines::IMAGE_FILE,
    ));
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_under_podman_with_and_without_root() {
    with_each_driver_on_v1(|sim| {
        set_up_podman(sim);
        for (flags, gpus) in [
            ("--device nvidia.com/gpu=1 --device nvidia.com/gpu=2", "1,2"),
            ("--runtime rungpu -e NVIDIA_VISIBLE_DEVICES=3", "3"),
            ("--runtime rungpu --device nvidia.com/gpu=all -e RUNGPU_COUNT=1", "0"),
        ] {
            for seen in under_podman(sim, flags) {
                assert_sees(sim, &seen, gpus);
            }
        }
    });
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_under_podman_with_and_without_root() {
    amd_host().cgroups(Cgroups::V1).run(|sim| {
        set_up_podman(sim);
        sh("chmod 666 /dev/kfd /dev/dri/*");
        for flags in ["--device amd.com/gpu=1", "--runtime rungpu -e AMD_VISIBLE_DEVICES=1"] {
            let [as_root, rootless] = under_podman(sim, flags);
            assert_sees(sim, &as_root, "1");
            // A rootless container has no device filter, so KFD shows `amd-smi` all the GPUs.
            let rocminfo = rootless.lines().next().unwrap();
            assert_eq!(gpus_in(sim, rocminfo), "1", "{rootless}");
        }
    });
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn cuda_on_the_host_sees_the_gpus_of_its_run() {
    with_each_driver(|sim| {
        assert_eq!(gpus_in(sim, &sh("echo $(rungpuctl run --gpus 1,2 -- cuda-gpus)")), "1,2");
    });
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_on_the_host_sees_the_gpus_of_its_run() {
    amd_host().run(|sim| {
        let seen = sh("echo $(rungpuctl run --gpus 0,2 -- rocminfo | grep Uuid)");
        assert_eq!(gpus_in(sim, &seen), "0,2");
    });
}
