//! A `rungpuctl run` can open its own GPUs and no others. That needs no config.

use super::{Shell, attempt, by, nvidia_host, with_units};
use crate::sim::fence::login;
use crate::sim::{Cgroups, Host, Way, command, finish, run, sh, spawn, wait_until};

#[test]
fn a_job_opens_only_its_gpus_whoever_runs_it() {
    for host in [nvidia_host(), Host::with_amd(4)] {
        with_units(host, |_| {
            assert_eq!(by("ann", "open-gpus"), "0,1,2,3");
            let mut anns = Shell::in_job("ann", "--gpus 1,3");
            assert_eq!(sh("rungpuctl run --count 2 open-gpus"), "0,2");
            for disturbance in ["daemon-reload", "set-property --runtime user.slice TasksMax=9999"]
            {
                sh(&format!("systemctl {disturbance}"));
                assert_eq!(anns.ask("open-gpus"), "1,3");
            }
            assert_eq!(by("ann", "open-gpus"), "0,1,2,3");
        });
    }
}

#[test]
fn it_has_none_of_the_other_makes_and_of_a_gpus_mig_devices_only_its_own() {
    let host = Host::with_gpus(2).gpu(1, |gpu| gpu.migs = Some(vec!["1g.10gb", "1g.10gb"]));
    with_units(host.and_amd(2), |sim| {
        sim.config("vendors = ['nvidia', 'amd']");
        assert_eq!(by("ann", "rungpuctl run --gpus amd:1 open-gpus"), "3");
        let [first, second] = [0, 1].map(|slot| sim.host.gpus[1].mig_minor(slot));
        let caps =
            format!("/dev/nvidia-caps/nvidia-cap{first} /dev/nvidia-caps/nvidia-cap{second}");
        let look = format!("open-gpus; probe open {caps}; echo $CUDA_VISIBLE_DEVICES");
        assert_eq!(
            sh(&format!("chmod 666 {caps}; rungpuctl run --numbers --gpus 1:1 sh -c '{look}'")),
            format!("1\ndenied\nallowed\n{}", sim.host.gpus[1].mig_uuid(1))
        );
    });
}

#[test]
fn it_stays_in_its_callers_unit_and_ends_with_that() {
    with_units(nvidia_host(), |sim| {
        let unit = "--quiet --unit train --property DefaultDependencies=no";
        sh(&format!(
            "systemd-run {unit} rungpuctl run --count 1 sh -c 'cat /proc/self/cgroup >/run/in; exec sleep 600'"
        ));
        wait_until("it runs", || sh("cat /run/in 2>/dev/null || true").contains("0::"));
        assert!(sh("cat /run/in").contains("0::/system.slice/train.service/rungpu-job-"));
        sh("systemctl stop train; test ! -e /sys/fs/cgroup/system.slice/train.service");
        assert_eq!(sim.states(), "free free free free");

        // The unit's own filter still has its say.
        let closed = "--wait --pipe --property DevicePolicy=closed";
        let seen = sh(&format!("systemd-run {unit} {closed} rungpuctl run --count 1 open-gpus"));
        assert_eq!(seen, "none");
    });
}

#[test]
fn what_it_leaves_behind_has_no_gpu_once_the_lease_has_ended() {
    with_units(nvidia_host(), |sim| {
        // No helper inherits a lease.
        sh("cp /bin/dash /run/ssh-agent; mkfifo -m 666 /run/ask /run/answer");
        let helper = "while read -r _ </run/ask; do open-gpus >/run/answer; done";
        let look = || sh("echo >/run/ask; cat /run/answer");
        let leave = format!("setsid /run/ssh-agent -c \"{helper}\" >/dev/null 2>&1 &");

        let mut job = Shell::in_job("ann", "--gpus device=1");
        let pid = job.ask(&format!("{leave} echo $!"));
        assert_eq!(look(), "1");
        drop(job);
        assert_eq!((look(), sim.states()), ("none".into(), "free free free free".into()));
        sh(&format!("kill {pid}"));

        // Nobody is there to say that a job has been killed, so its GPU's next holder sees to that.
        let mut job = Shell::in_job("ann", "--gpus device=1");
        let pid = job.ask(&format!("{leave} echo $!"));
        job.0.kill().unwrap();
        drop(job);
        wait_until("it has ended", || sim.states() == "free free free free");
        let next = sim.bundle().gpus("1").sleeper(Way::Shim);
        assert_eq!((look(), next.exec("gpus")), ("none".into(), "0".into()));

        sh(&format!("kill {pid}"));
        wait_until("no cgroup is left", || {
            sh("rungpuctl enforce; find /sys/fs/cgroup -name 'rungpu-job-*'").is_empty()
        });
    });
}

