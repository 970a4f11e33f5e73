//! Those who compute without a lease.

use std::process::Child;

use serde_json::json;

use super::{add_users, by, endings, job, json_of, of, set_use, stop};
use crate::sim::{Host, Sim, Way, command, engines, finish, run, sh, spawn, wait_until, write};

/// A program that one of the users has started from a shell, with a secret among its arguments.
pub fn python(user: &str) -> Child {
    sh(
        "[ -e /run/python ] || ln -s /bin/bash /run/python; [ -e /run/never ] || mkfifo -m 666 /run/never",
    );
    let child = spawn(
        command(&format!("setsid {} /run/python -c", by(user)))
            .args(["read </run/never", "--token=hush"]),
    );
    wait_until("it runs", || sh(&format!("cat /proc/{}/comm", child.id())) == "python");
    child
}

fn count(sim: &Sim, count: u32) -> crate::sim::Bundle {
    of(sim, "bob").count(count)
}

fn is_running(child: &mut Child) -> bool {
    child.try_wait().unwrap().is_none()
}

/// Waits until a script has written this many pids to the file.
fn pids_in(path: &str, count: usize) -> Vec<u32> {
    let read = || {
        Vec::from_iter(
            std::fs::read_to_string(path)
                .unwrap_or_default()
                .lines()
                .map(|pid| pid.parse().unwrap()),
        )
    };
    wait_until("they run", || read().len() == count);
    read()
}

#[test]
fn no_count_and_no_exclusive_request_gets_an_occupied_gpu() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        let anns = python("ann");
        sim.occupy(0, anns.id());
        let who = format!("python[{}] of ann", anns.id());
        for way in Way::BOTH {
            assert_eq!(count(sim, 1).output(way, "gpus"), "1");
            count(sim, 2).refused(way, &["0 is occupied by", &who, "20480 MiB"]);
            of(sim, "bob").gpus("0").env("RUNGPU_HOLD=exclusive").refused(way, &[&who]);
        }
        let by_name = |user| run(&mut command(&format!("{} rungpuctl run --wait 0 --gpus device=0 true", by(user))));
        by_name("bob").refusal(&[&who]);
        assert!(by_name("ann").ok);

        let status = sh("rungpuctl status; rungpuctl enforce; rungpuctl status --json; cat /run/rungpu/leases/*.*");
        assert!(status.contains("python[") && !status.contains("hush"), "{status}");
        let process = &sim.status()["gpus"][0]["outside_processes"][0];
        assert_eq!((&process["user"], &process["memory_bytes"]), (&json!("ann"), &json!(20u64 << 30)));
        stop(anns);
    });
}

#[test]
fn sharing_by_name_and_avoid_busy_false_do_not_ask_the_driver() {
    Host::with_gpus(2).run(|sim| {
        sim.occupy(0, 1);
        sh("rungpuctl enforce");
        let loads = sim.nvml_loads();
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, "gpus"), "0");
        sim.config("[allocator]\navoid-busy = false");
        assert_eq!(count(sim, 2).output(Way::Shim, "gpus"), "0,1");
        assert_eq!(sim.nvml_loads(), loads);
    });
}

#[test]
fn it_takes_a_gibibyte_or_work_that_is_not_graphics() {
    Host::with_gpus(2).run(|sim| {
        for (mebibytes, kinds, percent, is_occupied) in [
            (1023, "c", 0, false),
            (1024, "c", 0, true),
            (300, "c", 60, true),
            (300, "cg", 60, false),
            (9000, "g", 60, false),
        ] {
            sim.vacate(0);
            sim.list_process(sim.uuid(0), 1, mebibytes, kinds);
            set_use(sim, 0, percent, mebibytes);
            let case = format!("{mebibytes} MiB, {kinds}, {percent}%");
            assert_eq!(count(sim, 2).run(Way::Shim, "true").ok, !is_occupied, "{case}");
            let first_choice = if kinds == "g" { "0" } else { "1" };
            assert_eq!(count(sim, 1).output(Way::Shim, "gpus"), first_choice, "{case}");
        }
    });
}

