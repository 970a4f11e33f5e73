//! `evict` ends the job that was meant, whatever state that is in.

use super::{add_users, endings, job, json_of, of, stop};
use crate::sim::{Cgroups, Host, Way, command, finish, run, sh, spawn, wait_until};

#[test]
fn a_run_that_is_stopped_or_cannot_write_frees_its_gpus() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sim.config("[allocator]\ngrace = 1");
        let stopped = job(sim, "leases", "ann", "stopped", "-n 1 sleep 600");
        // Nobody reads its stderr.
        crate::sim::write("/run/flood", "trap '' TERM; touch /tmp/ready; exec cat /dev/zero >&2");
        let mut flooding = job(sim, "leases", "ann", "flooding", "-n 1 sh /run/flood");
        wait_until("it floods", || std::path::Path::new("/tmp/ready").exists());
        let command = sim.status()["leases"][0]["pid"].clone();
        sh(&format!("kill -STOP {} {command}; rungpuctl evict --owner ann", stopped.id()));
        assert_eq!(sim.states(), "free free");
        assert!(finish(stopped).stderr.contains("has evicted it"));
        flooding.wait().unwrap();
    });
}

#[test]
fn a_paused_container_is_ended() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_gpus(1).cgroups(cgroups).run(|sim| {
            sim.config("[allocator]\ngrace = 0");
            let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
            sh("runc pause c0; rungpuctl evict c0");
            assert_eq!(sim.states(), "free");
        });
    }
}

#[test]
fn none_is_left_of_a_queue_that_moves() {
    Host::with_gpus(2).run(|sim| {
        for round in 0..2 {
            let line = "rungpuctl run -n 1 --wait forever --name sweep sleep 600";
            let jobs = [(); 6].map(|()| spawn(&mut command(line)));
            wait_until("all are there", || sim.status()["queue"].as_array().unwrap().len() == 4);
            let holder = sim.status()["leases"][0]["pid"].as_u64().unwrap();
            // A job ends, and a waiter is granted, while `evict` is between its look and its signal.
            let which = if round % 2 == 0 { "sweep --all" } else { "--owner unknown" };
            let evict = spawn(&mut command(&format!(
                "strace -o /run/trace{round} -e trace=pidfd_open -e inject=pidfd_open:delay_enter=1000000:when=1 rungpuctl evict {which}"
            )));
            wait_until("it stalls", || sh(&format!("cat /run/trace{round} || true")).contains("pidfd_open"));
            // On a slow machine `evict` may have got there first.
            drop(run(&mut command(&format!("kill {holder}"))));
            finish(evict).success();
            assert_eq!((sim.states(), sim.column("queue", "name")), ("free free".into(), String::new()));
            jobs.into_iter().for_each(|job| drop(finish(job)));
        }
    });
}

#[test]
fn a_gpus_index_and_an_ended_jobs_name_are_not_the_start_of_an_id() {
    Host::with_gpus(3).run(|sim| {
        sh("rungpuctl run -n 1 --name db true");
        let image = of(sim, "ann");
        let _jobs = [("1f00", "2"), ("db00", "1")]
            .map(|(id, gpu)| image.twin(id).gpus(gpu).sleeper(Way::Shim));
        for verb in ["evict", "status"] {
            run(&mut command(&format!("rungpuctl {verb} 1")))
                .refusal(&["1 is a GPU", "db00 of ann"]);
        }
        run(&mut command("rungpuctl evict db")).refusal(&["no job has the name"]);
        run(&mut command("rungpuctl status db")).refusal(&["\"db\" ended on"]);
        assert!(sh("rungpuctl status 1f").starts_with("1f00 is running"));
        assert_eq!(endings(), ["unknown db exited"]);
    });
}

#[test]
fn the_runs_of_a_sweep_are_told_apart_by_an_id_that_lasts() {
    Host::with_gpus(1).run(|sim| {
        let line = "rungpuctl run -n 1 --wait forever --name sweep sleep 600";
        let jobs = [(); 2].map(|()| spawn(&mut command(line)));
        wait_until("one waits", || sim.column("queue", "name") == "sweep");
        let [first, second] = ["leases", "queue"].map(|list| sim.column(list, "short_id"));
        let shown = sh("rungpuctl status");
        assert!(first != second && shown.contains(&first) && shown.contains(&second), "{shown}");
        run(&mut command(&format!("rungpuctl status {second}"))).refusal(&["place 1 in the queue"]);

        sh(&format!("rungpuctl evict {first}"));
        wait_until("the other runs", || sim.column("leases", "short_id") == second);
        run(&mut command(&format!("rungpuctl status {first}"))).refusal(&["ended on"]);
        assert!(sh("rungpuctl history").contains(&first));
        assert_eq!(json_of("rungpuctl history --json")["jobs"][0]["short_id"], first);
        sh(&format!("rungpuctl evict {second}"));
        jobs.into_iter().for_each(|job| drop(finish(job)));
    });
}

#[test]
fn the_last_of_a_sweep_is_forecast_by_the_quota_that_comes_free() {
    Host::with_gpus(4).run(|sim| {
        add_users();
        sim.config("[[quota]]\nowners = ['*']\nmax-gpus = 2");
        let start = |n| {
            job(
                sim,
                if n < 2 { "leases" } else { "queue" },
                "ann",
                &format!("run{n}"),
                "-n 1 --time 10h sleep 600",
            )
        };
        let jobs = Vec::from_iter((0..8).map(start));
        assert_eq!(sim.status()["queue"][5]["served_within_seconds"].as_u64().unwrap() / 3600, 30);
        jobs.into_iter().rev().for_each(stop);
    });
}
