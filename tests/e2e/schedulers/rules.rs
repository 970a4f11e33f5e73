//! The rules under a scheduler, with cgroups like Slurm's that the tests make themselves.

use std::process::Child;

use serde_json::json;

use super::{CUDA, OTHER, SLURM, with_nodes};
use crate::sim::schedulers::add_user;
use crate::sim::{Bundle, Cgroups, Host, Running, Sim, Way, as_user, command, majors};
use crate::sim::{finish, run, sh, spawn, wait_until, write};

const SEE: &str = "sh /nodes/see";
const MEMBER: u32 = 2001;
const GROUP: Option<u32> = Some(2999);

/// The minors are not the indexes, so that neither can be taken for the other.
fn host() -> Host {
    Host::with_minors(&[3, 2, 1, 0]).cgroups(Cgroups::V1)
}

fn under(config: &str, part: impl FnOnce(&mut Sim)) {
    host().run(|sim| {
        add_user("ann", MEMBER, true);
        sim.config(config);
        sh("rungpuctl warm");
        part(sim);
    });
}

/// The words that run a command in a job that may open all GPUs but those with these minors.
fn job(number: u32, denied: &[u32]) -> String {
    let step = format!("/sys/fs/cgroup/devices/slurm/uid_0/job_{number}/step_0");
    sh(&format!("mkdir -p {step}"));
    for minor in denied {
        sh(&format!("echo 'c {}:{minor} rwm' >{step}/devices.deny", majors::NVIDIA));
    }
    write(format!("/run/sim/job-{number}"), format!("echo 0 >{step}/cgroup.procs; exec \"$@\""));
    format!("sh /run/sim/job-{number}")
}

/// A container of the user with this id, who starts it with these words.
fn users(sim: &Sim, uid: u32, in_job: &str) -> Bundle {
    let user = as_user(uid, GROUP.filter(|_| uid == MEMBER));
    with_nodes(sim.bundle()).rootless(uid, 0).wrapped(&format!("{in_job} {user}"))
}

/// A `rungpuctl run` of the member, which lasts until its command is killed.
struct Run {
    child: Child,
    /// The variable for a container that is to join it.
    variable: String,
    command: String,
}

impl Run {
    fn start(in_job: &str) -> Self {
        let user = as_user(MEMBER, GROUP);
        let told = format!("/run/user/{MEMBER}/told");
        let script =
            format!("echo $$ $RUNGPU_LEASE >{told}.new; mv {told}.new {told}; exec sleep 600");
        let child = spawn(command(&format!("{in_job} {user} rungpuctl run -- sh -c")).arg(script));
        wait_until("it has its lease", || std::fs::exists(&told).unwrap());
        let text = sh(&format!("cat {told}; rm {told}"));
        let (pid, key) = text.split_once(' ').unwrap();
        Self { child, variable: format!("RUNGPU_LEASE={key}"), command: pid.into() }
    }

    /// A container of a daemon, which is outside the job.
    fn join(&self, sim: &Sim) -> Bundle {
        sim.bundle().gpus("all").env(&self.variable)
    }

    fn end(self) {
        sh(&format!("kill {}", self.command));
        assert!(!finish(self.child).ok);
    }
}

fn is_running(container: &Running) -> bool {
    container.state()["status"] == "running"
}

#[test]
fn inside_a_job_a_list_counts_within_the_job() {
    let lab = "pool = [0]\ndefault-count = 1\n[[quota]]\nowners = ['*']\nmax-gpus = 0";
    under(&format!("{SLURM}{lab}"), |sim| {
        let in_job = job(7, &[3, 1]);
        // Root's view from inside one job must not make the starts in another cold.
        sh(&format!("{} rungpuctl list", job(8, &[2, 0])));
        let loads = sim.nvml_loads();
        for way in Way::BOTH {
            for (list, has) in [("all", "02"), ("0", "2"), ("1", "0"), (sim.uuid(3), "0")] {
                let seen = users(sim, 2002, &in_job).gpus(list).run(way, SEE);
                assert_eq!(seen.stderr, "");
                assert_eq!(seen.success(), format!("has {has}, opens 02, {CUDA}"), "{list}");
            }
            for list in ["2", sim.uuid(0)] {
                users(sim, 2002, &in_job).gpus(list).refused(way, &["its job has 2 GPUs", "0-1"]);
            }
            users(sim, 2002, &in_job).count(3).refused(way, &["3 GPUs", "can give it 2"]);
        }
        assert_eq!(sim.nvml_loads(), loads);

        let container = users(sim, MEMBER, &in_job).gpus("all").sleeper(Way::Shim);
        assert_eq!(sim.states(), "free free free free");
        drop(container);
    });
}

