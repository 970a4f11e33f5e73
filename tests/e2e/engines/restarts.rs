//! What becomes of containers that an engine starts again, and what their users are told.

use crate::sim::engines::{self, IMAGE};
use crate::sim::people::{self, by};
use crate::sim::{Cgroups, Host, command, run, sh, wait_until, write};

const RUN: &str = "docker run --network none";

#[test]
fn an_ending_outlasts_the_daemon_and_a_reboot() {
    Host::with_gpus(1).run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        sim.config("[allocator]\ngrace = 0");
        let daemon = engines::dockerd();
        for (name, policy) in [("web", "always"), ("train", "on-failure")] {
            sh(&format!("{RUN} -d --gpus 1 --restart {policy} --name {name} {IMAGE}"));
            sh(&format!("rungpuctl evict {name} --reason fan"));
            wait_until("its restart has been refused", || {
                sim.column("failures", "name").contains(name)
            });
        }
        drop(daemon);
        sh("rm -r /run/rungpu");
        let _daemon = engines::dockerd();
        assert!(sim.column("failures", "message").contains("(fan)"));
        assert_eq!(sim.states(), "free");
        sh("docker start web");
        assert_eq!(sim.states(), "held");
        sh("docker rm -f web");
    });
}

#[test]
fn podman_restart_by_hand_gets_the_gpus_each_time() {
    Host::with_minors(&[0]).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        engines::configure_podman();
        sim.config("[allocator]\ngrace = 0");
        sh("rungpuctl register podman --default");
        // Podman passes an image's annotations on, so those of Kubernetes prove nothing.
        let as_pod =
            "--annotation io.kubernetes.pod.namespace=ns --annotation io.kubernetes.pod.name=pod";
        sh(&format!("podman run --rm --network none --name posing {as_pod} {IMAGE} gpus"));
        assert!(sh("rungpuctl history --csv").contains("unknown,posing,"));
        sh(&format!(
            "podman run -d --network none --restart always --stop-timeout 0 --name web {IMAGE}"
        ));
        for _ in 0..4 {
            sh("rungpuctl evict web");
            wait_until("it runs without a GPU", || {
                run(&mut command("podman exec web gpus")).stdout == "none"
            });
            // Podman may fail at this for its own reasons.
            wait_until("it starts", || run(&mut command("podman restart web")).ok);
            assert_eq!(sim.states(), "held");
        }
        wait_until("it is removed", || run(&mut command("podman rm -f web")).ok);
    });
}

#[test]
fn older_containers_and_services_go_on_under_the_labs_config() {
    Host::with_gpus(2).run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        let _daemon = engines::dockerd();
        sh(&format!("{RUN} -d --gpus 1 --name old {IMAGE}; docker kill old"));
        sim.config(&sh("cat configs/lab.toml"));
        sh("docker start old");
        assert_eq!(sim.column("leases", "owner"), "unknown");
        sh("docker rm -f old");

        sim.config("[allocator]\ngrace = 0\nengine-counts = true\n[[quota]]\nowners = ['*']\nmax-idle = '1s'");
        for (gpu, flags) in ["--name service --restart unless-stopped", "--name job"].iter().enumerate() {
            sh(&format!("{RUN} -d --gpus 1 {flags} {IMAGE}"));
            write(format!("/run/sim/use/{}", sim.uuid(gpu)), "0 100");
        }
        wait_until("the job is ended", || sh("rungpuctl enforce").contains("Ending job"));
        assert_eq!(sim.column("leases", "name"), "service");
        sh("docker rm -f service");
    });
}

/// This is what `setup --lab` advises.
#[test]
fn a_service_that_says_it_shares_keeps_all_gpus_and_gets_no_limit_under_a_labs_config() {
    Host::with_gpus(8).run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        people::add();
        let _daemon = engines::dockerd();
        let service = "-d --name service --gpus all -e RUNGPU_HOLD=shared";
        sh(&format!("{} {RUN} {service} {IMAGE}", by("ann")));

        sim.config(&sh("cat configs/lab.toml"));
        sh(&format!("{} docker restart -t 0 service", by("ann")));
        assert_eq!(sh("docker exec service gpus"), "0,1,2,3,4,5,6,7");
        assert_eq!(["owner", "hold"].map(|key| sim.column("leases", key)), ["unknown", "shared"]);
        sh("docker rm -f service");
    });
}

#[test]
fn a_container_keeps_the_nodes_that_it_has_run_with() {
    Host::with_amd(3).run(|sim| {
        engines::install(sim);
        sh("rungpuctl register docker --default");
        let _daemon = engines::dockerd();
        let rocm =
            format!("{RUN} -d --device /dev/kfd --device /dev/dri -e NVIDIA_VISIBLE_DEVICES=void");
        sh(&format!("{rocm} --name old {IMAGE}"));
        assert_eq!(sim.states(), "held held held");
        sh("docker kill old");

        sim.config(&sh("cat configs/lab.toml"));
        sh(&format!("{rocm} --name new -e RUNGPU_OWNER=ann {IMAGE}; docker kill new"));
        for (name, gpus) in [("old", "128,129,130"), ("new", "130")] {
            sh(&format!("docker start {name}"));
            assert_eq!(sh(&format!("docker exec {name} gpus")), gpus);
            sh(&format!("docker rm -f {name}"));
        }
    });
}

#[test]
fn dockers_gpus_all_adds_to_a_containers_nodes_and_an_images_does_not() {
    Host::with_gpus(2).run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        sh("rungpuctl register docker --default");
        let _daemon = engines::dockerd();
        for (flags, gpus) in [("--gpus all", "0,1"), ("", "1")] {
            assert_eq!(sh(&format!("{RUN} --rm --device /dev/nvidia1 {flags} {IMAGE} gpus")), gpus);
        }
    });
}

#[test]
fn a_container_with_a_terminal_is_told_too() {
    Host::with_gpus(1).run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        sh("rungpuctl register docker; rungpuctl reserve 0 --for bob --from 5h --time 1h");
        let _daemon = engines::dockerd();
        for flags in ["--runtime rungpu", "--gpus 1"] {
            let said = sh(&format!("{RUN} --rm -t {flags} {IMAGE} sleep 1 2>&1"));
            assert_eq!(
                said.matches("this job's time on it ends then").count(),
                1,
                "{flags}: {said}"
            );
        }
    });
}
