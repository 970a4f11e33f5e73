//! No limit takes a job by surprise.

use serde_json::Value;

use super::{add_users, by, endings, enforce_until, job, of, set_use};
use crate::sim::{Host, Sim, Way, command, finish, run, sh, spawn, wait_until, write};

const HOUR: u64 = 3600;

fn quota(keys: &str) -> String {
    format!("[allocator]\ngrace = 0\n[[quota]]\nowners = ['*']\n{keys}")
}

fn lease(sim: &Sim) -> Value {
    sim.status()["leases"][0].clone()
}

fn seconds_left(sim: &Sim) -> u64 {
    lease(sim)["time_left_seconds"].as_u64().unwrap()
}

/// Makes the first lease older, by as much as the machine's uptime allows.
fn age_by(sim: &Sim, seconds: u64) {
    let path = lease(sim)["record"].as_str().unwrap().to_owned();
    let mut record: Value = serde_json::from_str(&sh(&format!("cat {path}"))).unwrap();
    let began = &mut record["terms"]["began"]["secs"];
    *began = began.as_u64().unwrap().checked_sub(seconds).unwrap().into();
    write(path, record.to_string());
}

#[test]
fn a_job_that_is_past_a_new_limit_gets_its_time_and_its_warning() {
    Host::with_gpus(1).run(|sim| {
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        age_by(sim, 40);
        sim.config(&quota("max-time = '30s'"));
        assert!(sh("rungpuctl enforce").starts_with("Warning c0 of ann, which has 30s left"));
        assert!(sh("rungpuctl status").contains("c0 has been warned that it will be ended in"));
        assert!(lease(sim)["warning"]["reason"].as_str().unwrap().contains("time limit is 30s"));

        sim.config(&quota("max-time = '2s'"));
        assert!(sh("rungpuctl enforce").starts_with("Warning c0 of ann, which has 2s left"));
        enforce_until("Ending c0");
        assert_eq!(endings(), ["ann c0 max-time"]);
    });
}

#[test]
fn a_limit_that_passed_under_a_broken_config_counts_anew() {
    Host::with_gpus(1).run(|sim| {
        let sound = quota("max-time = '30s'").replace("grace = 0", "warn-before = 0");
        sim.config(&sound);
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        age_by(sim, 40);
        sim.config("[[quota");
        assert!(!run(&mut command("rungpuctl enforce")).ok);
        sim.config(&sound);
        assert_eq!(sh("rungpuctl enforce"), "");
        assert!(seconds_left(sim) > 0);
    });
}

#[test]
fn a_group_that_cannot_be_looked_up_ends_nothing() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config(
            "[allocator]\ngrace = 0\nwarn-before = 0\n[[quota]]\nowners = ['@staff']\nmax-time = '7d'\n\
             [[quota]]\nowners = ['*']\nmax-time = '1s'",
        );
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        sh("rungpuctl enforce; cp /etc/group /run/group; sed -i '/^staff:/d' /etc/group");
        for _ in 0..2 {
            let outcome = run(&mut command("rungpuctl enforce"));
            assert!(outcome.stderr.contains("cannot look up @staff"), "{outcome:?}");
            assert_eq!(outcome.success(), "");
            sh("sleep 1.1");
        }
        sh("cat /run/group >/etc/group; rungpuctl enforce");
        assert!(seconds_left(sim) > 167 * HOUR);
    });
}

#[test]
fn an_ambiguous_limit_ends_nothing_and_is_an_error_of_doctors() {
    Host::with_gpus(1).run(|sim| {
        sim.config(&quota("max-time = 72"));
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        age_by(sim, 80);
        assert_eq!(sh("rungpuctl enforce"), "");
        assert!(lease(sim)["time_left_seconds"].is_null());
        for line in ["rungpuctl doctor", "rungpuctl doctor --spelling"] {
            let outcome = run(&mut command(line));
            assert!(!outcome.ok && outcome.stdout.contains("72h"), "{outcome:?}");
        }
    });
}