#[test]
fn the_clients_of_mps_count_and_its_server_does_not() {
    Host::with_gpus(2).run(|sim| {
        let server = {
            sh("cp /bin/sleep /run/nvidia-cuda-mps-server");
            spawn(&mut command("/run/nvidia-cuda-mps-server 600"))
        };
        sim.occupy(0, server.id());
        assert_eq!(count(sim, 2).output(Way::Shim, "gpus"), "0,1");
        sim.list_process(sim.uuid(0), 1, 2048, "m");
        count(sim, 2).refused(Way::Shim, &["[1] of root (2048 MiB"]);
        stop(server);
    });
}

#[test]
fn a_share_fits_in_what_is_left() {
    Host::with_gpus(2).gpu(0, |gpu| gpu.mebibytes = 40960).run(|sim| {
        sim.occupy(0, 1);
        let share = |size| of(sim, "bob").gpus("0").env(&format!("RUNGPU_MEMORY={size}GiB"));
        assert_eq!(share(20).output(Way::Shim, "gpus"), "0");
        share(21).refused(Way::Shim, &["[1] of root"]);
    });
}

#[test]
fn on_a_host_with_one_gpu_a_request_that_does_not_wait_starts_and_is_told() {
    Host::with_gpus(1).run(|sim| {
        sim.occupy(0, 1);
        let started = sim.bundle().count(1).run(Way::Shim, "gpus");
        assert!(
            started.stdout == "0" && started.stderr.contains("also used without a lease"),
            "{started:#?}"
        );
        sim.bundle().count(1).env("RUNGPU_WAIT=1").refused(Way::Shim, &["occupied"]);
        sim.config("[allocator]\navoid-busy = true");
        count(sim, 1).refused(Way::Shim, &["occupied"]);
    });
}

#[test]
fn a_waiter_starts_when_the_process_has_ended() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        let anns = python("ann");
        sim.occupy(0, anns.id());
        sh("rungpuctl enforce");
        let waiter = job(sim, "queue", "bob", "next", "--count 1 echo started");
        assert_eq!(sim.status()["queue"][0]["served_within_seconds"], json!(null));
        stop(anns);
        let waiter = finish(waiter);
        assert!(
            waiter.stdout == "started"
                && waiter.stderr.contains("occupied")
                && !waiter.stderr.contains("within"),
            "{waiter:#?}"
        );
    });
}

#[test]
fn not_knowing_refuses_nobody() {
    Host::with_gpus(2).run(|sim| {
        sim.occupy(0, 1);
        write("/run/sim/lists-no-processes", "");
        assert_eq!(count(sim, 2).output(Way::Shim, "gpus"), "0,1");

        sh("rm /run/sim/lists-no-processes");
        sim.config("nvml-timeout = '1s'");
        sh("rungpuctl list");
        write("/run/sim/when-nvml-starts", "sleep 600");
        sim.forget_readings();
        let started = count(sim, 2).run(Way::Shim, "gpus");
        assert!(
            started.stdout == "0,1" && started.stderr.contains("cannot tell whether"),
            "{started:#?}"
        );
    });
}

#[test]
fn starts_that_come_together_share_the_drivers_answer() {
    Host::with_gpus(32).run(|sim| {
        sh("rungpuctl list");
        let loads = sim.nvml_loads();
        let jobs = Vec::from_iter(
            (0..32).map(|_| spawn(&mut command("rungpuctl run --count 1 --wait 1m sleep 600"))),
        );
        wait_until("all run", || sh("ls /run/rungpu/leases | grep -c held || true") == "32");
        // How many there are depends on how long the starts take. Unshared, there would be 32.
        assert!((1..16).contains(&(sim.nvml_loads() - loads)), "{}", sim.nvml_loads() - loads);
        jobs.into_iter().for_each(stop);
    });
}

