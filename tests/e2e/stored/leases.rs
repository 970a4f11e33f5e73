//! Jobs that run through an upgrade are grouped, timed and charged as before.

use std::collections::BTreeSet;

use super::{HOUR, Sample, host, hours_left, json_of, leases, rows, since, since_on};
use crate::sim::{Bundle, Cgroups, Host, Sim, Way, sh};

fn at_once(sim: &Sim) -> Bundle {
    sim.bundle().env("RUNGPU_WAIT=0")
}

/// A container that has the scene's `RUNGPU_LEASE`.
fn joining(sim: &Sim, sample: &Sample) -> Bundle {
    at_once(sim).env(&format!("RUNGPU_LEASE={}", sample.text("RUNGPU_LEASE").trim()))
}

/// Each owner, and the GPUs that count toward their quota.
fn charged(sim: &Sim) -> Vec<String> {
    rows(sim, &sim.status()["owners"], "owner gpus")
}

fn jobs(sim: &Sim) -> usize {
    BTreeSet::from_iter(leases(sim, "job")).len()
}

#[test]
fn containers_keep_their_gpus_and_a_waiter_its_place() {
    since("d7a9cc6", "containers", |sim, sample| {
        let mut planted = sample.plant(sim);
        assert_eq!(
            leases(sim, "name hold uuids state"),
            [
                "dashboard monitor 0,1,2,3 running",
                "train exclusive 0,1 running",
                "viewer shared 2 running"
            ]
        );
        assert_eq!(rows(sim, &sim.status()["queue"], "name count waits_for"), ["next 2 gpus"]);
        assert_eq!(sim.states(), "held held held kept");
        at_once(sim).gpus("0").refused(Way::Shim, &["train"]);
        at_once(sim).count(1).refused(Way::Shim, &["next"]);

        planted.end_processes();
        assert_eq!(at_once(sim).gpus("2").output(Way::Shim, "gpus"), "0");
        assert_eq!(at_once(sim).count(1).output(Way::Shim, "gpus"), "1");
        planted.containers.remove("train");
        assert_eq!(sim.states(), "free free held free");
    });
}

#[test]
fn containers_keep_their_owners_and_are_timed_by_the_clock_that_was_noted() {
    since("15791fb", "containers", |sim, sample| {
        let sample = sample.dated_back(3 * HOUR);
        let _planted = sample.plant(sim);
        assert_eq!(
            leases(sim, "name owner owner_is_declared time_limit_seconds owner_hint"),
            [
                "dashboard unknown false - -",
                "train ann true 7200 -",
                "viewer unknown false - has directories of cy"
            ]
        );
        assert_eq!(sim.column("queue", "owner"), "bob");
        // The monitor was given `compute`, and so it counts.
        assert_eq!(charged(sim), ["ann 2.0", "unknown 4.0"]);

        let has_only_dates = sample.release == "15791fb";
        // No job is older than the boot, whatever its date says.
        let uptime: u64 = sh("cut -d. -f1 /proc/uptime").parse().unwrap();
        let age = if has_only_dates { uptime.min(3 * HOUR) } else { 0 };
        let left = sim.status()["gpus"][0]["holders"]
            .as_array()
            .unwrap()
            .iter()
            .find_map(|holder| holder["time_left_seconds"].as_u64())
            .unwrap();
        assert!(left.abs_diff((2 * HOUR).saturating_sub(age)) < 300, "{left} after {age}");
        assert_eq!(sh("rungpuctl enforce --dry-run").contains("Would end train"), left == 0);
    });
}

