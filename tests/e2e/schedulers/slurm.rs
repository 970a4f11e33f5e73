//! Each way to start a container inside a job of the real Slurm.

use serde_json::json;

use super::{CUDA, NODES, SLURM, with_nodes};
use crate::sim::engines::{self, IMAGE, IMAGE_FILE};
use crate::sim::schedulers::slurm::{Cluster, DOCKER_HOST, Release};
use crate::sim::schedulers::{add_user, login, start_session};
use crate::sim::{Outcome, Sim, command, downloaded, run, sh, wait_until, write};

/// A member of the group, who may use Docker.
const ANN: &str = "ann";
const BOB: &str = "bob";
const BOBS_UID: u32 = 2002;

/// One node with four GPUs, of which job 1 has the first two.
fn on_a_node(release: Release, part: impl FnOnce(&mut Sim, Cluster)) {
    release.host(4).run(|sim| {
        prepare(sim);
        let cluster = Cluster::start(sim, release, 1);
        sh("sbatch --gpus 2 --output /dev/null --wrap 'sleep 600'");
        wait_until("job 1 runs", || cluster.queue() == ["1 RUNNING"]);
        part(sim, cluster);
    });
}

pub fn prepare(sim: &Sim) {
    engines::install_todays(sim);
    engines::add_nvidias_names();
    add_user(ANN, 2001, true);
    add_user(BOB, BOBS_UID, false);
    // What a lab had for its one server must stand aside.
    sim.config(&format!(
        "{SLURM}pool = [0]\ndefault-count = 1\nrequire-owner = true\n\
         [[quota]]\nowners = ['*']\nmax-gpus = 0"
    ));
    sh("rungpuctl register docker --default");
    super::copy_nodes();
}

pub fn as_user(user: &str, script: &str) -> Outcome {
    run(login(user, script).env("DOCKER_HOST", DOCKER_HOST))
}

/// What a script prints, if it succeeds and says nothing else.
#[track_caller]
fn quietly(user: &str, script: &str) -> String {
    let outcome = as_user(user, script);
    assert_eq!(outcome.stderr, "", "{script}: {outcome:#?}");
    outcome.success()
}

#[track_caller]
fn fails_with(user: &str, script: &str, parts: &[&str]) {
    let outcome = as_user(user, script);
    let said = outcome.stderr.replace("\\\"", "\"");
    assert!(!outcome.ok && parts.iter().all(|part| said.contains(part)), "{outcome:#?}");
}

fn srun_container(release: Release) {
    on_a_node(release, |sim, cluster| {
        let bundle = with_nodes(sim.bundle()).rootless(BOBS_UID, 0);
        let container = format!("--quiet --container {} /bin/sh /nodes/see", bundle.dir.display());
        let loads = sim.nvml_loads();
        for (before, gpus, seen) in [
            ("", "--gpus 2", "has 23, opens 23"),
            ("NVIDIA_VISIBLE_DEVICES=all", "--gpus 1", "has 2, opens 2"),
            ("NVIDIA_VISIBLE_DEVICES=1", "--gpus 2", "has 3, opens 23"),
            ("NVIDIA_VISIBLE_DEVICES=all", "", "has none, opens none"),
        ] {
            let script = format!("{before} srun {gpus} {container}");
            assert_eq!(quietly(BOB, &script), format!("{seen}, {CUDA}"), "{script}");
        }
        let others = format!("NVIDIA_VISIBLE_DEVICES={} srun --gpus 2 {container}", sim.uuid(0));
        fails_with(BOB, &others, &["its job has 2 GPUs"]);
        assert_eq!(sim.nvml_loads(), loads);

        let batch =
            format!("sbatch --wait --gpus 1 --output out --container {}", bundle.dir.display());
        write("/run/sim/batch", "#!/bin/sh\n. /nodes/see");
        let script = format!("{batch} /run/sim/batch >/dev/null; cat out");
        assert_eq!(quietly(BOB, &script), format!("has 2, opens 2, {CUDA}"));

        let as_the_docs_say = format!(
            "mkdir bundle; cd bundle; runc spec --rootless; cp -a {} rootfs
             srun --quiet --gpus 2 --container ~/bundle /usr/bin/nvidia-smi -L",
            bundle.rootfs.display()
        );
        let listed = quietly(BOB, &as_the_docs_say);
        assert!(listed.contains(sim.uuid(2)) && listed.contains(sim.uuid(3)), "{listed}");

        wait_until("the spool is tidy", || !sh("ls /var/spool/slurm/n1").contains("oci-"));

        let sleeper = format!("srun --container {} /bin/sleep 777", bundle.dir.display());
        let job = submit(BOB, &sleeper);
        wait_until("the container runs", || runs("/bin/sleep 777"));
        cancel(&cluster, &job);
        assert!(!runs("/bin/sleep 777"));

        let findings = sh(&format!("{} rungpuctl doctor | grep scheduler", cluster.on_node(1)));
        assert!(!findings.contains("error") && !findings.contains("/etc/slurm"), "{findings}");
    });
}