#[test]
fn a_process_that_procfs_hides_still_occupies_its_gpu() {
    Host::with_gpus(2).run(hide_a_process);
}

pub fn hide_a_process(sim: &mut Sim) {
    add_users();
    let anns = python("ann");
    sim.occupy(0, anns.id());
    sh("mount -o remount,hidepid=2 /proc");
    let both = format!("{} rungpuctl run --wait 0 --count 2 true", by("bob"));
    run(&mut command(&both)).refusal(&[&format!("?[{}] of unknown", anns.id())]);
    sh("rungpuctl enforce");
    assert!(
        sh(&format!("{} rungpuctl status", by("bob"))).contains(&format!("python[{}]", anns.id()))
    );
    stop(anns);
}

#[test]
fn a_later_process_with_the_same_pid_is_not_taken_for_the_job() {
    Host::with_gpus(2).run(reuse_a_pid);
}

pub fn reuse_a_pid(sim: &mut Sim) {
    add_users();
    let anns = python("ann");
    let pid = anns.id();
    sim.occupy(0, pid);
    sh("rungpuctl enforce");
    stop(anns);
    sim.vacate(0);
    std::thread::sleep(std::time::Duration::from_millis(20));
    // This counter belongs to the test's own pid namespace.
    write_counter(pid - 1);
    let mut later = spawn(&mut command("sleep 600"));
    assert_eq!(later.id(), pid);
    run(&mut command(&format!("rungpuctl evict --pid {pid}"))).refusal(&["no part of a job"]);
    assert!(is_running(&mut later));
    assert_eq!(endings(), [format!("ann python[{pid}] exited")]);
    stop(later);
}

fn write_counter(last_pid: u32) {
    std::fs::write("/proc/sys/kernel/ns_last_pid", last_pid.to_string()).unwrap();
}

#[test]
fn the_workers_of_one_launcher_are_one_job_to_the_quota_the_history_and_evict() {
    Host::with_gpus(9).run(launch_eight_workers);
}

pub fn launch_eight_workers(sim: &mut Sim) {
    add_users();
    sim.config("[allocator]\ngrace = 1\n[[quota]]\nowners = ['*']\nmax-gpus = 2");
    // As torchrun does, it gives each worker a session of its own.
    let script =
        "for n in $(seq 8); do setsid sleep 600 & echo $! >>/run/user/3001/pids; done; wait";
    let launcher = spawn(command(&format!("{} sh -c", by("ann"))).arg(script));
    let workers = pids_in("/run/user/3001/pids", 8);
    let mut other = python("ann");
    for (gpu, pid) in workers.iter().enumerate() {
        wait_until("it works", || sh(&format!("cat /proc/{pid}/comm")) == "sleep");
        sim.occupy(gpu, *pid);
    }
    sim.list_process(sim.uuid(0), other.id(), 300, "c");
    sh("rungpuctl enforce; rungpuctl enforce");
    let name = format!("sleep[{}]", workers[0]);
    let columns = ["name", "owner", "hold"].map(|key| sim.column("leases", key));
    assert_eq!(columns, [name.as_str(), "ann", "outside"]);
    assert_eq!(sim.status()["leases"][0]["count"], 8);
    let next =
        |user| run(&mut command(&format!("{} rungpuctl run --wait 0 --count 1 true", by(user))));
    next("ann").refusal(&["max-gpus"]);
    assert!(next("bob").ok);
    assert!(sh("rungpuctl status --prometheus").contains("hold=\"outside\""));
    assert!(sh("rungpuctl timeline").contains(&format!("{name} (no lease)")));
    assert!(
        sh("rungpuctl reserve 0 --for bob --time 1h")
            .contains(&format!("{name} of ann is in the way"))
    );
    assert!(sh("rungpuctl drain 1").contains(&format!("{name} of ann")));

    // The first worker is no more the job than the others are.
    sh(&format!("sleep 1.1; kill {}", workers[0]));
    wait_until("its GPU is given back", || {
        sh("rungpuctl enforce");
        sim.status()["leases"][0]["count"] == 7
    });
    assert_eq!(sim.column("leases", "state"), "running");
    sh(&format!("rungpuctl evict --pid {}", workers[5]));
    drop(finish(launcher));
    assert!(is_running(&mut other));
    assert_eq!(endings()[..2], [format!("ann {name} evicted"), format!("ann {name} exited")]);
    let history = json_of("rungpuctl history --owner ann --json");
    let lines = history["jobs"].as_array().unwrap();
    assert!(lines.iter().all(|line| line["outside"] == true));
    assert_eq!(lines.iter().map(|line| line["gpus"].as_array().unwrap().len()).sum::<usize>(), 8);
    let usage = &json_of("rungpuctl usage --owner ann --json")["total"];
    assert!(
        usage["jobs"] == 1
            && usage["gpu_hours"] != 0.0
            && usage["gpu_hours"] == usage["outside_gpu_hours"],
        "{usage}"
    );
    stop(other);
}