#[test]
fn a_run_keeps_its_gpus_when_its_containers_have_ended() {
    since("d7a9cc6", "run", |sim, sample| {
        let held =
            if sample.release == "d7a9cc6" { "held held free free" } else { "free held held free" };
        let mut planted = sample.plant(sim);
        assert_eq!(sim.states(), held);
        assert!(leases(sim, "name hold count").contains(&"whole exclusive 2".into()));
        planted.containers.clear();
        assert_eq!(leases(sim, "user owner hold count"), ["ann ann exclusive 2"]);
        assert_eq!(sim.states(), held);
        planted.end_processes();
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
fn a_run_and_its_containers_are_one_job() {
    since("15791fb", "run", |sim, sample| {
        let mut planted = sample.plant(sim);
        assert_eq!((jobs(sim), hours_left(sim)), (1, "- 2 2 -".into()));
        assert_eq!(charged(sim), ["ann 2.0"]);
        assert_eq!(rows(sim, &json_of("usage")["owners"], "owner jobs"), ["ann 1"]);
        planted.end_processes();
        assert_eq!(sim.states(), "free held held free");
        planted.containers.clear();
        assert_eq!(rows(sim, &json_of("history")["jobs"], "owner gpus ended"), ["ann 1,2 exited"]);
    });
}

#[test]
fn a_key_joins_its_run_and_asks_for_the_same_once_that_has_ended() {
    since("15791fb", "run", |sim, sample| {
        let mut planted = sample.plant(sim);
        let joined = joining(sim, &sample).sleeper(Way::Shim);
        assert_eq!((joined.exec("gpus"), jobs(sim)), ("0,3".into(), 1));

        let key = sample.text("RUNGPU_LEASE");
        let secret = key.split('.').nth(1).unwrap();
        let mistyped = key.trim().replace(secret, &"0".repeat(secret.len()));
        at_once(sim).env(&format!("RUNGPU_LEASE={mistyped}")).refused(Way::Shim, &["RUNGPU_LEASE"]);

        drop(joined);
        planted.containers.clear();
        planted.end_processes();
        let _restarted = joining(sim, &sample).sleeper(Way::Shim);
        assert_eq!(leases(sim, "owner hold uuids time_limit_seconds"), ["ann exclusive 1,2 7200"]);
    });
}

#[test]
fn a_container_that_joined_with_a_count_keeps_its_part_of_the_run() {
    since("e169e71", "run", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(leases(sim, "name uuids"), ["part 1", "whole 1,2"]);
        let other = joining(sim, &sample).count(1).sleeper(Way::Shim);
        assert_eq!(other.exec("gpus"), "0");
        joining(sim, &sample).count(1).refused(Way::Shim, &["part has GPU 1"]);
    });
}

#[test]
fn attached_gpus_belong_to_their_containers_job_and_can_be_changed() {
    since("15791fb", "attached", |sim, sample| {
        let planted = sample.plant(sim);
        assert_eq!(
            leases(sim, "name owner uuids"),
            ["joiner ann 2", "joiner ann 3", "notebook bob 0", "notebook bob 1"]
        );
        assert_eq!((jobs(sim), charged(sim)), (2, vec!["ann 2.0".into(), "bob 2.0".into()]));

        // The command that has borrowed it has not said that it is done.
        sh("rungpuctl attach notebook 1 -- true");
        assert_eq!(planted.containers["notebook"].exec("gpus"), "2,3");

        sh("rungpuctl detach notebook; rungpuctl detach joiner 3");
        assert_eq!(planted.containers["notebook"].exec("gpus"), "none");
        assert_eq!(planted.containers["joiner"].exec("gpus"), "0");
        assert_eq!(sim.states(), "free free held free");
        assert_eq!(
            rows(sim, &json_of("history")["jobs"], "owner holder gpus ended"),
            ["ann joiner 3 detached", "bob notebook 0 detached", "bob notebook 1 detached"]
        );

        // This one has never had a GPU, and so no lease.
        sh("rungpuctl attach idle 0");
        assert_eq!(planted.containers["idle"].exec("gpus"), "2");
        assert_eq!(leases(sim, "name owner uuids")[0], "idle cy 0");

        // Its `RUNGPU_TIME` is read from the bundle that its record names.
        sh("rungpuctl attach notebook 1");
        assert_eq!(hours_left(sim), "- 5 2 -");
    });
}

#[test]
fn attached_gpus_keep_their_own_time_their_containers_and_their_runs() {
    since("e169e71", "attached", |sim, sample| {
        let mut planted = sample.plant(sim);
        assert_eq!(hours_left(sim), "1 5 2 2");
        assert_eq!(rows(sim, &json_of("usage")["owners"], "owner jobs"), ["ann 1", "bob 1"]);
        // Only the attached lease is then left to tie the container to the run.
        sh("rungpuctl detach joiner 2");
        assert_eq!((jobs(sim), hours_left(sim)), (2, "1 5 2 2".into()));
        planted.containers.remove("notebook");
        assert_eq!(sim.states(), "free free held held");
    });
}

#[test]
fn shares_keep_their_memory_and_count_as_fractions() {
    since("15791fb", "shares", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(
            leases(sim, "name uuids share_bytes"),
            [format!("half 1 {}", 40u64 << 30), format!("small 1 {}", 20u64 << 30)]
        );
        assert_eq!(charged(sim), ["ann 0.25", "bob 0.5"]);
        assert_eq!(at_once(sim).env("RUNGPU_MEMORY=20GiB").output(Way::Shim, "gpus"), "3");
        assert_ne!(at_once(sim).env("RUNGPU_MEMORY=21GiB").output(Way::Shim, "gpus"), "3");
        at_once(sim).gpus("1").refused(Way::Shim, &["small"]);
    });
}

#[test]
fn a_waiter_that_is_over_its_quota_holds_up_nobody() {
    since("15791fb", "over-quota", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(rows(sim, &sim.status()["queue"], "name owner waits_for"), ["second bob quota"]);
        assert_eq!(at_once(sim).count(3).output(Way::Shim, "gpus"), "0,1,3");
        sim.config("[[quota]]\nowners = ['bob']\nmax-gpus = 1");
        at_once(sim).count(1).env("RUNGPU_OWNER=bob").refused(Way::Shim, &["max-gpus"]);
    });
}

