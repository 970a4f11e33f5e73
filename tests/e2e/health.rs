//! GPUs that are broken, asleep or out of reach, and a driver that is slow to answer.

use serde_json::{Value, json};

use crate::sim::{
    Cgroups, Health, Host, Sim, Way, as_user, command, majors, run, sh, with_slow_exit, write,
};

fn list(wrapper: &str) -> Value {
    serde_json::from_str(&sh(&format!("{wrapper} rungpuctl list --json"))).unwrap()
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

/// The words that run a command as if the host had been up for that much longer.
fn later(seconds: u32) -> String {
    format!("unshare --time --boottime {seconds} --fork")
}

#[test]
fn a_card_that_did_not_start_is_named_keeps_its_index_and_is_looked_for_again() {
    Host::with_gpus(8).gpu(2, |gpu| gpu.health = Health::NotStarted).run(|sim| {
        let listed = list("");
        assert_eq!(column(&listed["gpus"], "index"), json!([0, 1, 3, 4, 5, 6, 7]));
        assert_eq!(column(&listed["lost_gpus"], "bus_id"), json!(["0000:22:00.0"]));
        assert!(
            sh("rungpuctl list").contains("GPU 2 is lost: the kernel lists it (PCI bus id 0000:22")
        );
        let doctor = run(&mut command("rungpuctl doctor"));
        assert!(!doctor.ok && doctor.stdout.contains("0000:22:00.0"), "{doctor:#?}");
        for way in Way::BOTH {
            assert_eq!(sim.bundle().gpus("3").output(way, "gpus"), "3");
            sim.bundle().gpus("2").refused(way, &["which is lost", "RmInitAdapter"]);
        }

        sim.change(|host| host.gpus[2].health = Health::Sound);
        let explain = format!("{} rungpuctl explain -e NVIDIA_VISIBLE_DEVICES=2", later(31));
        assert!(sh(&explain).contains(sim.uuid(2)));
    });
}

#[test]
fn a_gpu_that_the_admin_has_excluded_is_not_missed() {
    Host::with_gpus(3).gpu(1, |gpu| gpu.health = Health::NotStarted).run(|_| {
        sh("sed -i '/Excluded/s/No/Yes/' /proc/driver/nvidia/gpus/0000:1e:00.0/information");
        let listed = list("");
        assert_eq!(column(&listed["gpus"], "index"), json!([0, 1]));
        assert_eq!(listed["lost_gpus"], json!([]));
    });
}

/// The words that run a command in a cgroup that does not allow these GPUs, as in a Slurm job.
fn in_job(denied: &[u32]) -> String {
    sh("mkdir /sys/fs/cgroup/devices/job");
    for minor in denied {
        let rule = format!("c {}:{minor} rwm", majors::NVIDIA);
        sh(&format!("echo '{rule}' >/sys/fs/cgroup/devices/job/devices.deny"));
    }
    write("/run/sim/in-job", "echo 0 >/sys/fs/cgroup/devices/job/cgroup.procs; exec \"$@\"");
    "sh /run/sim/in-job".into()
}

#[test]
fn a_caller_that_sees_only_some_gpus_keeps_its_view_to_itself() {
    Host::with_gpus(4).cgroups(Cgroups::V1).run(|sim| {
        let job = in_job(&[0, 1]);
        let listed = list(&job);
        assert_eq!(column(&listed["gpus"], "index"), json!([2, 3]));
        assert_eq!(column(&listed["forbidden_gpus"], "index"), json!([0, 1]));
        assert_eq!(listed["lost_gpus"], json!([]));
        let explain = format!("{job} rungpuctl explain -e NVIDIA_VISIBLE_DEVICES=0");
        run(&mut command(&explain)).refusal(&["GPU 0", "no permission", "cgroup"]);
        for way in Way::BOTH {
            list(&job);
            assert_eq!(sim.bundle().gpus("0").output(way, "gpus"), "0");
            assert_eq!(sim.bundle().gpus("all").output(way, "gpus"), "0,1,2,3");
        }
    });
}

#[test]
fn a_gpu_that_is_lost_without_a_trace_shows_its_holder_and_goes_to_no_count() {
    for health in [Health::SilentlyLost, Health::LostLater] {
        Host::with_minors(&[1, 0]).run(|sim| {
            let holder = sim.bundle().gpus("0").sleeper(Way::Shim);
            sim.change(|host| host.gpus[0].health = health);
            let row = sh("rungpuctl status | sed -n 2p | tr -s ' ' | cut -d' ' -f1-7");
            assert_eq!(row, "0 - - - lost c0 unknown");
            assert_eq!(sim.status()["lost_gpus"][0]["holders"][0]["name"], "c0");
            let (metrics, uuid) = (sh("rungpuctl status --prometheus"), sim.uuid(0));
            for series in [
                format!("rungpu_gpu_state{{gpu=\"0\",uuid=\"{uuid}\",state=\"lost\"}} 1"),
                format!("rungpu_holder_age_seconds{{gpu=\"0\",uuid=\"{uuid}\",holder=\"c0\""),
            ] {
                assert!(metrics.contains(&series), "{metrics}");
            }
            drop(holder);
            for way in Way::BOTH {
                assert_eq!(sim.bundle().count(1).output(way, "gpus"), "0");
                sim.bundle().count(2).refused(way, &["1 lost"]);
            }
            let explain = format!("{} rungpuctl explain -e RUNGPU_COUNT=2", later(31));
            run(&mut command(&explain)).refusal(&["1 lost"]);
        });
    }
}

#[test]
fn no_permission_is_not_called_a_lost_gpu() {
    Host::with_gpus(2).gpu(1, |gpu| gpu.health = Health::Denied).run(|sim| {
        let refusal = sim.bundle().gpus("1").run(Way::Shim, "true");
        assert!(!refusal.stderr.contains("lost"), "{refusal:#?}");
        refusal.refusal(&["no permission to open it"]);
        assert_eq!(sim.status()["lost_gpus"], json!([]));

        sh("chmod 660 /dev/nvidiactl");
        run(&mut command(&format!("{} rungpuctl list", as_user(1000, None))))
            .refusal(&["no permission to use the driver", "/dev/nvidiactl"]);
    });
}

#[test]
fn nobody_waits_for_nvml_to_exit() {
    Host::with_gpus(1).run(|sim| {
        sim.config("nvml-timeout = '1h'");
        let slow = format!("timeout 60 {}", with_slow_exit());
        let mut first = sim.bundle().gpus("0").wrapped(&slow).run_command(Way::Shim, "sleep 1");
        run(&mut first).success();
        sh("test -e /run/sim/exit-was-slow");
        // This one needs the cache's lock, while the child of `run` is still exiting.
        sh(&format!("rm /run/rungpu/host; {slow} rungpuctl run -n 1 -- rungpuctl list"));
    });
}

#[test]
fn a_hung_information_file_has_the_deadline_of_nvml() {
    Host::with_gpus(2).gpu(0, |gpu| gpu.health = Health::OffTheBus).run(|sim| {
        sim.config("nvml-timeout = '2s'");
        sh("cd /proc/driver/nvidia/gpus/0000:1a:00.0; rm information; mkfifo information");
        let listed = run(&mut command("timeout 60 rungpuctl list"));
        assert!(listed.stderr.contains("information did not answer in time"), "{listed:#?}");
        assert!(listed.success().contains("GPU 0 is lost"));
        assert_eq!(sim.bundle().gpus("1").wrapped("timeout 60").output(Way::Shim, "gpus"), "1");
    });
}

fn start_loads_no_nvml(sim: &Sim) {
    let loads = sim.nvml_loads();
    assert_eq!(sim.bundle().gpus("0").output(Way::Shim, "gpus"), "0");
    assert_eq!(sim.nvml_loads(), loads);
}

#[test]
fn what_appears_when_the_gpus_start_leaves_the_cache_valid() {
    for path in ["gpu0/mig", "gpu0/mig/gi1"] {
        Host::with_gpus(1).run(|sim| {
            let script = format!("mkdir -p /proc/driver/nvidia/capabilities/{path}");
            write("/run/sim/when-nvml-starts", script);
            sh("rungpuctl warm");
            start_loads_no_nvml(sim);
        });
    }
}

#[test]
fn checking_the_cache_does_not_wake_a_suspended_gpu() {
    Host::with_gpus(1).run(|sim| {
        let pci = "/sys/bus/pci/devices/0000:1a:00.0";
        let explain =
            "strace -f -e trace=open,openat rungpuctl explain -e NVIDIA_VISIBLE_DEVICES=0 2>&1";
        write(format!("{pci}/power/runtime_status"), "active\n");
        assert!(sh(explain).contains(&format!("{pci}/config")));
        write(format!("{pci}/power/runtime_status"), "suspended\n");
        assert!(!sh(explain).contains(&format!("{pci}/config")));
        start_loads_no_nvml(sim);
        assert_eq!(sim.nvml_loads(), 1);
    });
}

#[test]
fn metrics_start_the_driver_only_now_and_then_unless_it_is_persistent() {
    for (is_persistent, loads) in [(false, 1), (true, 4)] {
        Host { is_persistent, ..Host::with_gpus(2) }.run(|sim| {
            for seconds in [0, 15, 30, 45] {
                sh(&format!("{} rungpuctl status --prometheus", later(seconds)));
            }
            assert_eq!(sim.nvml_loads(), loads);
            sh(&format!("{} rungpuctl status --prometheus", later(400)));
            assert_eq!(sim.nvml_loads(), loads + 1);
        });
    }
}