#[test]
fn the_commands_of_a_login_shell_are_jobs_by_themselves_and_a_later_gpu_joins_its_job() {
    Host::with_gpus(3).run(|sim| {
        add_users();
        let script =
            "set -m; for n in 0 1; do sleep 600 & echo $! >>/run/user/3001/pids; done; wait";
        let shell = spawn(command(&format!("setsid {} bash -c", by("ann"))).arg(script));
        let pids = pids_in("/run/user/3001/pids", 2);
        for (gpu, pid) in [(0, pids[0]), (1, pids[1]), (2, pids[1])] {
            sim.occupy(gpu, pid);
            sh("rungpuctl enforce");
        }
        let jobs = sim.column("leases", "job");
        let jobs = Vec::from_iter(jobs.split(' '));
        assert!(jobs.len() == 3 && jobs[0] != jobs[1] && jobs[1] == jobs[2], "{jobs:?}");
        sh(&format!("rungpuctl evict --pid {}", pids[1]));
        assert_eq!(sim.states(), "busy free free");

        // It lives on, but has left the GPU.
        sim.vacate(0);
        sh("rungpuctl enforce");
        assert_eq!(sim.states(), "free free free");
        sh(&format!("kill {}", pids[0]));
        drop(finish(shell));
    });
}

#[test]
fn evict_takes_them_by_name_and_by_owner_before_enforce_has_seen_them() {
    Host::with_gpus(3).run(|sim| {
        add_users();
        let mut all = ["ann", "cy", "bob"].map(python);
        for (gpu, child) in all.iter().enumerate() {
            sim.occupy(gpu, child.id());
        }
        assert!(sh("rungpuctl evict --owner cy --dry-run").starts_with("Would end python["));
        assert_eq!(sim.column("leases", "name"), "");
        sh(&format!("rungpuctl evict 'python[{}]'", all[0].id()));
        let own = job(sim, "leases", "cy", "own", "--gpus device=0 sleep 600");
        let by_herself = run(&mut command(&format!("{} rungpuctl evict --owner cy", by("cy"))));
        assert!(by_herself.ok && by_herself.stderr.contains("so it goes on"), "{by_herself:#?}");
        assert!(!finish(own).ok);
        assert_eq!(all.each_mut().map(is_running), [false, true, true]);
        sh("rungpuctl evict --owner bob");
        assert_eq!(all.each_mut().map(is_running), [false, true, false]);
        let [_, left, _] = all;
        stop(left);
    });
}

