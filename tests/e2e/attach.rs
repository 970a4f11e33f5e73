//! Giving GPUs to a running container, and taking them back. The kernel's answer to `open` is the judge.

use serde_json::json;

use crate::sim::engines::{self, IMAGE};
use crate::sim::{
    Cgroups, Host, Sim, Way, as_user, command, downloaded, finish, run, sh, spawn, wait_until,
    write,
};

/// The GPUs that it can open, its nodes, and how many GPUs procfs shows it.
const LOOK: &str =
    "echo $(gpus; ls /dev | grep nvidia[0-9]; ls /proc/driver/nvidia/gpus 2>/dev/null | wc -l)";

/// For a container that has GPU 0 from its start. `disturb` must change nothing.
fn give_and_take(sim: &Sim, name: &str, look: impl Fn() -> String, disturb: impl Fn()) {
    let step = |line: &str, seen: &str, states: &str| {
        sh(&format!("rungpuctl {}", line.replace("NAME", name)));
        assert_eq!((look(), sim.states()), (seen.into(), states.into()), "{line}");
        disturb();
        assert_eq!(look(), seen, "after {line}");
    };
    step("attach NAME 2", "0,2 nvidia0 nvidia2 2", "held free held");
    step("attach NAME --count 1", "0,1,2 nvidia0 nvidia1 nvidia2 3", "held held held");
    step("detach NAME 0,2", "1 nvidia1 1", "free held free");
    step("detach NAME", "none 0", "free free free");
    step("attach NAME 0,1", "0,1 nvidia0 nvidia1 2", "held held free");
    step("detach NAME 1", "0 nvidia0 1", "held free free");
}

fn under_runtime(sim: &Sim, runtime: &str, is_systemd: bool) {
    let flag = if is_systemd { "--systemd-cgroup" } else { "" };
    write("/run/runtime", format!("#!/bin/sh\nexec {runtime} {flag} \"$@\"\n"));
    sh("chmod 755 /run/runtime");
    sim.config("runtimes = ['/run/runtime']");
    for way in Way::BOTH.map(|way| if way == Way::Shim { Way::ShimCreate } else { way }) {
        let bundle = sim.bundle().gpus("0").capabilities("all").runtime("/run/runtime");
        let scope = if is_systemd {
            format!("system.slice:test:{}", bundle.id)
        } else {
            format!("/{}", bundle.id)
        };
        let container =
            bundle.edit(|spec| spec["linux"]["cgroupsPath"] = scope.into()).sleeper(way);
        let disturb = || {
            if is_systemd {
                sh("systemctl daemon-reload");
            }
            drop(run(&mut container.call("update --cpu-share 512")));
        };
        give_and_take(sim, container.id(), || container.exec(LOOK), disturb);
        assert_eq!(
            container
                .exec("ls /dev/dri | grep -c card; grep -c ' /proc/driver/nvidia ' /proc/mounts"),
            "1\n1"
        );
    }
}

#[test]
fn under_runc_with_each_kind_of_cgroup() {
    for cgroups in [Cgroups::V1, Cgroups::V2, Cgroups::Systemd] {
        Host::with_minors(&[0, 1, 2]).cgroups(cgroups).run(|sim| {
            let newer = downloaded("runc/bin/runc").map(|path| path.display().to_string());
            for runc in ["runc"].into_iter().chain(newer.as_deref()) {
                under_runtime(sim, runc, matches!(cgroups, Cgroups::Systemd));
            }
        });
    }
}

#[test]
fn under_crun() {
    Host::with_minors(&[0, 1, 2]).cgroups(Cgroups::V1).run(|sim| under_runtime(sim, "crun", false));
}

#[test]
#[ignore = "needs today's engines: run `make test-engines`"]
fn under_todays_crun_with_cgroup_v2_and_systemd() {
    for cgroups in [Cgroups::V2, Cgroups::Systemd] {
        Host::with_minors(&[0, 1, 2]).cgroups(cgroups).run(|sim| {
            engines::install_todays(sim);
            under_runtime(sim, "crun", matches!(cgroups, Cgroups::Systemd));
        });
    }
}

#[test]
fn under_docker_and_podman_by_name_until_a_restart() {
    Host::with_minors(&[0, 1, 2]).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        engines::configure_podman();
        sh("rungpuctl register docker --default; rungpuctl register podman --default");
        let _daemon = engines::dockerd();
        for engine in ["docker", "podman"] {
            sh(&format!("{engine} run -d --network none --stop-timeout 0 --name book -e NVIDIA_VISIBLE_DEVICES=0 {IMAGE}"));
            let look = || sh(&format!("{engine} exec book sh -c '{LOOK}'"));
            give_and_take(sim, "book", look, || drop(sh(&format!("{engine} update --cpu-shares 512 book"))));
            assert_eq!(sh(&format!("rungpuctl attach book 2 -- {engine} exec book gpus")), "0,2");
            sh(&format!("rungpuctl detach book; rungpuctl attach book 1; {engine} restart book"));
            assert_eq!((look(), sim.states()), ("0 nvidia0 1".into(), "held free free".into()));
            sh(&format!("{engine} rm -f book"));
        }
    });
}

