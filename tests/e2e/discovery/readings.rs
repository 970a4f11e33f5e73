//! What NVML says of a GPU's use and memory, and what it leaves out.

use crate::sim::{Host, Way, sh, wait_until, write};

#[test]
fn a_gpu_without_a_process_is_idle_although_starting_the_driver_keeps_it_busy() {
    Host::with_gpus(2).run(|sim| {
        write(format!("/run/sim/use/{}", sim.uuid(0)), "0 0");
        write(format!("/run/sim/use/{}", sim.uuid(1)), "30 0");
        let gpus = &sim.status()["gpus"];
        assert_eq!(gpus[0]["utilization_percent"], 0);
        assert_eq!(gpus[1]["utilization_percent"], 30);
    });
}

#[test]
fn a_gpu_that_reports_no_memory_has_the_machines_to_share() {
    Host::with_gpus(1).gpu(0, |gpu| (gpu.model, gpu.mebibytes) = ("NVIDIA GB10", 0)).run(|sim| {
        let kibibytes: u64 = sh("awk '/^MemTotal/ { print $2 }' /proc/meminfo").parse().unwrap();
        let over_half = format!("RUNGPU_MEMORY={}MiB", (kibibytes >> 11) + 1);
        let share = || sim.bundle().env(&over_half).env("RUNGPU_WAIT=0");

        let first = share().sleeper(Way::Shim);
        assert_eq!(first.exec("gpus"), "0");
        share().refused(Way::Hook, &["0 free"]);
        assert_eq!(sim.status()["gpus"][0]["memory_bytes"], kibibytes << 10);
    });
}

#[test]
fn short_work_between_two_looks_keeps_a_job_from_being_idle() {
    Host::with_gpus(3).run(|sim| {
        sim.config(
            "[allocator]\ngrace = 0\nwarn-before = 0\n[[quota]]\nowners = ['*']\nmax-idle = '1s'",
        );
        let _held = ["0", "1", "2"].map(|gpu| sim.bundle().gpus(gpu).sleeper(Way::Shim));
        let work = |buffer, gpu| write(format!("/run/sim/{buffer}/{}", sim.uuid(gpu)), "");
        for gpu in 0..3 {
            write(format!("/run/sim/use/{}", sim.uuid(gpu)), "0 9000");
        }
        // The driver keeps this sample, but it is the same one at each look.
        work("samples", 2);
        wait_until("the idle job is ended", || {
            work("samples", 0);
            work("process-samples", 1);
            sh("rungpuctl enforce").contains("max-idle")
        });
        assert_eq!(sim.states(), "held held free");
    });
}