#[test]
fn limits_end_them_only_with_limit_outside_and_never_roots() {
    Host::with_gpus(3).run(|sim| {
        add_users();
        let limits = "grace = 0\nwarn-before = 0\n[[quota]]\nowners = ['*']\nmax-time = '1s'\nmax-idle = '1s'";
        sim.config(&format!("[allocator]\n{limits}"));
        let service = spawn(&mut command("setsid setpriv --reuid 999 sleep 600"));
        let mut all = [python("ann"), spawn(&mut command("setsid sleep 600")), service];
        for (gpu, child) in all.iter().enumerate() {
            sim.occupy(gpu, child.id());
            set_use(sim, gpu, 0, 20480);
        }
        assert_eq!(sh("rungpuctl enforce; sleep 1.2; rungpuctl enforce; sleep 1.2; rungpuctl enforce"), "");
        assert_eq!(sim.column("leases", "hold"), "outside outside outside");

        sim.config(&format!("[allocator]\nlimit-outside = true\n{limits}"));
        // The limit is new, so it counts from now.
        assert_eq!(sh("rungpuctl enforce"), "");
        super::enforce_until("Ending python");
        assert_eq!(sh("sleep 1.2; rungpuctl enforce"), "");
        assert_eq!(all.each_mut().map(is_running), [false, true, true]);
        all.into_iter().skip(1).for_each(stop);
    });
}

#[test]
fn the_cgroup_says_whose_it_is_and_a_pod_is_never_recorded() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        let cgroups = [format!("docker-{}.scope", "ab".repeat(32)), "kubepods.slice".into()];
        let all = ["ann", "ann"].map(python);
        for (gpu, (child, cgroup)) in all.iter().zip(&cgroups).enumerate() {
            sh(&format!(
                "mkdir /sys/fs/cgroup/{cgroup}; echo {} >/sys/fs/cgroup/{cgroup}/cgroup.procs",
                child.id()
            ));
            sim.occupy(gpu, child.id());
        }
        sh("rungpuctl enforce");
        assert_eq!(
            (sim.states(), sim.column("leases", "owner")),
            ("busy busy".into(), "unknown".into())
        );
        run(&mut command(&format!("rungpuctl evict --pid {}", all[1].id())))
            .refusal(&["no part of a job"]);
        all.into_iter().for_each(stop);
    });
}

#[test]
fn a_user_is_not_charged_again_for_a_gpu_that_she_holds() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        let own = job(sim, "leases", "ann", "own", "--gpus device=0 sleep 600");
        let debugger = python("ann");
        sim.occupy(0, debugger.id());
        sh("rungpuctl enforce; sleep 2.1");
        assert_eq!(sim.column("leases", "hold"), "exclusive outside");
        let usage = &json_of("rungpuctl usage --json")["total"];
        assert!(usage["gpu_hours"] != 0.0 && usage["outside_gpu_hours"] == 0.0, "{usage}");
        stop(debugger);
        stop(own);
    });
}

#[test]
fn processes_that_occupy_a_gpu_only_together_are_jobs() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sim.config("[allocator]\ngrace = 0");
        let mut kernels = ["ann", "bob", "cy"].map(python);
        for (kernel, owners) in kernels.iter().zip(["", "", "ann bob cy"]) {
            sim.list_process(sim.uuid(0), kernel.id(), 450, "c");
            sh("rungpuctl enforce");
            let recorded =
                "rungpuctl status --json | jq -r '[.leases[].owner] | sort | join(\" \")'";
            assert_eq!(sh(recorded), owners);
        }
        sh("rungpuctl evict --owner ann");
        assert_eq!(kernels.each_mut().map(is_running), [false, true, true]);
        kernels.into_iter().skip(1).for_each(stop);
    });
}

#[test]
fn one_on_a_mig_device_occupies_only_that() {
    Host::with_gpus(1).gpu(0, |gpu| gpu.migs = Some(vec!["1g.10gb", "1g.10gb"])).run(|sim| {
        let uuids = [0, 1].map(|slot| sim.host.gpus[0].mig_uuid(slot));
        sim.list_process(&uuids[0], 1, 5000, "c");
        assert_eq!(sh("rungpuctl run --count 1 printenv CUDA_VISIBLE_DEVICES"), uuids[1]);
        run(&mut command("rungpuctl run --wait 0 --count 2 true")).refusal(&["0:0 is occupied"]);
        sh("rungpuctl enforce");
        assert_eq!(sim.status()["leases"][0]["uuids"], json!([uuids[0]]));
    });
}

