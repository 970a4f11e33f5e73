//! Processes without a lease, as NVIDIA's real NVML lists them.

use super::with_each_driver;
use crate::server::outside::{
    hide_a_process, launch_eight_workers, reuse_a_pid, start_a_container_without_us,
};
use crate::sim::emulated::BRANCHES;
use crate::sim::{Host, Way, command, run, sh, spawn, write};

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn an_occupied_gpu_is_given_to_no_count_and_becomes_a_job() {
    with_each_driver(|sim| {
        let mut worker = spawn(&mut command("sleep 600"));
        sim.occupy(0, worker.id());
        sim.list_process(sim.uuid(1), 1, 9000, "g");
        assert_eq!(
            sh("rungpuctl run --count 3 printenv RUNGPU_ASSIGNED"),
            [1, 2, 3].map(|gpu| sim.uuid(gpu)).join(",")
        );
        let name = format!("sleep[{}]", worker.id());
        let all = sim.bundle().count(4).env("RUNGPU_WAIT=0");
        all.refused(Way::Shim, &[&format!("0 is occupied by {name} of root (20480 MiB")]);
        sh("rungpuctl enforce");
        assert_eq!(
            [sim.column("leases", "name"), sim.states()],
            [name, "busy free free free".into()]
        );
        worker.kill().and_then(|()| worker.wait()).unwrap();
    });
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn hidden_processes_reused_pids_launchers_and_containers_are_as_with_the_stand_in() {
    for branch in BRANCHES {
        Host::with_gpus(2).real_driver(branch).run(hide_a_process);
        Host::with_gpus(2).real_driver(branch).run(reuse_a_pid);
        Host::with_gpus(9).real_driver(branch).run(launch_eight_workers);
        Host::with_gpus(2).real_driver(branch).run(start_a_container_without_us);
    }
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn a_module_that_hangs_or_lists_no_processes_refuses_nobody() {
    with_each_driver(|sim| {
        sh("rungpuctl list");
        sim.occupy(0, 1);
        let take_all = || {
            sim.forget_readings();
            run(&mut command("rungpuctl run --wait 0 --count 4 true"))
        };
        take_all().refusal(&["0 is occupied"]);
        write("/run/sim/lists-no-processes", "");
        assert!(take_all().ok);

        sim.config("nvml-timeout = '2s'");
        sh("mv /run/sim/lists-no-processes /run/sim/hangs-at-processes");
        let started = take_all();
        assert!(started.ok && started.stderr.contains("cannot tell whether"), "{started:#?}");
    });
}
