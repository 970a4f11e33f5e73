//! Taking GPUs out of use.

use super::{add_users, by, job, of};
use crate::sim::{Health, Host, Way, command, finish, run, sh, wait_until, write};

#[test]
fn a_drained_gpu_keeps_its_holder_admits_only_monitors_and_outlives_a_reboot() {
    Host::with_minors(&[0, 1]).run(|sim| {
        add_users();
        let holder = of(sim, "ann").gpus("0").sleeper(Way::Shim);
        run(&mut command(&format!("{} rungpuctl drain 0", by("ann")))).refusal(&["only root"]);
        sh("rungpuctl drain 0 --reason 'the fan'");
        assert_eq!((holder.exec("gpus"), sim.states()), ("0".into(), "held free".into()));
        drop(holder);
        sh("rm -r /run/rungpu");
        assert!(sh("rungpuctl status").contains("GPU 0 is drained (the fan)."));
        assert_eq!(sim.states(), "drained free");
        for way in Way::BOTH {
            sim.bundle().gpus("0").refused(way, &["GPU 0 is drained (the fan)"]);
            of(sim, "ann").count(2).refused(way, &["GPU 0 is drained (the fan)"]);
            assert_eq!(sim.bundle().gpus("all").output(way, "gpus"), "1");
            assert_eq!(crate::ways::with_cdi(sim.bundle(), &[0, 1]).output(way, "gpus"), "1");
            assert_eq!(
                sim.bundle().gpus("all").env("RUNGPU_HOLD=monitor").output(way, "gpus"),
                "0,1"
            );
        }
        let waiter = job(sim, "queue", "bob", "both", "-n 2 true");
        assert_eq!(
            (sim.column("queue", "waits_for"), of(sim, "cy").count(1).output(Way::Shim, "gpus")),
            ("drain".into(), "1".into())
        );
        sh("rungpuctl resume 0");
        finish(waiter).success();

        sim.change(|host| host.gpus[1].health = Health::OffTheBus);
        assert!(
            sh("rungpuctl drain 1; rungpuctl status")
                .contains(&format!("{} is drained", sim.uuid(1)))
        );
        write("/var/lib/rungpu/closures.json", "{");
        sim.bundle().gpus("0").refused(Way::Shim, &["closures.json is damaged"]);
    });
}

#[test]
fn a_gpu_that_is_resumed_goes_to_its_waiters_in_their_order() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        for order in ["arrival", "fair"] {
            sim.config(&format!("[allocator]\norder = '{order}'"));
            sh("rungpuctl drain 0; install -m 666 /dev/null /run/served");
            write("/run/sign", "echo $1 >>/run/served");
            let waiters = ["ann", "bob", "cy"]
                .map(|name| job(sim, "queue", name, name, &format!("-n 1 sh /run/sign {name}")));
            // None of them has had time to look again.
            sh("rungpuctl resume 0; rungpuctl run -n 1 --wait 1m sh /run/sign late");
            for waiter in waiters {
                finish(waiter).success();
            }
            assert_eq!(sh("cat /run/served"), "ann\nbob\ncy\nlate", "{order}");
        }
    });
}

#[test]
fn a_request_that_is_shut_out_opens_no_other_waiters_record() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config("[allocator]\norder = 'fair'");
        sh("rungpuctl drain 0");
        // Behind fewer than these, it would read them for a forecast.
        let _waiters =
            Vec::from_iter((0..9).map(|n| job(sim, "queue", "ann", &format!("w{n}"), "-n 1 true")));
        sh("strace -o /run/trace -e trace=openat rungpuctl run -n 1 --wait 1m true >/run/told 2>&1 &
            until grep -q 'place 10' /run/told; do sleep 0.01; done");
        let trace = sh("cat /run/trace");
        assert!(trace.contains("closures.json") && !trace.contains(".waiting-"), "{trace}");
    });
}

#[test]
fn a_reservation_for_a_misspelt_owner_gets_a_warning_where_owners_are_users() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        let reserve = |owner: &str| {
            let output = run(command("rungpuctl reserve 0 --time 1h --for").arg(owner));
            assert!(output.ok, "{output:?}");
            output.stderr
        };
        assert_eq!(reserve("anm"), "");
        sim.config("[allocator]\nfind-owner = true");
        assert!(reserve("anm").contains("did you mean \"ann\"?"));
        assert_eq!(reserve("Ann"), "");
    });
}

#[test]
fn a_reserved_gpu_admits_one_owner_until_its_time_is_over() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sh("rungpuctl reserve 1 --for Ann --time 1h");
        assert_eq!(sim.states(), "free reserved");
        of(sim, "bob").gpus("1").refused(Way::Shim, &["GPU 1 is reserved for Ann for another"]);
        assert_eq!(of(sim, "ann").count(1).output(Way::Shim, "gpus"), "1");
        assert!(sh("rungpuctl status --prometheus").contains("owner=\"Ann\"} 1"));
        sh("rungpuctl reserve 1 --for ann --time 1s");
        wait_until("it is over", || sim.states() == "free free");
        assert_eq!(of(sim, "bob").gpus("1").output(Way::Shim, "gpus"), "1");
    });
}

#[test]
fn a_list_of_drains_that_cannot_be_read_is_never_overwritten() {
    Host::with_gpus(2).run(|_| {
        const FILE: &str = "/var/lib/rungpu/closures.json";
        sh("rungpuctl drain 0");
        let failing = format!("strace -o /dev/null -P {FILE} -e inject=read:error=EIO");
        let before = sh(&format!("cat {FILE}"));
        for line in ["drain 1", "reserve 1 --for ann --time 1h", "resume 1"] {
            run(&mut command(&format!("{failing} rungpuctl {line}")))
                .refusal(&["cannot read", FILE]);
        }
        assert_eq!(sh(&format!("cat {FILE}")), before);
        sh(&format!("head -c 2M /dev/zero | tr '\\0' ' ' >>{FILE}"));
        run(&mut command("rungpuctl drain 1")).refusal(&["larger than the limit"]);
        assert_eq!(sh(&format!("cat {FILE}")), before);
    });
}