#[test]
fn extend_is_refused_during_the_grace_and_holds_once_enforce_has_been_killed() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config("[allocator]\ngrace = 600");
        write("/run/job", "trap 'touch /tmp/asked' TERM; touch /tmp/ready; until [ -e /tmp/done ]; do sleep 0.1; done");
        let train = job(sim, "leases", "ann", "train", "-n 1 --time 1s sh /run/job");
        wait_until("it is due", || sh("test ! -e /tmp/ready || rungpuctl enforce --dry-run").contains("Would end"));
        let mut enforce = spawn(&mut command("rungpuctl enforce"));
        wait_until("it has been asked", || std::path::Path::new("/tmp/asked").exists());
        let extend = format!("{} rungpuctl extend train --time 1h", by("ann"));
        run(&mut command(&extend)).refusal(&["is being ended, so it is too late"]);
        // A second run leaves the job to the first.
        assert_eq!(sh("rungpuctl enforce"), "");

        enforce.kill().unwrap();
        drop(finish(enforce));
        assert!(sh(&extend).contains("may run until"));
        sh("rungpuctl enforce; touch /tmp/done");
        drop(finish(train));
        assert_eq!(endings(), ["ann train exited"]);
    });
}

#[test]
fn extend_holds_while_enforce_waits_for_the_driver() {
    Host::with_gpus(1).run(|sim| {
        sim.config(&quota("max-idle = '9h'"));
        let _job = of(sim, "ann").count(1).env("RUNGPU_TIME=1s").sleeper(Way::Shim);
        wait_until("it is due", || sh("rungpuctl enforce --dry-run").contains("Would end"));
        // It reads the samples between asking the driver and deciding.
        let stalled = spawn(&mut command(
            "strace -o /run/trace -P /run/rungpu/activity -e inject=openat:delay_enter=2000000:when=1 rungpuctl enforce",
        ));
        wait_until("it stalls", || sh("cat /run/trace || true").contains("activity"));
        let is_extended = run(&mut command("rungpuctl extend c0 --time 1h")).ok;
        finish(stalled).success();
        assert_eq!(sim.states() == "held", is_extended);
    });
}

#[test]
fn a_user_who_is_warned_of_idleness_sees_that_limit_first_and_can_restart_it() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config(&quota("max-idle = '20m'\nmax-time = '72h'"));
        let running = job(sim, "leases", "ann", "nb", "-n 1 sleep 600");
        set_use(sim, 0, 0, 100);
        enforce_until("max-idle is 20m");
        let shown = sh(&format!("{} rungpuctl status nb", by("ann")));
        let first = shown.lines().find(|line| line.starts_with("Time left")).unwrap();
        assert!(first.contains("max-idle is 20m"), "{shown}");

        let said = sh(&format!("{} rungpuctl extend nb --time 12h", by("ann")));
        assert!(said.contains("max-idle ends it on") && said.contains("in 20m"), "{said}");
        assert!(lease(sim)["warning"].is_null());
        super::stop(running);
    });
}

#[test]
fn roots_extend_shortens_only_when_told_to() {
    Host::with_gpus(2).run(|sim| {
        let _limited = of(sim, "ann").count(1).env("RUNGPU_TIME=72h").sleeper(Way::Shim);
        let _unlimited = of(sim, "bob").count(1).sleeper(Way::Shim);
        for name in ["c0", "c1"] {
            assert!(
                sh(&format!("rungpuctl extend {name} --time 8h")).contains("Nothing has changed")
            );
        }
        assert!(seconds_left(sim) > 71 * HOUR);
        assert!(sim.status()["leases"][1]["time_left_seconds"].is_null());
        sh("rungpuctl extend c0 --time 8h --shorten; rungpuctl extend c0 --time 1h");
        assert!((7 * HOUR..=8 * HOUR).contains(&seconds_left(sim)));
        assert_eq!(sh("rungpuctl extend c0 --time forever"), "c0 has no time limit.");
    });
}