#[test]
fn a_trespasser_and_the_holder_are_told_once() {
    Host::with_gpus(3).run(|sim| {
        add_users();
        sim.config("[allocator]\nnotify = ['/bin/sh', '-c', 'cat >>/run/told']");
        let holder = job(sim, "leases", "bob", "train", "--gpus device=0 sleep 600");
        let script = "echo $$ >/run/user/3001/pid; exec sleep 600 >/dev/null 2>&1";
        let mut terminal = command(&format!("{} script -qf /run/user/3001/screen -c", by("ann")));
        let terminal = spawn(terminal.arg(script).stdin(std::process::Stdio::piped()));
        let pid = pids_in("/run/user/3001/pid", 1)[0];
        wait_until("it works", || sh(&format!("cat /proc/{pid}/comm")) == "sleep");
        sh("rungpuctl drain 1");
        (0..3).for_each(|gpu| sim.occupy(gpu, pid));
        assert!(sh("rungpuctl enforce").contains(&format!("sleep[{pid}] of ann computes on GPU 0")));
        assert_eq!(sh("rungpuctl enforce"), "");

        let told = sh("jq -r '.event + \" \" + .owner + \" \" + .reason' /run/told | sort");
        let places = "GPU 0, which is held by train of bob, and on GPU 1, which is drained";
        assert_eq!(told, format!("trespass ann it computes on {places}\ntrespass bob sleep[{pid}] of ann also computes on its GPU 0"));
        wait_until("the terminal shows it", || sh("cat /run/user/3001/screen").contains(places));
        sh(&format!("kill {pid}"));
        drop(finish(terminal));
        stop(holder);
    });
}

#[test]
fn a_jobs_process_on_another_gpu_is_that_jobs_and_keeps_it_from_being_idle() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sim.config(
            "[allocator]\ngrace = 0\nwarn-before = 0\n[[quota]]\nowners = ['*']\nmax-idle = '1s'",
        );
        let holder = job(sim, "leases", "ann", "train", "--gpus device=0 sleep 600");
        let command_pid = || sh(&format!("pgrep -P {} sleep || true", holder.id()));
        wait_until("its command runs", || !command_pid().is_empty());
        sim.occupy(1, command_pid().parse().unwrap());
        set_use(sim, 0, 0, 0);
        set_use(sim, 1, 90, 20480);
        assert_eq!(
            sh("rungpuctl enforce; sleep 1.2; rungpuctl enforce; sleep 1.2; rungpuctl enforce"),
            ""
        );
        let status = sim.status();
        assert_eq!(sim.column("leases", "name"), "train");
        assert_eq!(status["gpus"][1]["outside_processes"][0]["job"], status["leases"][0]["job"]);
        set_use(sim, 1, 0, 20480);
        super::enforce_until("Ending train");
        drop(finish(holder));
    });
}

#[test]
fn enforce_leaves_the_driver_alone_while_nobody_uses_cuda_and_under_a_scheduler() {
    Host::with_gpus(1).run(|sim| {
        sim.occupy(0, 1);
        sim.config("[allocator]\nscheduler = 'other'");
        sh("rungpuctl list");
        let loads = sim.nvml_loads();
        sh("rungpuctl enforce");
        sim.config("");
        write("/sys/module/nvidia_uvm/refcnt", "0\n");
        sh("rungpuctl enforce");
        assert_eq!(sim.nvml_loads(), loads);
        write("/sys/module/nvidia_uvm/refcnt", "2\n");
        sh("rungpuctl enforce");
        assert_eq!(sim.column("leases", "hold"), "outside");
    });
}