#[test]
fn the_nodes_numbers_of_all_the_jobs_gpus_mean_all() {
    under(SLURM, |sim| {
        let container = || users(sim, 2002, &job(7, &[3, 2]));
        assert_eq!(
            container().gpus("3,2").output(Way::Shim, SEE),
            format!("has 01, opens 01, {CUDA}")
        );
        for list in ["2", "1,2,3"] {
            container().gpus(list).refused(Way::Shim, &["its job has 2 GPUs"]);
        }
    });
}

#[test]
fn a_container_gets_its_jobs_imex_channel_and_no_other() {
    under(SLURM, |sim| {
        let dir = "/dev/nvidia-caps-imex-channels";
        let in_job = job(7, &[3, 1]);
        sh(&format!(
            "mkdir -p {dir}; for it in 1 2; do mknod -m 666 {dir}/channel$it c {0} $it; done
             echo 'c {0}:1 rwm' >/sys/fs/cgroup/devices/slurm/uid_0/job_7/step_0/devices.deny",
            majors::IMEX
        ));
        let run = Run::start(&in_job);
        let inside = || users(sim, 2002, &in_job).gpus("all");
        let of_a_daemon = || run.join(sim);
        for container in [&inside as &dyn Fn() -> Bundle, &of_a_daemon] {
            assert_eq!(container().output(Way::Shim, &format!("ls {dir}")), "channel2");
            for other in [1, 3] {
                let asking = container().env(&format!("NVIDIA_IMEX_CHANNELS={other}"));
                asking.refused(Way::Shim, &["not its job's"]);
            }
        }
        run.end();
    });
}

#[test]
fn only_slurms_own_container_gets_gpus_without_asking() {
    under(SLURM, |sim| {
        let container = || users(sim, 2002, &job(7, &[3, 1]));
        let slurms = || container().env("SLURM_CONTAINER=/bundle");
        assert_eq!(slurms().output(Way::Shim, SEE), format!("has 02, opens 02, {CUDA}"));
        for bundle in [container(), slurms().gpus("void")] {
            assert_eq!(bundle.output(Way::Shim, SEE), "has none, opens 02, unloadable");
        }
    });
}

#[test]
fn a_job_without_gpus_starts_a_cuda_image() {
    under(SLURM, |sim| {
        let in_job = job(7, &[0, 1, 2, 3]);
        for way in Way::BOTH {
            let seen = users(sim, 2002, &in_job).gpus("all").output(way, SEE);
            assert_eq!(seen, format!("has none, opens none, {CUDA}"));
        }
        let run = Run::start(&in_job);
        let container = run.join(sim).sleeper(Way::Shim);
        assert_eq!(container.exec("gpus"), "none");
        run.end();
        sh("rungpuctl evict --job 7");
        assert!(!is_running(&container));
    });
    Host::without_driver().cgroups(Cgroups::V1).run(|sim| {
        sim.config(SLURM);
        assert_eq!(
            sim.bundle().gpus("all").wrapped(&job(7, &[])).output(Way::Shim, "gpus"),
            "none"
        );
    });
}

#[test]
fn counts_divide_a_job() {
    under(SLURM, |sim| {
        let in_job = job(7, &[3, 1]);
        let containers = [(); 2].map(|()| users(sim, MEMBER, &in_job).count(1).sleeper(Way::Shim));
        let mut seen = containers.each_ref().map(|it| it.exec("ls /dev/nvidia[0-9]"));
        seen.sort();
        assert_eq!(seen, ["/dev/nvidia0", "/dev/nvidia2"]);
        drop(containers);

        let outsiders = users(sim, 2002, &in_job).count(1).run(Way::Shim, SEE);
        assert!(outsiders.stderr.contains("may get the same GPUs"), "{outsiders:#?}");
        assert_eq!(outsiders.success(), format!("has 2, opens 02, {CUDA}"));
    });
}

#[test]
fn a_job_has_the_mig_devices_that_its_cgroup_allows() {
    let divided = |gpu: &mut crate::sim::Gpu| gpu.migs = Some(vec!["1g.10gb", "1g.10gb"]);
    host().gpu(1, divided).run(|sim| {
        sim.config(SLURM);
        let in_job = job(7, &[3, 1, 0]);
        let gpu = &sim.host.gpus[1];
        for minor in [gpu.mig_minor(0), gpu.mig_minor(0) + 1] {
            let node = format!("/dev/nvidia-caps/nvidia-cap{minor}");
            sh(&format!(
                "mkdir -p /dev/nvidia-caps; mknod -m 444 {node} c {major} {minor}
                 echo 'c {major}:{minor} rwm' >/sys/fs/cgroup/devices/slurm/uid_0/job_7/step_0/devices.deny",
                major = majors::CAPS
            ));
        }
        for list in ["all", "0", "0:0"] {
            let report = sh(&format!("{in_job} rungpuctl explain --json -e NVIDIA_VISIBLE_DEVICES={list}"));
            assert!(report.contains(&gpu.mig_uuid(1)) && !report.contains(&gpu.mig_uuid(0)), "{report}");
        }
    });
}

