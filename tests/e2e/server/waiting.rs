//! What a waiter and a starting container are told.

use super::{add_users, job, of, stop};
use crate::sim::{Host, Way, finish, sh, wait_until};

#[test]
fn a_waiter_behind_a_reservation_says_so_once() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sh("rungpuctl reserve 0 --for bob --time 100s");
        let waiter = job(sim, "queue", "ann", "train", "-n 1 true");
        sh("sleep 4.5; rungpuctl resume 0");
        let said = finish(waiter).stderr;
        assert_eq!(said.matches("reserved for bob").count(), 1, "{said}");
    });
}

#[test]
fn a_waiter_outlasts_an_upgrade_of_the_driver() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        let holder = job(sim, "leases", "bob", "first", "-n 1 sleep 600");
        let waiter = job(sim, "queue", "ann", "second", "-n 1 true");
        sim.replace_driver_files("570.86.10");
        stop(holder);
        sh("sleep 2.5");
        assert_eq!(sim.column("queue", "name"), "second");
        sim.replace_driver_files("550.54.14");
        let outcome = finish(waiter);
        assert!(
            outcome.ok && outcome.stderr.matches("waiting for the driver").count() == 1,
            "{outcome:?}"
        );
    });
}

#[test]
fn the_hook_alone_tells_the_container_of_a_booking() {
    Host::with_gpus(1).run(|sim| {
        sh("rungpuctl reserve 0 --for bob --from 5h --time 1h");
        for way in [Way::Hook, Way::Shim] {
            let said = of(sim, "ann").count(1).run(way, "true").stderr;
            assert_eq!(said.matches("this job's time on it ends then").count(), 1, "{said}");
        }
    });
}

#[test]
fn drains_that_cannot_be_read_let_no_gpu_out() {
    Host::with_gpus(1).run(|sim| {
        sh("rungpuctl drain 0");
        let failing =
            "strace -f -o /dev/null -P /var/lib/rungpu/closures.json -e inject=read:error=EIO";
        of(sim, "ann").count(1).wrapped(failing).refused(Way::Shim, &["which GPUs are drained"]);
        wait_until("it has no lease", || sim.states() == "drained");
    });
}
