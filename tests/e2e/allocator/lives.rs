//! A lease lasts exactly as long as its holder.

use std::fs;

use serde_json::json;

use super::{at_once, enqueue};
use crate::sim::{Bundle, Cgroups, Host, Way, command, finish, run, sh, spawn, wait_until, write};

const LEASES: &str = "/run/rungpu/leases";

#[test]
fn a_program_that_does_not_exist_gives_its_gpus_back() {
    Host::with_gpus(1).run(|sim| {
        for way in Way::BOTH {
            let bundle = at_once(sim, 1);
            let mut start = bundle.run_command(way, "");
            bundle.edit(|spec| spec["process"]["args"] = json!(["/no/such/program"]));
            assert!(run(&mut start).stderr.contains("/no/such/program"));
            assert_eq!(at_once(sim, 1).output(way, "gpus"), "0");
        }
    });
}

/// strace kills the shim or the hook as it enters its nth system call of a kind, for each n.
#[test]
fn a_shim_or_hook_that_is_killed_at_any_point_leaks_nothing() {
    Host::with_gpus(1).run(|sim| {
        sh("rungpuctl list");
        let (mut killed, next) = (0, sim.bundle().count(1));
        for (way, in_hook) in [(Way::Shim, false), (Way::Shim, true), (Way::Hook, true)] {
            for calls in
                ["flock", "linkat", "getdents64", "unlinkat", "rename", "execve", "bpf", "setns"]
            {
                for nth in 1..=8 {
                    let strace = format!(
                        "strace -o /dev/null -b execve -e inject=?{calls}:signal=KILL:when={nth}"
                    );
                    let victim = sim.bundle().count(1);
                    let ok = match in_hook {
                        true => run(&mut with_hook_under(&strace, &victim, way)).ok,
                        false => victim.wrapped(&strace).run(way, "true").ok,
                    };
                    assert_eq!(next.output(Way::Shim, "gpus"), "0", "{way:?} {calls} {nth}");
                    if ok {
                        break;
                    }
                    killed += 1;
                }
            }
        }
        assert!(killed > 30, "only {killed} were killed");
        assert_eq!(sh(&format!("rungpu-hook poststop; ls -A {LEASES}")), "lock");
    });
}

/// Runs the container in a mount namespace where the hook is a script that runs it under `wrapper`.
fn with_hook_under(wrapper: &str, bundle: &Bundle, way: Way) -> std::process::Command {
    write("/run/wrapped", format!("#!/bin/sh\nexec {wrapper} /run/real-hook \"$@\"\n"));
    write(
        "/run/swap",
        "touch /run/real-hook; chmod 755 /run/wrapped; hook=/usr/local/bin/rungpu-hook
         mount --bind $hook /run/real-hook; mount --bind /run/wrapped $hook; exec \"$@\"",
    );
    bundle.clone().wrapped("unshare --mount sh -e /run/swap").run_command(way, "true")
}

#[test]
fn a_container_that_is_destroyed_while_it_waits_leaves_nothing() {
    Host::with_gpus(1).run(|sim| {
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        let waiter = enqueue(sim, sim.bundle().count(1), Way::Hook, "echo started");
        sh(&format!("kill -KILL {}", sim.status()["queue"][0]["pid"]));
        assert!(finish(waiter).stderr.contains("the container is gone"));
        drop(holder);
        assert_eq!((sim.states(), sim.column("queue", "name")), ("free".into(), "".into()));
    });
}

#[test]
fn a_container_that_was_only_created_holds_until_it_is_deleted() {
    Host::with_gpus(1).run(|sim| {
        let created = at_once(sim, 1).create(Way::ShimCreate, "true").unwrap();
        assert_eq!(sim.states(), "held");
        drop(created);
        assert_eq!(sim.states(), "free");
    });
}

#[test]
fn a_hook_that_fails_by_hand_gives_the_gpus_back() {
    Host::with_gpus(1).run(|sim| {
        let bundle = at_once(sim, 1);
        bundle.build_step("truncate -s 1G /etc/ld.so.cache");
        let container = bundle.create(Way::ByHand, "true").unwrap();
        container.hook_by_hand().refusal(&["/etc/ld.so.cache", "the limit is"]);
        assert_eq!(sim.states(), "free");
    });
}

#[test]
fn a_gpu_is_held_until_the_last_child_has_ended() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_gpus(1).cgroups(cgroups).run(|sim| {
            for way in Way::BOTH {
                let bundle = at_once(sim, 1).sharing_pids();
                let container =
                    bundle.start(way, "sleep 600 & echo $! >/child; exec sleep 600").unwrap();
                wait_until("it has a child", || {
                    fs::read(bundle.path("/child")).is_ok_and(|pid| !pid.is_empty())
                });
                sh(&format!("kill -KILL {}", container.pid()));
                wait_until("its first process is gone", || {
                    container.state()["status"] == "stopped"
                });
                at_once(sim, 1).refused(way, &["(ending)"]);
                sh(&format!("kill -KILL $(cat {})", bundle.path("/child").display()));
                assert_eq!(sim.bundle().count(1).output(way, "gpus"), "0");
            }
        });
    }
}

