//! Quotas, the fair order, and the counts that nobody has to ask for.

use super::{add_users, by, job, of};
use crate::sim::{Host, Way, command, finish, run, sh, wait_until, write};
use crate::ways::with_cdi;

#[test]
fn the_first_matching_quota_bounds_counts_names_and_time() {
    Host::with_minors(&[0, 1, 2, 3]).run(|sim| {
        add_users();
        sim.config("[[quota]]\nowners = ['@staff']\nmax-gpus = 3\n[[quota]]\nowners = ['*']\nmax-gpus = 1\nmax-time = '1h'");
        assert_eq!(of(sim, "ann").count(3).output(Way::Shim, "gpus"), "0,1,2");
        of(sim, "bob").count(2).env("RUNGPU_WAIT=forever").refused(Way::Shim, &["the quota of bob is max-gpus = 1"]);
        of(sim, "bob").count(1).env("RUNGPU_TIME=2h").refused(Way::Shim, &["the quota of bob is max-time = 1h"]);
        let _first = of(sim, "Bob").gpus("3").sleeper(Way::Hook);
        for way in Way::BOTH {
            of(sim, "bob").gpus("2").refused(way, &["max-gpus = 1, and bob already holds 1"]);
            assert_eq!(of(sim, "bob").gpus("3").output(way, "gpus"), "3");
        }
        let monitor = || of(sim, "bob").gpus("all").env("RUNGPU_HOLD=monitor");
        monitor().privileged().refused(Way::Shim, &["max-gpus"]);
        assert_eq!(monitor().output(Way::Shim, "gpus"), "0,1,2,3");
        assert_eq!(sim.status()["owners"], serde_json::json!([{"owner": "Bob", "gpus": 1.0, "max_gpus": 1.0}]));
    });
}

#[test]
fn a_waiter_at_its_quota_holds_up_nobody_and_a_users_own_config_loosens_nothing() {
    Host::with_minors(&[0, 1]).run(|sim| {
        add_users();
        sim.config("[allocator]\npool = [0, 1]\n[[quota]]\nowners = ['*']\nmax-gpus = 1");
        let first = job(sim, "leases", "ann", "first", "-n 1 sleep 600");
        let second = job(sim, "queue", "ann", "second", "-n 1 echo served");
        assert_eq!(
            (sim.column("queue", "waits_for"), sim.states()),
            ("quota".into(), "held free".into())
        );
        assert_eq!(of(sim, "bob").count(1).output(Way::Shim, "gpus"), "1");
        for own in ["", "[[quota]]\nowners = ['*']\nmax-gpus = 8"] {
            write("/run/home/.config/rungpu/config.toml", own);
            let line = format!(
                "{} env -u XDG_CONFIG_HOME HOME=/run/home rungpuctl run -n 1 --wait 0 true",
                by("ann")
            );
            run(&mut command(&line)).refusal(&["the quota of ann is max-gpus = 1"]);
        }
        sh(&format!("kill {}", first.id()));
        assert!(!finish(first).ok);
        assert_eq!(finish(second).success(), "served");
    });
}

#[test]
fn the_fair_order_serves_first_the_owner_who_holds_least() {
    for (order, expected) in [("arrival", "ann bob"), ("Fair", "bob ann")] {
        Host::with_gpus(2).run(|sim| {
            add_users();
            sim.config(&format!("[allocator]\norder = '{order}'"));
            let _long = of(sim, "ann").count(1).sleeper(Way::Shim);
            let short = of(sim, "cy").count(1).sleeper(Way::Shim);
            write("/run/note", "echo $1 >>/tmp/order");
            sh("install -m 666 /dev/null /tmp/order");
            let waiters = ["ann", "bob"]
                .map(|user| job(sim, "queue", user, user, &format!("-n 1 sh /run/note {user}")));
            assert_eq!(sim.column("queue", "owner"), expected);
            drop(short);
            waiters.into_iter().for_each(|waiter| drop(finish(waiter).success()));
            assert_eq!(sh("echo $(cat /tmp/order)"), expected);
        });
    }
}

#[test]
fn under_the_fair_order_a_large_request_is_overtaken_only_so_often() {
    Host::with_gpus(3).run(|sim| {
        add_users();
        sim.config("[allocator]\norder = 'fair'");
        let _long = of(sim, "ann").count(1).sleeper(Way::Shim);
        let small = of(sim, "bob").count(1).sleeper(Way::Shim);
        let large = job(sim, "queue", "ann", "large", "-n 2 true");
        let overtake =
            || run(&mut command(&format!("{} rungpuctl run -n 1 --wait 0 true", by("cy"))));
        (0..8).for_each(|_| drop(overtake().success()));
        overtake().refusal(&["kept for waiting large"]);
        drop(small);
        finish(large).success();
        // She leaves one like this if she sees a job of cy's end, since cy cannot remove it.
        sh(&format!("{} touch /run/rungpu/leases/{:032}.ending", by("ann"), 1));
        wait_until("its marks are gone", || {
            sh("rungpuctl status >/dev/null; ls /run/rungpu/leases | grep -v held") == "lock"
        });
    });
}

#[test]
fn all_means_the_default_count_unless_a_hold_says_otherwise() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        sim.config("[allocator]\ndefault-count = 1");
        let _first = sim.bundle().gpus("all").sleeper(Way::Shim);
        assert_eq!(sim.bundle().gpus("all").output(Way::Hook, "gpus"), "1");
        assert_eq!(with_cdi(sim.bundle(), &[0, 1, 2]).output(Way::Plain, "gpus"), "1");
        assert_eq!(sim.bundle().gpus("1,2").output(Way::Shim, "gpus"), "1,2");
        assert_eq!(
            sim.bundle().gpus("all").env("RUNGPU_HOLD=monitor").output(Way::Shim, "gpus"),
            "0,1,2"
        );
    });
}

#[test]
fn a_wrong_value_or_key_gets_one_line_that_names_it() {
    Host::with_gpus(1).run(|sim| {
        for (config, named) in [
            (
                "[[quota]]\nowners = ['*']\nmax-gpu = 1",
                "line 3: unknown key \"max-gpu\"; the nearest valid one is `max-gpus`",
            ),
            ("[[quota]]\nowners = ['*']\nmax-gpus = -1", "max-gpus is a number"),
            ("[[quota]]\nowners = ['*']\nmax-time = 'long'", "max-time"),
            ("[[quota]]\nmax-gpus = 1", "owners"),
            ("[allocator]\nmax-gpus = 1", "the section [[quota]]"),
            ("[allocator]\norder = 'random'", "\"random\""),
            ("[allocator]\ndefault-count = 0", "default-count"),
        ] {
            sim.config(config);
            sim.bundle().gpus("0").refused(Way::Shim, &[named]);
        }
        sim.config("");
        for entry in [
            "RUNGPU_MEMORY=20",
            "RUNGPU_TIME=soon",
            "RUNGPU_OWNER=a\u{1b}b",
            "NVIDIA_GPU_MEMORY_LIMIT=1G",
        ] {
            sim.bundle()
                .gpus("0")
                .env(entry)
                .refused(Way::Shim, &[entry.split('=').next().unwrap()]);
        }
    });
}