#[test]
fn a_run_inside_another_is_a_job_of_its_own_and_sees_all_gpus() {
    for host in [nvidia_host(), Host::with_amd(4)] {
        with_units(host, |_| {
            let inner = "rungpuctl run --count 2 open-gpus; open-gpus; \
                         rungpuctl status --json | jq -c '[.gpus[].state]'";
            let outcome =
                attempt("ann", &format!("rungpuctl run --name outer --gpus 0,3 sh -c \"{inner}\""));
            assert!(
                outcome.stderr.contains("a job of its own") && outcome.stderr.contains("outer"),
                "{outcome:#?}"
            );
            assert_eq!(outcome.success(), "1,2\n0,3\n[\"held\",\"free\",\"free\",\"held\"]");
        });
    }
}

#[test]
fn without_a_command_it_opens_a_shell_and_says_what_it_has() {
    with_units(nvidia_host(), |_| {
        attempt("ann", "rungpuctl run --count 1").refusal(&["no command was given"]);
        let typed = "printf 'echo has $(open-gpus)\\nexit 3\\n'";
        let run = "rungpuctl run --gpus 1,2 --time 8h";
        let outcome =
            attempt("ann", &format!("{typed} | SHELL=/bin/sh script -qec '{run}' /dev/null"));
        let screen = &outcome.stdout;
        assert!(
            screen.contains("this job has GPUs 1-2 until ") && screen.contains("which is in "),
            "{screen}"
        );
        assert!(screen.contains("has 1,2") && outcome.code == Some(3), "{outcome:#?}");
    });
}

#[test]
fn a_sweep_that_starts_at_once_is_confined_whole() {
    with_units(Host::with_gpus(4), |_| {
        let line = format!("{} rungpuctl run --memory 1GiB --wait 1m open-gpus", login("ann"));
        let jobs = Vec::from_iter((0..80).map(|_| spawn(&mut command(&line))));
        for outcome in jobs.into_iter().map(finish) {
            assert!(outcome.stdout.len() == 1 && outcome.stderr.is_empty(), "{outcome:#?}");
        }
    });
}

#[test]
fn where_no_job_can_be_confined_it_runs_as_before_and_doctor_says_so() {
    let finding = || sh("rungpuctl doctor | grep -A1 '^[a-z]* *fence' || true");
    let expect = |reason: &str, sim: &crate::sim::Sim| {
        let outcome =
            run(&mut command("rungpuctl run --gpus device=1 printenv CUDA_VISIBLE_DEVICES"));
        assert!(outcome.stdout == "1" && outcome.stderr.is_empty(), "{outcome:#?}");
        assert!(finding().starts_with("ok") && finding().contains(reason), "{}", finding());
        sim.config(super::FENCE);
        assert!(run(&mut command("rungpuctl warm")).stderr.contains(reason));
        assert!(finding().starts_with("error") && finding().contains(reason), "{}", finding());
    };
    nvidia_host().run(|sim| expect("does not run systemd", sim));
    nvidia_host().cgroups(Cgroups::V1).run(|sim| {
        sh("mkdir -p /run/systemd/system");
        expect("does not have cgroup v2", sim);
    });
    with_units(nvidia_host(), |sim| {
        sh("systemctl stop rungpu-fence.socket");
        expect("is not listening", sim);
        assert_eq!(by("ann", "open-gpus"), "0,1,2,3");
    });
}

#[test]
fn under_a_scheduler_nothing_is_confined_or_fenced() {
    with_units(nvidia_host(), |sim| {
        sim.config("[allocator]\nscheduler = 'other'\nfence = true");
        sh("rungpuctl warm");
        let look = "sh -c 'open-gpus; echo $CUDA_VISIBLE_DEVICES'";
        let seen = by("ann", &format!("CUDA_VISIBLE_DEVICES=theirs rungpuctl run {look}"));
        assert_eq!(seen, "0,1,2,3\ntheirs");
    });
}