#[test]
fn it_goes_through_the_queue_and_the_quota_and_finds_a_container_that_has_no_gpu() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sim.config("[[quota]]\nowners = ['ann']\nmax-gpus = 1");
        let other = sim.bundle().count(2).sleeper(Way::Shim);
        let book =
            sim.bundle().twin("notebook").gpus("none").env("RUNGPU_OWNER=ann").sleeper(Way::Shim);
        let waiter = spawn(&mut command("rungpuctl attach note --wait forever"));
        wait_until("it is in the queue", || sim.column("queue", "owner") == "ann");
        drop(other);
        assert!(finish(waiter).success().starts_with("notebook now also has GPU 0"));
        run(&mut command("rungpuctl attach notebook 1 --wait 0"))
            .refusal(&["the quota of ann is max-gpus = 1"]);
        run(&mut command("rungpuctl detach notebook 1")).refusal(&["does not have"]);
        assert_eq!(book.exec("gpus"), "0");
        assert_eq!(run(&mut command("rungpuctl attach notebook 0 -- false")).code, Some(1));
        assert!(sh("rungpuctl detach notebook; rungpuctl history").contains("detached"));
    });
}

#[test]
fn a_container_that_we_did_not_start_gets_the_driver_too() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let plain = sim.bundle().sleeper(Way::Plain);
        run(&mut command(&format!("rungpuctl attach {}", plain.id()))).refusal(&["--pid"]);
        sh(&format!("rungpuctl attach --pid {} 1", plain.pid()));
        assert_eq!(
            (plain.exec("gpus; probe load libcuda.so.1"), sim.states()),
            ("1\nlibcuda 550.54.14".into(), "free held".into())
        );
        sh(&format!("rungpuctl detach --pid {}", plain.pid()));
        assert_eq!((plain.exec("gpus"), sim.states()), ("none".into(), "free free".into()));
    });
}

#[test]
fn detach_refuses_while_a_process_has_the_gpu_open_unless_it_is_forced() {
    Host::with_minors(&[0]).run(|sim| {
        // No driver answers for the simulated GPUs, so this one's node leads to one that does.
        sim.change(|host| host.gpus[0].minor = 8);
        sh("sed 's/^120 nvidia/1 nvidia/; /^  1 mem/d' /proc/devices >/run/devices; cat /run/devices >/proc/devices");
        let container = sim.bundle().gpus("0").start(Way::Shim, "sleep 601 </dev/nvidia8  & exec sleep 600").unwrap();
        wait_until("it is open", || container.exec("ls -l /proc/*/fd/0 2>&1 || true").contains("nvidia8"));
run(&mut command(&format!("rungpuctl detach {}", container.id()))).refusal(&["(sleep) has the GPU open", "--force"]);
        assert_eq!((container.exec("probe open /dev/nvidia8"), sim.states()), ("open".into(), "held".into()));
        sh(&format!("rungpuctl detach --force {}", container.id()));
        assert!(!container.exec("ps; ls /dev").contains("601"));
        assert_eq!((container.exec("probe open /dev/random"), sim.states()), ("denied".into(), "free".into()));
    });
}

#[test]
fn where_it_cannot_be_done_safely_nothing_changes() {
    Host::with_gpus(1).run(|sim| {
        let none = || sim.bundle().gpus("none");
        let pod = json!({"io.kubernetes.pod.namespace": "ml", "io.kubernetes.pod.name": "p"});
        for (bundle, reason) in [
            (none().privileged(), "is privileged"),
            (
                none().push(
                    &["linux", "resources", "devices"],
                    json!({"allow": true, "access": "rwm"}),
                ),
                "is privileged",
            ),
            (none().edit(|spec| spec["annotations"] = pod), "Kubernetes"),
            (none().rootless(1000, 0), "rootless"),
        ] {
            let container = bundle.sleeper(Way::Shim);
            for which in [container.id().into(), format!("--pid {}", container.pid())] {
                run(&mut command(&format!("rungpuctl attach {which} 0"))).refusal(&[reason]);
            }
            assert_eq!(
                (container.exec("ls /dev | grep -c nvidia[0-9] || true"), sim.states()),
                ("0".into(), "free".into())
            );
        }
        run(&mut command(&format!("{} rungpuctl attach c0", as_user(1000, None))))
            .refusal(&["only root"]);
        run(&mut command("rungpuctl attach --pid 1")).refusal(&["is in no container"]);
    });
}
