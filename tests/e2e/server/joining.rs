//! Containers that join a `rungpuctl run`.

use serde_json::json;

use super::{json_of, run_to_join, stop};
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Host, Way, finish, sh, spawn, wait_until};
use crate::ways::with_cdi;

#[test]
fn counts_divide_the_lease_even_when_they_start_at_once() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        let (runner, key) = run_to_join("--count 2 --name both");
        let part = || sim.bundle().env(&key).count(1);
        let first = part().sleeper(Way::Shim);
        assert_eq!(sim.column("leases", "name"), "both c0");
        let second = part().sleeper(Way::Hook);
        assert_eq!([first.exec("gpus"), second.exec("gpus")], ["0", "1"]);
        assert_eq!(sim.column("leases", "name"), "c0 c1");
        part().env("RUNGPU_WAIT=0").refused(Way::Shim, &["has 0 left", "c0 has GPU 0"]);
        part().count(3).refused(Way::Shim, &["gives this container 2"]);
        drop((first, second));

        // Each pauses between choosing and writing its record, so both choose the same GPU.
        let slow = "strace -o /dev/null -e inject=linkat:delay_enter=300000:when=1";
        let script = "gpus >>/mnt/got; until [ $(wc -l </mnt/got) = 2 ]; do sleep 0.01; done";
        let bundles = [part(), part()].map(|it| it.bind("/run/sim", "/mnt").wrapped(slow));
        for child in bundles.map(|bundle| spawn(&mut bundle.run_command(Way::Shim, script))) {
            finish(child).success();
        }
        assert_eq!(sh("sort /run/sim/got"), "0\n1");
        stop(runner);
    });
}

#[test]
fn so_do_dockers_counts() {
    Host::with_minors(&[0, 1, 2]).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        engines::add_nvidias_names();
        let _daemon = engines::dockerd();
        let (runner, key) = run_to_join("--gpus 1,2");
        let seen = sh(&format!(
            "for name in aa bb; do
                docker run -d --network none --name $name -e {key} --gpus 1 {IMAGE} >/dev/null
                docker exec $name gpus
            done"
        ));
        assert_eq!((seen, sim.column("leases", "name")), ("1\n2".into(), "aa bb".into()));
        sh("docker rm -f aa bb");
        stop(runner);
    });
}

#[test]
fn a_gpu_that_is_detached_from_the_container_is_still_charged_to_the_run() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let (runner, key) = run_to_join("--count 2");
        let container = sim.bundle().env(&key).sleeper(Way::Shim);
        sh("rungpuctl detach c0 1; rungpuctl enforce; sleep 2");
        assert_eq!((container.exec("gpus"), sim.states()), ("0".into(), "held held".into()));
        drop(container);
        sim.status();
        stop(runner);
        let jobs = json_of("rungpuctl history --json")["jobs"].clone();
        let [job] = &jobs.as_array().unwrap()[..] else { panic!("{jobs}") };
        let gpus = job["gpus"].as_array().unwrap();
        assert!([0, 1].iter().all(|gpu| gpus.contains(&json!(sim.uuid(*gpu)))), "{job}");
        let hours = json_of("rungpuctl usage --json")["owners"][0]["gpu_hours"].as_f64().unwrap();
        assert!(hours * 3600.0 > 3.9, "{hours}");
    });
}

#[test]
fn a_gpu_that_is_attached_to_two_containers_of_one_run_is_charged_once() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let (_runner, key) = run_to_join("--gpus 0");
        let _containers = [0; 2].map(|_| sim.bundle().env(&key).sleeper(Way::Shim));
        let began = std::time::Instant::now();
        sh("rungpuctl attach c0 1; sleep 1; rungpuctl attach c1 1; sleep 3");
        // The first is in the history before the second ends.
        sh("rungpuctl detach c0 1; rungpuctl enforce; rungpuctl detach c1 1");
        let most = began.elapsed().as_secs() + 1;

        let mut lines = json_of("rungpuctl history --json")["jobs"].as_array().unwrap().clone();
        lines.retain(|line| line["gpus"] == json!([sim.uuid(1)]));
        let date = |line: &serde_json::Value, key: &str| line[key].as_u64().unwrap();
        let charged: u64 = lines.iter().map(|line| date(line, "end") - date(line, "start")).sum();
        assert!((3..=most).contains(&charged), "{lines:?}");
    });
}

#[test]
fn after_its_run_a_container_gets_only_what_that_asked_for_even_from_cdi() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        let (runner, key) = run_to_join("--gpus device=2");
        stop(runner);
        wait_until("it is over", || sim.states() == "free free free");
        for way in [Way::Plain, Way::Shim] {
            assert_eq!(with_cdi(sim.bundle().env(&key), &[0, 1, 2]).output(way, "gpus"), "2");
        }
    });
}