#[test]
fn a_holder_that_cannot_be_killed_keeps_its_gpu_and_says_so() {
    Host::with_gpus(1).cgroups(Cgroups::V1).run(|sim| {
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        let (pid, freezer) = (holder.pid(), "/sys/fs/cgroup/freezer/c0/freezer.state");
        run(&mut holder.call("pause")).success();
        assert_eq!(sim.states(), "held", "a paused container is not ending");
        sh(&format!("kill -KILL {pid}"));
        assert_eq!(sim.states(), "ending");

        // The note counts from the boot, which may be less long ago than that.
        sh("up=$(cut -d. -f1 /proc/uptime); [ $up -gt 240 ] || sleep $((241 - up))");
        sh(&format!(
            "note=$(ls {LEASES}/*.ending); ln -sfn $(($(cut -d. -f1 /proc/uptime) - 240)) $note"
        ));
        assert!(sh("rungpuctl status").contains("stuck 4m  c0"));
        sim.bundle()
            .count(1)
            .refused(Way::Hook, &["0 free after 3s: 0 is held by c0 (stuck for 4m)"]);
        fs::write(freezer, "THAWED").unwrap();
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "0");
    });
}

#[test]
fn a_request_waits_beyond_its_default_for_a_holder_that_is_ending() {
    Host::with_gpus(1).cgroups(Cgroups::V1).run(|sim| {
        let holder = at_once(sim, 1).sleeper(Way::Hook);
        let pid = holder.pid();
        run(&mut holder.call("pause")).success();
        sh(&format!("kill -KILL {pid}"));
        let next = spawn(&mut sim.bundle().count(1).run_command(Way::Shim, "gpus"));
        let waited =
            "rungpuctl status --prometheus | sed -n 's/^rungpu_queue_longest_wait_seconds //p'";
        wait_until("it has waited for 5 s", || sh(waited).parse::<u32>().unwrap() >= 5);
        fs::write("/sys/fs/cgroup/freezer/c0/freezer.state", "THAWED").unwrap();
        assert_eq!(finish(next).success(), "0");
    });
}

#[test]
fn short_jobs_back_to_back_never_fail() {
    Host::with_gpus(4).run(|sim| {
        let mut previous = None;
        for way in Way::BOTH.repeat(10) {
            let bundle = sim.bundle().count(4);
            // The next is created as soon as the last has been sent SIGKILL.
            previous.inspect(|pid| drop(sh(&format!("kill -KILL {pid}"))));
            let container = bundle.sleeper(way);
            previous = Some(container.pid());
            std::mem::forget(container);
        }
        assert_eq!(sim.column("leases", "name"), "c19");
    });
}

#[test]
fn destroying_a_container_never_involves_the_ledger() {
    Host::with_gpus(1).run(|sim| {
        let poststop =
            json!({"path": "/usr/local/bin/rungpu-hook", "args": ["rungpu-hook", "poststop"]});
        let containers = [at_once(sim, 1), sim.bundle()]
            .map(|b| b.push(&["hooks", "poststop"], poststop.clone()).sleeper(Way::Hook));
        sh(&format!("rm -r {LEASES}; echo broken >{LEASES}"));
        for container in &containers {
            let outcome = run(&mut container.call("delete --force"));
            assert!(outcome.ok && outcome.stderr.is_empty(), "{outcome:#?}");
        }
    });
}

#[test]
fn a_pid_that_is_used_again_holds_nothing() {
    Host::with_gpus(1).run(|sim| {
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        let pid = holder.pid();
        drop(holder);
        wait_until("it has been reaped", || !fs::exists(format!("/proc/{pid}")).unwrap());
        // This setting belongs to the sandbox's own pid namespace.
        fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
        let mut other = command("sleep 600").spawn().unwrap();
        assert_eq!(u64::from(other.id()), pid);
        assert_eq!(at_once(sim, 1).output(Way::Hook, "gpus"), "0");
        other.kill().and_then(|()| other.wait()).unwrap();
    });
}

#[test]
fn a_record_from_before_a_reboot_holds_nothing() {
    Host::with_gpus(1).run(|sim| {
        let _same_pid_and_start_time = at_once(sim, 1).sleeper(Way::Shim);
        sh("echo 11111111-2222-3333-4444-555555555555 >/run/boot; mount --bind /run/boot \
            /proc/sys/kernel/random/boot_id");
        assert_eq!(at_once(sim, 1).output(Way::Shim, "gpus"), "0");
    });
}

#[test]
fn container_ids_are_only_labels() {
    Host::with_gpus(2).run(|sim| {
        // The second start has the cgroup path of the first, whose record is still there.
        let bundle = at_once(sim, 1);
        drop(bundle.clone().gpus("1").sleeper(Way::Shim));
        let first = bundle.gpus("0").sleeper(Way::Shim);
        assert_eq!(sim.states(), "held free");

        let mut same_id = at_once(sim, 1)
            .runtime("runc --root /run/other")
            .edit(|spec| spec["linux"]["cgroupsPath"] = "/other".into());
        same_id.id = "c0".into();
        let _second = same_id.sleeper(Way::Hook);
        assert_eq!(sim.column("leases", "name"), "c0 c0");
        drop(first);
        assert_eq!(sim.states(), "free held");
    });
}

#[test]
fn a_lease_from_a_nested_pid_namespace_is_respected() {
    Host::with_gpus(1).run(|sim| {
        let script = "mount -t proc proc /run/proc; mount --bind /proc/driver /run/proc/driver
                      mount --rbind /run/proc /proc; exec rungpuctl run --count 1 sleep 600";
        let mut nested =
            spawn(command("unshare --pid --fork --kill-child --mount sh -ec").arg(script));
        wait_until("it holds the GPU", || sim.states() == "held");
        at_once(sim, 1).refused(Way::Shim, &["held by sleep[1]"]);
        nested.kill().and_then(|()| nested.wait()).unwrap();
    });
}

#[test]
fn records_of_shared_holders_do_not_pile_up() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        (0..12).for_each(|_| drop(bundle.output(Way::Shim, "true")));
        assert!(fs::read_dir(LEASES).unwrap().count() <= 3);
    });
}