#[test]
fn a_rootless_count_avoids_a_recorded_job_too() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        let anns = python("ann");
        sim.occupy(0, anns.id());
        sh("rungpuctl enforce");
        let in_namespace =
            format!("{} unshare --map-root-user rungpuctl run --wait 0 --count 2 true", by("bob"));
        run(&mut command(&in_namespace)).refusal(&["0 is occupied by python["]);
        stop(anns);
    });
}

#[test]
fn a_driver_that_hangs_at_the_second_question_does_not_undo_the_first() {
    Host::with_gpus(2).run(|sim| {
        sim.config("nvml-timeout = '3s'");
        sim.occupy(0, 1);
        sh("rungpuctl list");
        write(
            "/run/sim/when-nvml-starts",
            "if [ -e /run/asked ]; then sleep 600; fi; touch /run/asked",
        );
        let started = count(sim, 1).run(Way::Shim, "gpus");
        assert!(
            started.stdout == "1" && started.stderr.contains("cannot tell whether"),
            "{started:#?}"
        );
    });
}

#[test]
fn a_job_stays_one_while_its_gpu_is_lost_and_ends_when_the_last_user_of_cuda_has_left() {
    Host::with_gpus(2).run(|sim| {
        sim.occupy(0, 1);
        sh("rungpuctl enforce");
        let id = sim.column("leases", "job");
        for health in [crate::sim::Health::OffTheBus, crate::sim::Health::Sound] {
            sim.set_health(0, health);
            sh("rungpuctl enforce");
        }
        assert_eq!((sim.column("leases", "job"), endings()), (id, Vec::new()));
        sim.vacate(0);
        write("/sys/module/nvidia_uvm/refcnt", "0\n");
        sh("rungpuctl enforce");
        assert_eq!(endings(), ["root sandbox[1] exited"]);
    });
}

#[test]
fn ending_one_ends_its_children_but_none_that_is_another_users() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sim.config("[allocator]\ngrace = 0");
        let script = format!(
            "{} sleep 600 & echo $! >/run/pids
             {} sleep 600 & echo $! >>/run/pids
             exec {0} sleep 600",
            by("ann"),
            by("bob")
        );
        let parent = spawn(command("sh -c").arg(script));
        let [anns, bobs] = pids_in("/run/pids", 2).try_into().unwrap();
        for pid in [parent.id(), anns, bobs] {
            wait_until("it works", || sh(&format!("cat /proc/{pid}/comm")) == "sleep");
        }
        sim.occupy(0, parent.id());
        sh(&format!("rungpuctl evict --pid {}", parent.id()));
        let state = |pid| sh(&format!("ps -o state= -p {pid} || true"));
        wait_until("her child has ended", || ["", "Z"].contains(&&*state(anns)));
        assert_eq!(state(bobs), "S");
        sh(&format!("kill {bobs}"));
        drop(finish(parent));
    });
}

#[test]
fn one_in_a_container_that_docker_has_started_without_us_is_unknowns() {
    Host::with_gpus(2).run(start_a_container_without_us);
}

pub fn start_a_container_without_us(sim: &mut Sim) {
    add_users();
    sim.config("[allocator]\ngrace = 0");
    engines::install(sim);
    let _daemon = engines::dockerd();
    let flags = "-d --network none --name alone --user 3001 --device /dev/nvidia0";
    sh(&format!("docker run {flags} {} sleep 600", engines::IMAGE));
    let pid = sh("docker inspect -f '{{.State.Pid}}' alone");
    sim.occupy(0, pid.parse().unwrap());
    count(sim, 2).refused(Way::Shim, &[&format!("sleep[{pid}] of unknown")]);
    sh(&format!("rungpuctl evict --pid {pid}; docker wait alone; docker rm alone"));
    assert_eq!(endings(), [format!("unknown sleep[{pid}] evicted")]);
}
