//! `rungpuctl run`.

use std::os::unix::process::ExitStatusExt;
use std::process::Child;

use super::at_once;
use crate::sim::{Host, Sim, Way, command, finish, run, sh, spawn, wait_until};

/// Runs `script` with `count` GPUs, and returns once it has written `/run/ready`.
fn hold(count: u32, script: &str) -> Child {
    sh("rm -f /run/ready");
    let child = spawn(command(&format!("rungpuctl run --count {count} -- sh -c")).arg(script));
    wait_until("the command is ready", || {
        std::fs::read("/run/ready").is_ok_and(|text| text.ends_with(b"\n"))
    });
    child
}

fn wait_until_free(sim: &Sim) {
    wait_until("every GPU is free", || sim.column("leases", "name").is_empty());
}

#[test]
fn the_command_gets_its_gpus_and_its_exit_status_passes_through() {
    Host::with_gpus(3).run(|sim| {
        let _container = sim.bundle().gpus("1").sleeper(Way::Hook);
        let script = "echo $RUNGPU_ASSIGNED \"$@\"; rungpuctl status --json | grep -c \
                      '\"held\"'; exit 42";
        let outcome = run(
            command("rungpuctl run --count 2 -- sh -c").args([script, "sh", "--count", "$x *"])
        );
        assert_eq!(outcome.stdout, format!("{},{} --count $x *\n3", sim.uuid(0), sim.uuid(2)));
        assert_eq!((outcome.code, sim.states()), (Some(42), "free held free".into()));

        let missing = run(&mut command("rungpuctl run --count 1 no-such-program"));
        assert_eq!(missing.code, Some(127));
        missing.refusal(&["cannot run no-such-program"]);
        run(&mut command("rungpuctl run --count 3 --wait 0 true"))
            .refusal(&["1 is held by c0; set --wait to queue"]);
        run(&mut command("rungpuctl run --count 1 --match size>1 true"))
            .refusal(&["--match has the invalid term"]);
    });
}

#[test]
fn signals_pass_through_both_ways() {
    Host::with_gpus(1).run(|sim| {
        let masks = "grep -E 'SigBlk|SigIgn' /proc/self/status";
        assert_eq!(
            sh(&format!("nohup rungpuctl run --count 1 {masks}")),
            sh(&format!("nohup {masks}"))
        );

        let child = hold(
            1,
            "trap 'echo caught; exit 3' USR1; echo >/run/ready; while :; do sleep 0.01; done",
        );
        sh(&format!("kill -USR1 {}", child.id()));
        let outcome = finish(child);
        assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(3), "caught"));

        let mut child = hold(1, "echo >/run/ready; exec sleep 600");
        sh(&format!("kill -TERM {}", child.id()));
        assert_eq!(child.wait().unwrap().signal(), Some(15));
        assert_eq!(sim.states(), "free");
    });
}

#[test]
fn the_lease_lasts_while_any_process_of_the_command_does() {
    Host::with_gpus(1).run(|sim| {
        let mut child = hold(1, "echo $$ >/run/ready; exec sleep 600");
        wait_until("the lease names it", || {
            sim.status()["leases"][0]["pid"].as_u64() == sh("cat /run/ready").parse().ok()
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(sim.states(), "held");
        sh("kill $(cat /run/ready)");
        wait_until_free(sim);

        assert!(hold(1, "sleep 600 & echo $! >/run/ready").wait().unwrap().success());
        assert_eq!(sim.states(), "held");
        sh("kill $(cat /run/ready)");
        wait_until_free(sim);
    });
}

#[test]
fn a_job_that_is_put_in_the_background_keeps_the_lease() {
    Host::with_gpus(1).run(|sim| {
        let in_background = |program: &str| {
            sh("rm -f /run/ready");
            let script = format!(
                "setsid -f sh -c 'echo $$ >/run/ready; exec {program} 600' >/dev/null 2>&1
                 until [ \"$(cat /proc/$(cat /run/ready)/comm)\" = {program} ]; do sleep 0.01; done 2>/dev/null"
            );
            run(command("rungpuctl run --count 1 --name night -- sh -c").arg(script))
        };
        let outcome = in_background("sleep");
        assert!(outcome.stderr.contains("stay held while sleep (process "), "{outcome:?}");
        assert_eq!((sim.states(), sim.column("leases", "state")), ("held".into(), "running".into()));
        sh("rungpuctl evict night");
        assert_eq!(sim.states(), "free");

        // Rootless Podman leaves this one behind, for good.
        sh("cp /bin/sleep /usr/local/bin/catatonit");
        assert_eq!((in_background("catatonit").stderr, sim.states()), ("".into(), "free".into()));
    });
}

#[test]
fn tmux_keeps_the_lease_unless_its_server_was_there_before() {
    Host::with_gpus(1).run(|sim| {
        let start = || run(command("rungpuctl run -n 1 -- tmux -L job new -d").arg("sleep 600"));
        assert!(start().stderr.contains("stay held while tmux"));
        assert_eq!(sim.states(), "held");
        sh("tmux -L job kill-server");
        wait_until_free(sim);

        sh("tmux -L job new -d sleep 600");
        let outcome = start();
        assert!(outcome.stderr.contains("`tmux new -d rungpuctl run -n 1 -- JOB`"), "{outcome:?}");
        sh("tmux -L job new -d rungpuctl run -n 1 -- sleep 600");
        wait_until("the advice has worked", || sim.states() == "held");
    });
}

#[test]
fn a_container_joins_the_lease_and_both_must_end() {
    Host::with_gpus(3).run(|sim| {
        let _other = sim.bundle().gpus("0").sleeper(Way::Shim);
        for way in Way::BOTH {
            let mut child = hold(2, "echo $RUNGPU_LEASE >/run/ready; exec sleep 600");
            let joining = || sim.bundle().env(&format!("RUNGPU_LEASE={}", sh("cat /run/ready")));
            assert_eq!(joining().gpus("2").output(way, "gpus"), "2");
            joining().gpus("0,2").refused(way, &["names 0,2, but RUNGPU_LEASE holds 1-2"]);
            let container = joining().gpus("all").sleeper(way);
            assert_eq!(container.exec("gpus"), "1,2");

            sh(&format!("kill {}", child.id()));
            child.wait().unwrap();
            at_once(sim, 1).refused(way, &["1-2 by c"]);
            joining().env("RUNGPU_WAIT=0").refused(way, &["2 GPUs requested, 0 free"]);
            let stale = sim.bundle().env(&format!("RUNGPU_LEASE={}", "0f".repeat(16)));
            stale.refused(way, &["no `rungpuctl run` holds that"]);
            drop(container);
            assert_eq!(sim.states(), "held free free");
        }
    });
}

#[test]
fn it_queues_beyond_max_wait_and_says_so() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[allocator]\nmax-wait = 0");
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        let waiter = spawn(&mut command("rungpuctl run --count 1 --wait forever echo started"));
        wait_until("it is in the queue", || sim.column("queue", "name").starts_with("echo["));
        drop(holder);
        let outcome = finish(waiter);
        assert_eq!(
            [outcome.stdout, outcome.stderr],
            ["started", "rungpu: waiting for 1 GPU: 0 is held by c0 (place 1 in the queue)"]
        );
    });
}
