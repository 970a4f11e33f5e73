//! First come, first served.

use std::fs;

use serde_json::json;

use super::{at_once, enqueue};
use crate::sim::{Health, Host, Way, command, finish, run, sh, spawn, wait_until};

#[test]
fn a_large_request_is_not_overtaken_as_gpus_come_free_one_at_a_time() {
    Host::with_gpus(4).run(|sim| {
        let holders = [0; 4].map(|_| at_once(sim, 1).sleeper(Way::Shim));
        let noting = |count| sim.bundle().count(count).bind("/run/sim", "/mnt");
        let large = enqueue(sim, noting(4), Way::Hook, "echo large >>/mnt/order");
        let small = enqueue(sim, noting(1), Way::Shim, "echo small >>/mnt/order");
        for holder in holders {
            assert_eq!(sim.column("queue", "name"), "c4 c5");
            at_once(sim, 1).refused(Way::Shim, &["0 free"]);
            drop(holder);
        }
        finish(large).success();
        finish(small).success();
        assert_eq!(sh("cat /run/sim/order"), "large\nsmall");
    });
}

#[test]
fn a_waiter_keeps_back_only_what_it_could_use() {
    Host::with_gpus(3).run(|sim| {
        let holder = at_once(sim, 1).gpus("0").sleeper(Way::Shim);
        let waiter = enqueue(sim, sim.bundle().count(2).gpus("0,1"), Way::Shim, "gpus");
        assert_eq!(at_once(sim, 1).output(Way::Shim, "gpus"), "2");
        sim.bundle()
            .gpus("1")
            .env("RUNGPU_WAIT=0")
            .refused(Way::Hook, &["1 is kept for waiting c1"]);
        drop(holder);
        assert_eq!(finish(waiter).success(), "0,1");
    });
}

#[test]
fn a_waiter_that_is_killed_or_stopped_holds_up_nobody() {
    Host::with_gpus(2).run(|sim| {
        let _holder = at_once(sim, 1).sleeper(Way::Shim);
        let mut waiter = enqueue(sim, sim.bundle().count(2), Way::Shim, "true");
        sh(&format!("kill -STOP {}", waiter.id()));
        wait_until("it has stopped", || sim.column("queue", "state") == "stopped");
        assert_eq!(at_once(sim, 1).output(Way::Shim, "gpus"), "1");
        waiter.kill().and_then(|()| waiter.wait()).unwrap();
        assert_eq!(sim.column("queue", "name"), "");
    });
}

#[test]
fn a_waiter_leaves_when_its_engine_has_given_up() {
    Host::with_gpus(1).run(|sim| {
        let _holder = at_once(sim, 1).sleeper(Way::Shim);
        // Like Podman after its timeout, `timeout` goes away and leaves the shim running.
        let mut engine =
            enqueue(sim, sim.bundle().count(1).wrapped("timeout 600"), Way::Shim, "true");
        engine.kill().unwrap();
        finish(engine).refusal(&["the caller is gone"]);
        assert_eq!(sim.column("queue", "name"), "");
    });
}

#[test]
fn an_engine_is_kept_waiting_no_longer_than_max_wait() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[allocator]\nmax-wait = '200ms'");
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        let foreground = enqueue(sim, sim.bundle().count(1), Way::Shim, "gpus");
        for way in [Way::ShimCreate, Way::Hook] {
            sim.bundle()
                .count(1)
                .env("RUNGPU_WAIT=forever")
                .refused(way, &["(max-wait)", "rungpuctl run"]);
        }
        drop(holder);
        assert_eq!(finish(foreground).success(), "0");
    });
}

#[test]
fn someone_at_a_terminal_sees_what_they_wait_for() {
    Host::with_gpus(2).run(|sim| {
        let _holder = at_once(sim, 2).sleeper(Way::Shim);
        for (way, runtime) in [(Way::Shim, "rungpu"), (Way::Hook, "runc")] {
            let bundle = sim.bundle().count(1).env("RUNGPU_WAIT=200ms");
            bundle.run_command(way, "true");
            let mut terminal = command("script -q /dev/null -c");
            let screen =
                run(terminal.arg(format!("{runtime} run mine")).current_dir(&bundle.dir)).stdout;
            assert!(
                screen.contains(
                    "rungpu: waiting for 1 GPU: 0-1 are held by c0 (place 1 in the queue)\r\n"
                ),
                "{screen}"
            );
        }
    });
}

#[test]
fn without_the_lock_no_gpu_is_granted_twice() {
    Host::with_gpus(8).run(|sim| {
        sh("rungpuctl status");
        let lock = fs::File::open("/run/rungpu/leases/lock").unwrap();
        lock.lock().unwrap();
        // Each pauses between reading the ledger and writing to it, so all choose the same GPU.
        let slow = "strace -o /dev/null -e inject=linkat:delay_enter=300000:when=1";
        let start = |_| {
            spawn(
                command(&format!("{slow} rungpuctl run --count 1 sh -c"))
                    .arg("echo $RUNGPU_ASSIGNED >>/run/got; read x </run/gate"),
            )
        };
        sh("mkfifo /run/gate; touch /run/got");
        let gate = fs::File::options().read(true).write(true).open("/run/gate").unwrap();
        let runs = [0; 8].map(start);
        wait_until("all have started", || sh("wc -l </run/got") == "8");
        assert_eq!(
            (sh("sort -u /run/got | wc -l"), sim.states()),
            ("8".into(), ["held"; 8].join(" "))
        );
        sh("yes | head -8 >/run/gate");
        assert!(runs.into_iter().all(|child| finish(child).ok));
        drop(gate);
    });
}

#[test]
fn a_waiter_is_not_given_a_gpu_that_was_lost_or_left_the_pool_meanwhile() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        let [first, second, third] =
            ["0", "1", "2"].map(|gpu| sim.bundle().gpus(gpu).sleeper(Way::Shim));
        let waiter = enqueue(sim, sim.bundle().count(1), Way::Shim, "gpus");
        sim.change(|host| host.gpus[0].health = Health::OffTheBus);
        sim.config("[allocator]\npool = [0, 2]");
        drop((first, second));
        wait_until("it waits for the last GPU only", || {
            sim.status()["queue"][0]["uuids"] == json!([sim.uuid(2)])
        });
        drop(third);
        assert_eq!(finish(waiter).success(), "2");
    });
}

#[test]
fn a_gpu_that_is_kept_for_a_waiter_is_shown_so_and_refused_without_the_long_grace() {
    Host::with_gpus(3).run(|sim| {
        let holder = sim.bundle().gpus("0,1").sleeper(Way::Shim);
        let waiter = enqueue(sim, sim.bundle().count(2), Way::Shim, "true");
        assert_eq!(sim.states(), "held held kept");
        sim.config("[allocator]\nmax-wait = 30");
        let outcome = sim.bundle().gpus("2").run(Way::ShimCreate, "true");
        assert!(!outcome.stderr.contains("after 30s"), "{outcome:?}");
        outcome.refusal(&["2 is kept for waiting"]);
        drop(holder);
        finish(waiter).success();
    });
}