#[test]
fn an_attach_that_waits_is_first_for_a_gpu_that_was_drained() {
    since("e169e71", "attach-waits", |sim, sample| {
        let mut planted = sample.plant(sim);
        let pid = planted.containers["notebook"].pid();
        assert_eq!(
            rows(sim, &sim.status()["queue"], "name owner pid"),
            [format!("notebook bob {pid}")]
        );
        assert_eq!(sim.states(), "held held held drained");
        sh("rungpuctl resume 3");
        at_once(sim).count(1).refused(Way::Shim, &["0 free"]);
        planted.end_processes();
        assert_eq!(at_once(sim).count(1).output(Way::Shim, "gpus"), "1");
    });
}

#[test]
fn extensions_lengthen_and_shorten_as_they_did() {
    since("e169e71", "extended", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(leases(sim, "uuids name"), ["0 longer", "1 shorter", "2 own", "3 over"]);
        assert_eq!(hours_left(sim), "5 2 3 0");
        let said = sh("rungpuctl enforce --dry-run");
        assert!(said.contains("end over") && said.lines().count() == 1, "{said}");
    });
}

#[test]
fn a_slurm_jobs_container_is_ended_with_that_job() {
    since_on(&host().cgroups(Cgroups::V1), "e169e71", "slurm", |sim, sample| {
        let planted = sample.plant(sim);
        sim.config("[allocator]\nscheduler = 'slurm'\ngrace = 0");
        assert_eq!(leases(sim, "name owner uuids slurm_job"), ["train ann 1 7"]);
        sh("rungpuctl evict --job 8");
        assert_eq!(planted.containers["train"].state()["status"], "running");
        sh("rungpuctl evict --job 7");
        assert_eq!(planted.containers["train"].state()["status"], "stopped");
        assert_eq!(rows(sim, &json_of("history")["jobs"], "owner slurm_job"), ["ann 7"]);
    });
}

#[test]
fn a_lease_keeps_its_vendor() {
    since_on(&Host::with_amd(2), "e169e71", "amd", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(leases(sim, "name vendor owner"), ["train amd ann"]);
        assert_eq!(sim.states(), "free held");
        at_once(sim).amd("1").refused(Way::Shim, &["train"]);
    });
}
