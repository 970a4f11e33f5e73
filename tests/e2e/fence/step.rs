//! The step that runs as root, with callers that misbehave and a root that is killed.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use super::{Shell, attempt, behind_the_fence, by, nvidia_host, with_units};
use crate::sim::{sh, wait_until, write};

const SOCKET: &str = "/run/rungpu-fence.socket";

fn answer_to(line: &[u8]) -> String {
    let mut connection = UnixStream::connect(SOCKET).unwrap();
    // It stops reading at its limit.
    let _ = connection.write_all(line);
    let mut answer = String::new();
    BufReader::new(connection).read_line(&mut answer).unwrap();
    answer
}

#[test]
fn it_takes_only_short_sound_questions_and_leaves_a_caller_that_asks_none() {
    with_units(nvidia_host(), |_| {
        let silent = UnixStream::connect(SOCKET).unwrap();
        let usage = r#"{"usage":{"vendor":"nvidia","uuids":["../x"],"limit":[1,0]}}"#;
        for (line, answer) in [
            (r#"{"version":1,"question":"hello"}"#.to_owned(), r#"{"Ok":null}"#),
            (r#"{"version":2,"question":"hello"}"#.into(), "a newer rungpu"),
            ("GET / HTTP/1.0".into(), "cannot be read"),
            ("[".repeat(1 << 20), "at most 65536 bytes"),
            (format!(r#"{{"version":1,"question":{usage}}}"#), "does not have"),
        ] {
            let said = answer_to(format!("{line}\n").as_bytes());
            assert!(said.contains(answer), "{said}");
        }
        assert_eq!(BufReader::new(silent).lines().count(), 0);
    });
}

#[test]
fn it_confines_nobody_to_anothers_lease() {
    with_units(nvidia_host(), |_| {
        let mut job = Shell::under("rungpuctl run --gpus device=1");
        let token = &job.ask("echo $RUNGPU_LEASE")[..32];
        let line = format!(r#"{{"version":1,"question":{{"confine":{{"lease":"{token}"}}}}}}"#);
        assert!(
            answer_to(format!("{line}\n").as_bytes())
                .contains("only the `rungpuctl run` that holds")
        );
        assert_eq!([sh("open-gpus"), job.ask("open-gpus")], ["0,1,2,3", "1"]);
    });
}

/// Whenever the shell command `is_armed` succeeds, strace injects what `kill_at_file` holds.
fn start_the_step_through_the_killer(is_armed: &str, kill_at_file: &str) {
    let step = "/usr/local/bin/rungpuctl fence-step";
    write(
        "/run/killer",
        format!(
            r#"#!/bin/sh
            {is_armed} || exec {step}
            strace -o /run/trace -e inject="$(cat {kill_at_file})" {step}"#
        ),
    );
    sh("chmod 755 /run/killer
        sed -i 's|^ExecStart=.*|ExecStart=/run/killer|' /run/systemd/system/rungpu-fence@.service
        systemctl daemon-reload");
}

/// strace kills it before the nth call of each kind that changes something.
#[test]
fn killed_at_any_point_it_opens_no_gpu_without_a_lease_and_locks_nobody_out() {
    behind_the_fence(nvidia_host(), |sim| {
        start_the_step_through_the_killer(
            "mv /run/kill-at /run/killed-at 2>/dev/null",
            "/run/killed-at",
        );
        sim.config(&format!("{}avoid-busy = false", super::FENCE));
        let mut kills = 0;
        for call in ["bpf", "?rename,?renameat,?renameat2", "?mkdir,?mkdirat", "write", "sendto"] {
            for nth in 1.. {
                let mut last = Shell::in_job("bob", "--gpus device=1");
                last.0.kill().unwrap();
                drop(last);
                wait_until("it has ended", || {
                    sh("ls /run/rungpu/leases; rungpuctl status --json | jq '.leases | length'")
                        .ends_with('0')
                });

                write("/run/kill-at", format!("{call}:signal=KILL:when={nth}"));
                let mut job = Shell::in_job("ann", "--gpus device=1");
                let seen = [job.ask("open-gpus"), by("ann", "open-gpus"), by("bob", "open-gpus")];
                assert_eq!(seen, ["1", "1", "none"], "{call} {nth}");
                drop(job);
                wait_until("the step has ended", || sh("cat /run/trace").contains("+++"));
                if !sh("cat /run/trace; rm /run/trace").contains("killed by SIGKILL") {
                    break;
                }
                kills += 1;
            }
        }
        assert!(kills > 10, "{kills}");
    });
}

#[test]
fn what_a_killed_step_leaves_undone_opens_nothing_new_and_enforce_finishes_it() {
    behind_the_fence(nvidia_host(), |sim| {
        // The caller's second try is killed too.
        start_the_step_through_the_killer("[ -e /run/kill-at ]", "/run/kill-at");
        sim.config(&format!("{}avoid-busy = false", super::FENCE));
        let mut cys = Shell::in_job("cy", "--gpus device=3");
        let mut refusals = 0;
        for call in ["bpf", "?rename,?renameat,?renameat2"] {
            for nth in 1.. {
                write("/run/kill-at", format!("{call}:signal=KILL:when={nth}"));
                let outcome = attempt("ann", "rungpuctl run --gpus device=1 open-gpus");
                assert_eq!(outcome.stdout, if outcome.ok { "1" } else { "" }, "{call} {nth}");
                let others = [by("bob", "open-gpus"), by("cy", "open-gpus"), cys.ask("open-gpus")];
                assert_eq!(others, ["none", "3", "3"], "{call} {nth}");
                sh("rm /run/kill-at; rungpuctl enforce");
                assert_eq!(by("ann", "open-gpus"), "none", "{call} {nth}");
                if outcome.ok {
                    break;
                }
                refusals += 1;
            }
        }
        assert!(refusals > 5, "{refusals}");
    });
}

#[test]
fn while_it_does_not_answer_a_fenced_job_is_refused_and_another_runs_unconfined() {
    let break_it =
        "sed -i 's|^ExecStart=.*|ExecStart=/bin/false|' /run/systemd/system/rungpu-fence@.service
                    systemctl daemon-reload";
    with_units(nvidia_host(), |_| {
        sh(break_it);
        let outcome = attempt("ann", "rungpuctl run --gpus device=2 printenv CUDA_VISIBLE_DEVICES");
        assert!(outcome.stdout == "2" && outcome.stderr.contains("not confined"), "{outcome:#?}");
        assert!(sh("rungpuctl doctor | grep '^error *fence'").contains("does not answer"));
    });
    behind_the_fence(nvidia_host(), |sim| {
        sh(break_it);
        let outcome = attempt("ann", "rungpuctl run --gpus device=2 echo started");
        assert!(
            outcome.stdout.is_empty() && outcome.stderr.contains("could not be given its GPUs"),
            "{outcome:#?}"
        );
        assert_eq!([sim.states(), by("ann", "open-gpus")], ["free free free free", "none"]);
    });
}