#[test]
fn outside_a_job_only_monitors_get_gpus() {
    under(SLURM, |sim| {
        for way in Way::BOTH {
            let forged = sim.bundle().gpus("all").env("SLURM_JOB_ID=7").env("SLURM_CONTAINER=/b");
            forged.refused(way, &["is in no job", "srun"]);
            assert_eq!(sim.bundle().output(way, "gpus"), "none");
            assert_eq!(sim.bundle().gpus("none").output(way, "probe load libcuda.so.1"), CUDA);
            let monitor = sim.bundle().gpus("all").env("RUNGPU_HOLD=monitor");
            assert_eq!(monitor.output(way, "gpus"), "0,1,2,3");
        }
        for flags in ["", "--count 1"] {
            run(&mut command(&format!("rungpuctl run {flags} -- true"))).refusal(&["is in no job"]);
        }
        let notebook = sim.bundle().gpus("none").sleeper(Way::Shim);
        let attach = format!("rungpuctl attach {} --count 1", notebook.id());
        run(&mut command(&attach)).refusal(&["scheduler"]);

        // A user's own config cannot take the key back.
        write("/run/user/2002/.config/rungpu/config.toml", "[allocator]\nscheduler = 'other'");
        users(sim, 2002, "").gpus("0").refused(Way::Shim, &["is in no job"]);
    });
}

#[test]
fn cdi_names_the_hosts_gpus_and_gives_no_more_than_the_jobs() {
    under(SLURM, |sim| {
        sh("rungpuctl cdi --output /etc/cdi/rungpu.json");
        let named = |name: &str, in_job: &str| {
            users(sim, 2002, in_job).gpus(&format!("nvidia.com/gpu={name}"))
        };
        let in_job = job(7, &[3, 1]);
        for (name, has) in [("all", "02"), ("3", "0")] {
            let seen = named(name, &in_job).output(Way::Shim, SEE);
            assert_eq!(seen, format!("has {has}, opens 02, {CUDA}"));
        }
        named("0", &in_job).refused(Way::Shim, &["CDI counts on the whole host", "has 1,3"]);
        named("all", "").refused(Way::Shim, &["is in no job"]);
    });
}

#[test]
fn a_container_cannot_be_moved_out_of_its_job() {
    under(SLURM, |sim| {
        let roots = || sim.bundle().gpus("all").wrapped(&job(7, &[3, 1]));
        for way in Way::BOTH {
            let moved = roots().edit(|spec| spec["linux"]["cgroupsPath"] = "/elsewhere".into());
            moved.refused(way, &["outside its Slurm job"]);
        }
    });
}