fn a_batch_container_that_is_killed_and_requeued(release: Release) {
    on_a_node(release, |sim, cluster| {
        let bundle = with_nodes(sim.bundle()).rootless(BOBS_UID, 0);
        write("/run/sim/batch", "#!/bin/sh\ntrap '' TERM; exec /bin/sleep 777");
        let batch = format!("sbatch --parsable --gpus 1 --container {}", bundle.dir.display());
        let job = as_user(BOB, &format!("{batch} /run/sim/batch")).success();
        wait_until("the container runs", || runs("/bin/sleep 777"));
        sh(&format!("scontrol requeuehold {job}"));
        wait_until("it waits", || cluster.queue().contains(&format!("{job} PENDING")));
        assert!(!runs("/bin/sleep 777"));
        let spool = || sh("find /var/spool/slurm/n1 /tmp -path '*oci-*' -o -path '*rungpu-slurm*'");
        assert_eq!(spool(), "");

        // Slurm would otherwise let it wait for two minutes.
        sh(&format!("scontrol update job={job} StartTime=now; scontrol release {job}"));
        wait_until("it runs again", || runs("/bin/sleep 777"));
        cancel(&cluster, &job);
        assert_eq!(spool(), "");
    });
}

#[test]
#[ignore = "downloads the schedulers: run `make test-slurm`"]
fn rootless_podman_stays_in_the_job_of_a_user_who_is_logged_in() {
    on_a_node(Release::Current, |_, _cluster| {
        engines::configure_podman();
        sh("rungpuctl register podman --default; sed -i /cgroup_manager/d /etc/containers/containers.conf
            install -Dm644 configs/slurm/podman.conf /etc/containers/containers.conf.d/slurm.conf");
        let session = start_session(BOBS_UID);
        as_user(BOB, &format!("{session} srun podman load -qi {IMAGE_FILE}")).success();
        let podman =
            format!("podman run --rm --log-level error -v {NODES}:/nodes {IMAGE} sh /nodes/see");
        let in_job = format!("{session} srun --quiet --gpus 2");
        assert_eq!(
            as_user(BOB, &format!("{in_job} {podman}")).success(),
            format!("has 23, opens 23, {CUDA}")
        );
        // That is what our TaskProlog prevents.
        fails_with(
            BOB,
            &format!("{in_job} env {session} {podman}"),
            &["is in no job", "DBUS_SESSION"],
        );
    });
}

fn tasks_at_once_on_one_root(release: Release) {
    on_a_node(release, |sim, _cluster| {
        for _ in 0..3 {
            // The first start on a root is the one that changes it.
            let bundle = with_nodes(sim.bundle()).rootless(BOBS_UID, 0);
            let container = format!("--container {} /bin/sh /nodes/see", bundle.dir.display());
            let tasks = match release {
                // This release has only one task in a step with a container.
                Release::Debian12 => format!(
                    "for _ in $(seq 8); do srun --quiet --overlap -n 1 {container} & done; wait"
                ),
                Release::Current => format!("srun --quiet {container}"),
            };
            let seen = quietly(BOB, &format!("salloc --quiet --gpus 2 -n 8 sh -c '{tasks}'"));
            assert_eq!(seen, vec![format!("has 23, opens 23, {CUDA}"); 8].join("\n"));
        }
    });
}

fn rootless_podman(release: Release) {
    on_a_node(release, |sim, cluster| {
        engines::configure_podman();
        sh("rungpuctl register podman --default; rungpuctl cdi --output /etc/cdi/rungpu.json
            sed -i /cgroup_manager/d /etc/containers/containers.conf
            install -Dm644 configs/slurm/podman.conf /etc/containers/containers.conf.d/slurm.conf");
        let podman = format!("podman run --rm --log-level error -v {NODES}:/nodes");
        let see = format!("{IMAGE} sh /nodes/see");
        as_user(BOB, &format!("srun podman load -qi {IMAGE_FILE}")).success();
        let loads = sim.nvml_loads();
        for (gpus, flags, seen) in [
            ("--gpus 2", "", "has 23, opens 23"),
            ("--gpus 2", "-e NVIDIA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES", "has 23, opens 23"),
            ("--gpus 1", "--gpus all", "has 2, opens 2"),
            ("", "", "has none, opens none"),
        ] {
            let script = format!("srun --quiet {gpus} sh -c '{podman} {flags} {see}'");
            assert_eq!(as_user(BOB, &script).success(), format!("{seen}, {CUDA}"), "{script}");
        }
        assert_eq!(sim.nvml_loads(), loads);

        let sleeper = format!("{podman} {IMAGE} sleep 777");
        let job = submit(BOB, &sleeper);
        wait_until("the container runs", || runs("sleep 777"));
        cancel(&cluster, &job);
        assert!(!runs("sleep 777"));

        fails_with(BOB, &format!("{podman} {see}"), &["is in no job", "cgroup_manager"]);
    });
}

fn apptainer(release: Release) {
    on_a_node(release, |sim, _cluster| {
        let prefix = downloaded("apptainer").expect("run `make test-slurm`");
        let root = sim.bundle().rootfs.display().to_string();
        // Every real host and image has these. The user may not be able to reach our directories.
        sh(&format!(
            "cd /dev; ln -sf /proc/self/fd/0 stdin; ln -sf /proc/self/fd/1 stdout
             ln -sf /proc/self/fd/2 stderr
             cd {root}; mkdir -p dev proc sys tmp var/tmp; touch etc/passwd etc/group
             chown -hR {BOB} .; mkdir /run/sim/apptainer; mount --bind {} /run/sim/apptainer",
            prefix.display()
        ));
        let seen = |list: &str, flags: &str, script: &str| {
            let apptainer = "/run/sim/apptainer/bin/apptainer --silent exec --userns --writable \
                             --contain --no-home --nv --nvccli";
            let job = format!("NVIDIA_VISIBLE_DEVICES={list} srun --quiet --gpus 2");
            quietly(BOB, &format!("{job} {apptainer} {flags} {root} sh -c 'echo $({script})'"))
        };
        let nodes = "ls /dev/nvidia[0-9]; probe load libcuda.so.1";
        assert_eq!(seen("all", "", nodes), format!("/dev/nvidia2 /dev/nvidia3 {CUDA}"));
        assert_eq!(seen("1", "", nodes), format!("/dev/nvidia3 {CUDA}"));
        let opened = seen("all", "--bind /dev/nvidia0,/dev/nvidia1", "probe open /dev/nvidia[0-9]");
        assert_eq!(opened, "denied denied allowed allowed");
    });
}

fn docker_and_compose(release: Release) {
    on_a_node(release, |_, cluster| {
        let cluster = cluster.with_docker();
        let docker = format!("docker run --rm --network none -v {NODES}:/nodes");
        let see = format!("{IMAGE} sh /nodes/see");
        for (gpus, flags, seen) in [
            ("--gpus 2", "", "has 23, opens 23"),
            ("--gpus 2", "--gpus device=1", "has 3, opens 3"),
            ("--gpus 1", "--runtime runc --gpus all", "has 2, opens 2"),
            ("", "", "has none, opens none"),
        ] {
            let script = format!(
                "srun --quiet {gpus} rungpuctl run -- {docker} -e RUNGPU_LEASE {flags} {see}"
            );
            assert_eq!(quietly(ANN, &script), format!("{seen}, {CUDA}"), "{script}");
        }
        fails_with(ANN, &format!("srun --gpus 2 {docker} {see}"), &["no job", "-e RUNGPU_LEASE"]);

        let one_gpu = json!({"driver": "nvidia", "count": 1, "capabilities": ["gpu"]});
        let service = json!({
            "environment": ["RUNGPU_LEASE"],
            "volumes": [format!("{NODES}:/nodes")],
            "deploy": {"resources": {"reservations": {"devices": [one_gpu]}}},
        });
        let compose = engines::compose("lab", json!({"a": service, "b": service}));
        // The number comes from Slurm, and not from the user.
        let job = submit(ANN, &format!("SLURM_JOB_ID=1 rungpuctl run -- {compose} up"));
        let node = cluster.on_node(1);
        wait_until("both run", || sh(&format!("{node} docker ps --quiet")).lines().count() == 2);
        let mut seen =
            ["a", "b"].map(|it| sh(&format!("{node} docker exec lab-{it}-1 sh /nodes/see")));
        seen.sort();
        assert_eq!(seen, [2, 3].map(|gpu| format!("has {gpu}, opens {gpu}, {CUDA}")));
        let status = sh(&format!("{node} rungpuctl status"));
        assert!(status.contains(&format!("Slurm job {job}")) && status.contains(ANN), "{status}");

        // Compose must not be the one that stops them.
        sh(&format!("scancel --signal KILL --full {job}"));
        wait_until("the job is over", || cluster.queue() == ["1 RUNNING"]);
        assert_eq!(sh("pgrep -cxf 'sleep 600'"), "1", "only that of job 1");
        assert_eq!(cluster.node_states(), "mixed");
        let history = sh(&format!("{node} rungpuctl history --csv | grep lab-"));
        assert!(history.lines().all(|line| line.ends_with(&format!(",{job},false"))), "{history}");
    });
}

#[test]
#[ignore = "downloads the schedulers: run `make test-slurm`"]
fn a_container_that_will_not_die_drains_its_node() {
    on_a_node(Release::Debian12, |_, cluster| {
        let cluster = cluster.with_docker();
        let docker =
            format!("docker run --name stuck --network none -e RUNGPU_LEASE {IMAGE} sleep 777");
        let job = submit(ANN, &format!("rungpuctl run -- {docker}"));
        wait_until("the container runs", || runs("sleep 777"));
        // On cgroup v1, not even SIGKILL reaches a process that is frozen. rungpu thaws only the
        // container's own cgroup.
        sh("cd /sys/fs/cgroup/freezer; mkdir stuck
            pgrep -fx 'sleep 777' >stuck/cgroup.procs; echo FROZEN >stuck/freezer.state");
        sh(&format!("scancel {job}"));
        wait_until("the node is drained", || cluster.node_states() == "draining");
        assert_eq!(sh("sinfo --noheader --list-reasons --format %E"), "Epilog error");
        sh("echo THAWED >/sys/fs/cgroup/freezer/stuck/freezer.state");
    });
}

#[test]
#[ignore = "downloads the schedulers: run `make test-slurm`"]
fn the_self_test_runs_inside_a_job() {
    on_a_node(Release::Current, |sim, _cluster| {
        sim.install_cuda("");
        let outside = run(&mut command("rungpuctl selftest"));
        assert!(!outside.ok && outside.stdout.contains("srun"), "{outside:#?}");
        let report = sh("srun --gpus 2 rungpuctl selftest");
        assert!(report.contains("two containers at once got GPUs 2 and 3"), "{report}");
    });
}

/// Returns the job's number.
fn submit(user: &str, script: &str) -> String {
    as_user(user, &format!("sbatch --parsable --gpus 2 --wrap '{script}'")).success()
}

fn cancel(cluster: &Cluster, job: &str) {
    sh(&format!("scancel {job}"));
    wait_until("the job is over", || cluster.queue() == ["1 RUNNING"]);
}

fn runs(command_line: &str) -> bool {
    sh("ps -eo args").lines().any(|line| line == command_line)
}

/// Makes a test of each of these for each release.
macro_rules! for_each_release {
    ($($name:ident),+) => {
        $(mod $name {
            use crate::sim::schedulers::slurm::Release;

            #[test]
            #[ignore = "downloads the schedulers: run `make test-slurm`"]
            fn debian_12() {
                super::$name(Release::Debian12);
            }

            #[test]
            #[ignore = "downloads the schedulers: run `make test-slurm`"]
            fn current() {
                super::$name(Release::Current);
            }
        })+
    };
}
pub(super) use for_each_release;

for_each_release!(
    srun_container,
    a_batch_container_that_is_killed_and_requeued,
    tasks_at_once_on_one_root,
    rootless_podman,
    apptainer,
    docker_and_compose
);
