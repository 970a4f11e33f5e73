//! Nobody is ended without a word.

use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};

use super::{add_users, enforce_until, job, json_of, of, set_use};
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Host, Way, command, finish, run, sh, spawn, wait_until, write};

const NOTIFY: &str = "notify = ['/bin/sh', '-c', 'cat >>/run/notices']";

fn notices() -> Vec<Value> {
    sh("cat /run/notices").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn run_shows_one_warning_and_the_reason_and_the_history_keeps_that() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config(&format!("[allocator]\nwarn-before = '30m'\n{NOTIFY}"));
        let train = job(sim, "leases", "ann", "train", "-n 1 --time 10m sleep 600");
        assert!(sh("rungpuctl enforce --dry-run").starts_with("Would warn train of ann"));
        assert!(sh("rungpuctl enforce").starts_with("Warning train of ann, which has"));
        assert_eq!(sh("rungpuctl enforce"), "");
        sh("rungpuctl evict train --reason '$(reboot) now'");

        let output = train.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(15));
        let said = String::from_utf8(output.stderr).unwrap();
        let [warning, ending] = said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
        assert!(warning.contains("its time limit is 10m; `rungpuctl extend train"), "{warning}");
        let reason = "root has evicted it ($(reboot) now)";
        assert_eq!(ending, format!("rungpu: this job is being ended: {reason}"));

        let [warned, ended] = &notices()[..] else { panic!("{:?}", notices()) };
        assert_eq!([&warned["event"], &warned["owner"], &warned["name"]], ["warning", "ann", "train"]);
        assert!(warned["time_left_seconds"].as_u64().is_some_and(|left| left > 0 && left <= 600));
        let expected = json!({
            "event": "ended", "owner": "ann", "name": "train", "reason": reason, "time_left_seconds": 0,
        });
        assert_eq!(*ended, expected);
        let line = &json_of("rungpuctl history --json")["jobs"][0];
        assert_eq!((&line["reason"], &line["exit_status"]), (&json!(reason), &json!(143)));
        run(&mut command("rungpuctl status train")).refusal(&["\"train\" ended on", reason, "143"]);
        run(&mut command("rungpuctl status nobody")).refusal(&["no job with the name"]);
    });
}

#[test]
fn an_idle_job_is_warned_again_only_after_it_has_worked() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[allocator]\nwarn-before = '2h'\n[[quota]]\nowners = ['*']\nmax-idle = '1h'");
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        for memory in [100, 200] {
            set_use(sim, 0, 0, memory);
            enforce_until("max-idle is 60m");
            assert_eq!(sh("rungpuctl enforce"), "");
        }
    });
}

#[test]
fn root_writes_to_no_file_and_waits_for_no_pipe_and_no_command() {
    Host::with_gpus(3).run(|sim| {
        sim.config("[allocator]\ngrace = 0\nnotify = ['/no/such/program']");
        write("/run/precious", "kept");
        let with_stderr = |redirection: &str| {
            let bundle = sim.bundle().count(1).bind("/run/precious", "/precious");
            let script = format!("exec sleep 600 {redirection}");
            let container = bundle.start(Way::Shim, &script).unwrap();
            wait_until("it sleeps", || container.exec("cat /proc/1/comm") == "sleep");
            container
        };
        let _files = [with_stderr("2</precious"), with_stderr("2>>/precious")];
        // Nobody reads this one's pipe.
        let bundle = sim.bundle().count(1);
        let mut flooding = spawn(&mut bundle.run_command(Way::Shim, "exec cat /dev/zero >&2"));
        wait_until("it runs", || sim.column("leases", "state") == "running running running");
        let outcome = run(&mut command("rungpuctl evict --owner unknown"));
        assert!(
            outcome.ok && outcome.stderr.contains("cannot run /no/such/program"),
            "{outcome:?}"
        );
        assert_eq!(
            (sh("cat /run/precious"), sim.states()),
            ("kept".into(), "free free free".into())
        );
        assert!(sh("rungpuctl doctor").contains("notify names /no/such/program"));
        flooding.kill().unwrap();
        drop(finish(flooding));
    });
}

#[test]
fn a_users_own_config_and_eviction_notify_nobody() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config("[allocator]\nnotify = ['/bin/touch', '/tmp/notified']");
        let own = job(sim, "leases", "ann", "own", "-n 1 sleep 600");
        sh(&format!("{} rungpuctl evict own; test ! -e /tmp/notified", super::by("ann")));
        assert!(finish(own).stderr.contains("ann has evicted it"));
    });
}

#[test]
fn the_shipped_example_mails_only_local_accounts() {
    Host::without_driver().run(|_| {
        add_users();
        write("/usr/local/sbin/sendmail", "#!/bin/sh\necho \"sendmail $*\"; cat");
        sh("chmod 755 /usr/local/sbin/sendmail");
        let mail = |owner: &str| {
            let notice = json!({
                "event": "warning", "owner": owner, "name": "x\nBcc: eve", "reason": "a\nb",
                "time_left_seconds": 1800,
            });
            write("/run/notice", notice.to_string());
            sh("sh configs/tell-owner </run/notice")
        };
        let sent = mail("ann");
        assert!(sent.starts_with("sendmail -i -- ann\nTo: ann\n"), "{sent}");
        assert!(sent.contains("30 minutes left") && !sent.contains("\nBcc"), "{sent}");
        for stranger in ["eve", "eve@example.org", "-oX", "0", "ann\nbob", ""] {
            assert_eq!(mail(stranger), "", "{stranger}");
        }
    });
}

#[test]
fn the_engines_logs_have_the_word_and_only_a_start_by_hand_gets_the_gpus_again() {
    Host::with_minors(&[0]).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        engines::configure_podman();
        sim.config("[allocator]\ngrace = 0\nwarn-before = '1h'");
        sh("rungpuctl register docker --default; rungpuctl register podman --default");
        let _daemon = engines::dockerd();
        for (engine, log) in [("docker", "json-file"), ("podman", "k8s-file")] {
            let flags =
                format!("--network none --log-driver {log} --restart always --stop-timeout 0");
            sh(&format!("{engine} run -d {flags} --name {engine}s -e RUNGPU_TIME=10m {IMAGE}"));
            sh(&format!("rungpuctl enforce; rungpuctl evict {engine}s --reason fan"));
            if engine == "docker" {
                wait_until("its restart has been refused", || {
                    sim.column("failures", "message").contains("root has evicted it (fan)")
                });
            } else {
                wait_until("it runs without a GPU", || {
                    run(&mut command("podman exec podmans gpus")).stdout == "none"
                });
                let log = sh("podman logs podmans 2>&1");
                assert!(log.contains("gets it no GPUs: root has evicted it (fan)"), "{log}");
            }
            assert_eq!(sim.states(), "free");
            let log = sh(&format!("{engine} logs {engine}s 2>&1"));
            assert!(log.contains("this job will be ended in"), "{log}");
            assert!(log.contains("being ended: root has evicted it (fan)"), "{log}");

            wait_until("it starts", || {
                run(&mut command(&format!("{engine} restart {engine}s"))).ok
            });
            assert_eq!(sim.states(), "held");
            // After a crash of its own, the policy works as ever.
            let pid = || sim.status()["leases"][0]["pid"].as_u64();
            let first = pid().unwrap();
            sh(&format!("kill -KILL {first}"));
            wait_until("it is back", || {
                pid() != Some(first) && sim.column("leases", "state") == "running"
            });
            wait_until("it is removed", || {
                run(&mut command(&format!("{engine} rm -f {engine}s"))).ok
            });
        }
    });
}