#[test]
fn a_daemons_container_gets_the_lease_of_its_job_and_ends_with_the_job() {
    under(SLURM, |sim| {
        let run = Run::start(&job(7, &[3, 1]));
        let others_run = Run::start(&job(8, &[0, 1, 2]));
        for way in Way::BOTH {
            assert_eq!(run.join(sim).output(way, "gpus"), "0,2");
            assert_eq!(run.join(sim).gpus("1").output(way, "gpus"), "0");
            run.join(sim).gpus(sim.uuid(0)).refused(way, &["its job has 2 GPUs"]);
        }
        // The record is its user's, who can put any number there.
        sh("rungpuctl status; cd /run/rungpu/leases
            sed -i 's/\"slurm_job\":7/\"slurm_job\":8/' *.held-*; ! grep '\"slurm_job\":7' *.held-*");
        let container = run.join(sim).sleeper(Way::Shim);
        let others = others_run.join(sim).sleeper(Way::Hook);
        let late = run.join(sim);
        run.end();
        late.refused(Way::Shim, &["has ended"]);
        let status = sim.status();
        let its =
            status["leases"].as_array().unwrap().iter().find(|it| it["name"] == container.id());
        assert_eq!(json!([its.unwrap()["slurm_job"], its.unwrap()["owner"]]), json!([7, "ann"]));

        sh("rungpuctl evict --job 7 --dry-run; rungpuctl evict --job 9");
        assert!(is_running(&container));
        sh("rungpuctl evict --job 7");
        assert!(!is_running(&container) && is_running(&others));
        assert_eq!(sim.states(), "held free free free");
        let history = sh("rungpuctl history | grep evicted");
        assert!(history.contains("(Slurm job 7)"), "{history}");
        others_run.end();
    });
}

#[test]
fn the_epilog_ends_a_container_in_a_cgroup_beneath_its_step() {
    under(SLURM, |sim| {
        let [container, others] = [7, 77].map(|number| {
            // As Slurm does on cgroup v1.
            let step = format!("/sys/fs/cgroup/freezer/slurm/uid_2002/job_{number}/step_0");
            sh(&format!("mkdir -p {step}; chown 2002 {step}"));
            let script = format!("/run/sim/tracked-{number}");
            write(&script, format!("echo 0 >{step}/cgroup.procs; exec \"$@\""));
            users(sim, 2002, &format!("sh {script} {}", job(number, &[]))).sleeper(Way::Shim)
        });
        sh("rungpuctl evict --job 7 --dry-run");
        assert!(is_running(&container));
        sh("rungpuctl evict --job 7");
        assert!(!is_running(&container) && is_running(&others));
    });
}

#[test]
fn a_members_record_neither_fails_the_epilog_nor_ends_anothers_process() {
    under(SLURM, |sim| {
        let run = Run::start(&job(7, &[3, 1]));
        let container = run.join(sim).sleeper(Way::Shim);
        run.end();
        // The same record as a member's file names a process that the member cannot end.
        sh(&format!("chown {MEMBER} /run/rungpu/leases/*.held-*"));
        sh("rungpuctl evict --job 7");
        assert!(is_running(&container));
    });
}

#[test]
fn under_another_scheduler_the_nodes_of_a_container_are_its_jobs() {
    under(OTHER, |sim| {
        let given = |bundle: Bundle| {
            let number = json!({"type": "c", "major": majors::NVIDIA, "minor": 1});
            let with = |key: &str, value| {
                let mut entry = number.clone();
                entry[key] = value;
                entry
            };
            let mut rule = with("allow", true.into());
            rule["access"] = "rwm".into();
            let bundle = bundle.push(&["linux", "devices"], with("path", "/dev/nvidia1".into()));
            bundle.push(&["linux", "resources", "devices"], rule)
        };
        let script = "echo $(gpus; probe load libcuda.so.1; probe open /dev/nvidiactl)";
        for way in Way::BOTH {
            for bundle in [sim.bundle(), sim.bundle().gpus("all"), sim.bundle().gpus("none")] {
                assert_eq!(given(bundle).output(way, script), format!("1 {CUDA} allowed"));
            }
        }
        // Any caller but a daemon is in a job.
        let seen = users(sim, 2002, &job(7, &[3, 1])).gpus("all").output(Way::Shim, SEE);
        assert_eq!(seen, format!("has 02, opens 02, {CUDA}"));
        let daemons = || sim.bundle().twin("io.containerd.task").gpus("all");
        daemons().refused(Way::Shim, &["daemon", "RUNGPU_LEASE"]);
        let any_device = json!({"allow": true, "access": "rwm"});
        let privileged = given(daemons()).push(&["linux", "resources", "devices"], any_device);
        privileged.refused(Way::Shim, &["daemon"]);
        let run = Run::start(&job(8, &[0, 1, 2]));
        assert_eq!(daemons().env(&run.variable).output(Way::Shim, "gpus"), "3");
        run.end();
    });
}

#[test]
fn without_the_key_a_job_changes_nothing() {
    under("", |sim| {
        let in_job = job(7, &[3, 1]);
        let bundle = users(sim, 2002, &in_job).env("SLURM_CONTAINER=/bundle");
        assert_eq!(bundle.output(Way::Shim, SEE), "has none, opens 02, unloadable");
        bundle.gpus("0").refused(Way::Shim, &["GPU 0", "no permission"]);
        let bare = run(&mut command(&format!("{in_job} rungpuctl run -- true")));
        assert!(bare.code == Some(2) && bare.stderr.contains("--count"), "{bare:#?}");

        let asks_for_cgroup = |config: &str| {
            sim.config(&format!("runtimes = ['true']\n{config}"));
            let dir = sim.bundle().gpus("1").dir;
            let shim = format!("rungpu create --bundle {} c", dir.display());
            sh(&format!("{in_job} strace -e trace=%file {shim} 2>&1")).contains("/proc/self/cgroup")
        };
        assert_eq!([SLURM, ""].map(asks_for_cgroup), [true, false]);

        sim.config("[allocator]\nscheduler = 'pbs'");
        sim.bundle().gpus("0").refused(Way::Shim, &["`slurm` or `other`, not \"pbs\""]);
    });
}