#[test]
fn an_extension_of_an_earlier_release_still_sets_the_time() {
    Host::with_gpus(1).run(|sim| {
        let _job = of(sim, "ann").count(1).env("RUNGPU_TIME=72h").sleeper(Way::Shim);
        sh("sleep 1");
        let now: u64 = sh("cut -d. -f1 /proc/uptime").parse().unwrap();
        let stored = format!(r#"{{"version":1,"granted":{{"secs":{now},"nanos":0}},"until":{{"secs":{},"nanos":0}}}}"#, now + HOUR);
        crate::sim::link(format!("/run/rungpu/extensions/{}", sim.column("leases", "job")), stored);
        assert!(seconds_left(sim) <= HOUR);
    });
}

#[test]
fn a_slow_driver_makes_no_second_warning() {
    Host::with_gpus(1).run(|sim| {
        sim.config(&quota("max-idle = '20m'"));
        let _job = of(sim, "ann").count(1).env("RUNGPU_TIME=10m").sleeper(Way::Shim);
        set_use(sim, 0, 0, 100);
        enforce_until("max-idle is 20m");
        let slowly = "strace -o /dev/null -P /run/rungpu/activity -e inject=openat:delay_enter=1500000:when=1";
        assert_eq!(sh(&format!("{slowly} rungpuctl enforce")), "");
    });
}

#[test]
fn enforce_works_without_a_stdout() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[allocator]\ngrace = 0");
        let _job = of(sim, "ann").count(1).env("RUNGPU_TIME=1s").sleeper(Way::Shim);
        sh("sleep 1.1; rungpuctl enforce >/dev/full");
        assert_eq!(endings(), ["ann c0 max-time"]);
    });
}

#[test]
fn reserved_gpus_may_be_had_for_longer_than_the_quota() {
    Host::with_gpus(3).run(|sim| {
        sim.config(&quota("max-time = '72h'"));
        sh("rungpuctl reserve 1 --for ann --time 5d; rungpuctl reserve 2 --for ann --time 8d");
        let week = |owner| of(sim, owner).count(1).env("RUNGPU_TIME=7d");
        week("bob").refused(Way::Shim, &["max-time = 3days"]);
        let job = week("ann").sleeper(Way::Shim);
        sh("rungpuctl enforce");
        assert_eq!(job.exec("gpus"), "2");
        assert!(seconds_left(sim) > 167 * HOUR);
    });
}

#[test]
fn the_labs_config_spares_root_and_unknown_and_gives_an_image_no_gpu() {
    Host::with_gpus(3).run(|sim| {
        let _old = sim.bundle().gpus("all").sleeper(Way::Shim);
        sim.config(&sh("cat configs/lab.toml"));
        sh("rungpuctl enforce");
        assert!(
            lease(sim)["time_left_seconds"].is_null() && lease(sim)["idle_limit_seconds"].is_null()
        );
        assert_eq!(sim.bundle().gpus("all").output(Way::Shim, "gpus"), "none");
    });
}

#[test]
fn extending_again_and_again_does_not_outlast_the_quota() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config(&quota("max-time = '60s'"));
        let running = job(sim, "leases", "ann", "train", "-n 1 --time 50s sleep 600");
        age_by(sim, 40);
        sh("rungpuctl enforce");
        run(&mut command(&format!("{} rungpuctl extend train --time 50s", by("ann")))).refusal(&["max-time = 60s"]);
        // An extension that she writes herself leaves the quota to warn her, and then to end the job.
        let now: u64 = sh("cut -d. -f1 /proc/uptime").parse().unwrap();
        let forged = format!(r#"{{"version":1,"granted":{{"secs":{now},"nanos":0}},"until":{{"secs":{},"nanos":0}}}}"#, now + 50);
        let path = format!("/run/rungpu/leases/extended.{}.3001", sim.column("leases", "job"));
        sh(&format!("{} ln -s '{forged}' {path}", by("ann")));
        assert!(sh("rungpuctl enforce").contains("its time limit is 60s"));
        super::stop(running);
    });
}

#[test]
fn a_user_who_cannot_be_looked_up_keeps_their_slot_and_their_line_in_the_history() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sh("rungpuctl reserve 0 --for ann --from now --time 1h");
        let train = job(sim, "leases", "ann", "train", "-n 1 sleep 600");
        sh("rungpuctl enforce; cp /etc/passwd /run/passwd; sed -i '/^ann:/d' /etc/passwd");
        assert_eq!(sh("rungpuctl enforce"), "");
        assert_eq!(sim.column("leases", "owner"), "ann");
        sh("cat /run/passwd >/etc/passwd; rungpuctl enforce");
        super::stop(train);
        assert_eq!(endings(), ["ann train exited"]);
    });
}

#[test]
fn attach_does_not_get_a_container_ended() {
    Host::with_gpus(1).run(|sim| {
        let _notebook = of(sim, "ann").gpus("none").env("RUNGPU_TIME=1s").sleeper(Way::Shim);
        sh("sleep 1.1");
        run(&mut command("rungpuctl attach c0 0")).refusal(&["longer than its RUNGPU_TIME"]);
    });
}
