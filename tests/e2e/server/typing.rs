//! What people type is read as they mean it, or refused. Each reader has its table beside it.

use super::{add_users, by, json_of, of, stop};
use crate::sim::{Host, Outcome, Way, command, run, sh, write};

fn rungpuctl(arguments: &str) -> Outcome {
    run(command("sh -c").arg(format!("rungpuctl {arguments}")))
}

#[track_caller]
fn is_refused(arguments: &str, advice: &str) {
    let outcome = rungpuctl(arguments);
    assert!(!outcome.ok && outcome.stderr.contains(advice), "{outcome:?}");
}

#[test]
fn every_flag_refuses_what_could_mean_two_things() {
    Host::with_gpus(4).run(|_| {
        for (arguments, advice) in [
            ("run -n 1 --time 2 true", "write 2h for hours"),
            ("attach c0 0 --time 3M", "minutes or months"),
            ("extend c0 --time 30:00", "write 30m0s or 30h0m"),
            ("reserve 0 --for ann --time 2", "write 2h for hours"),
            ("usage --since 30", "write 30d"),
            ("history --since 01/02/2026", "the day or the month"),
            ("usage --since today --until yesterday", "that is before --until"),
            ("reserve 0 --for ann --from 'tomorrow 9:00-12:00' --time 3h", "one time and not two"),
            ("run -n 1 --match 'arch>=8.0 arch<9.0' true", "if both must hold"),
            ("run --gpus 2 true", "`--count 2` for that many GPUs, or `--gpus device=2`"),
            ("run -n 1 --match 'memory>=40GiB arch>=7.0' true", "40GiB or arch"),
            ("reserve 0 --for @stuff --time 1h", "no group \"stuff\""),
        ] {
            is_refused(arguments, advice);
        }
    });
}

#[test]
fn the_usual_spellings_work() {
    Host::with_gpus(4).run(|sim| {
        let gpus = |flags: &str| sh(&format!("rungpuctl run {flags} -- printenv RUNGPU_ASSIGNED"));
        assert_eq!(gpus("--gpus device=2 --time 1-12:00:00"), sim.uuid(2));
        assert_eq!(gpus("--gpus 0 --time 1h30"), sim.uuid(0));
        assert_eq!(gpus("--gpus 3 --count 1 --memory 80GB"), sim.uuid(3));
        assert_eq!(gpus("-n 1 --gpus 1-3 --match 'memory >= 40 GiB or arch>=99.0'"), sim.uuid(1));
        assert_eq!(sim.bundle().gpus("1-2").output(Way::Shim, "nvidia-smi -L | grep -c ^GPU"), "2");
        sh("rungpuctl drain 0-2");
        assert_eq!(sim.states(), "drained drained drained free");
        let unused = run(&mut command("env RUNGPU_TIME=1h rungpuctl run -n 1 true"));
        assert!(unused.ok && unused.stderr.contains("give it --time instead"), "{unused:?}");
    });
}

#[test]
fn a_new_container_is_refused_for_its_spelling_and_an_existing_one_starts() {
    Host::with_gpus(4).run(|sim| {
        for (variable, advice) in [
            ("RUNGPU_TIME=120", "120m for minutes"),
            ("RUNGPU_MATCH=memory>=40GiB arch>=7.0", "40GiB or arch"),
            ("CUDA_VISIBLE_DEVICES=3", "its programs would find none"),
        ] {
            sim.bundle().count(1).env(variable).refused(Way::Shim, &[advice]);
            let existing = sim.bundle().count(1);
            existing.output(Way::Shim, "true");
            let outcome = existing.env(variable).run(Way::Shim, "true");
            assert!(outcome.ok && outcome.stderr.contains(advice), "{outcome:?}");
        }
    });
}

#[test]
fn dates_are_local_and_a_report_says_what_it_covers() {
    Host::with_gpus(1).run(|_| {
        let in_shanghai = |arguments: &str| sh(&format!("TZ=CST-8 rungpuctl {arguments}"));
        for report in ["usage", "history"] {
            let covers = "from Sun 2026-11-01 00:00 CST to Tue 2026-12-01 00:00 CST.";
            assert!(in_shanghai(&format!("{report} --month 2026-11")).ends_with(covers));
            assert!(
                in_shanghai(&format!(
                    "{report} --since 2026-11-01 --until 'Tue 2026-12-01 00:00 CST'"
                ))
                .ends_with(covers)
            );
        }
        let said = in_shanghai("reserve 0 --for ann --from 'tomorrow at 9:00' --until noon");
        assert!(said.contains("09:00 CST to ") && said.ends_with("12:00 CST."), "{said}");
        let booking = &json_of("rungpuctl status --json")["gpus"][0]["bookings"][0];
        assert_eq!(
            booking["until"].as_u64().unwrap() - booking["from"].as_u64().unwrap(),
            3 * 3600
        );
    });
}

#[test]
fn a_reservation_is_for_several_people_or_a_group() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sh("rungpuctl reserve 0 --for 'cy, dee' --time 1h; rungpuctl reserve 1 --for @staff --time 1h");
        for (owner, gpu) in [("cy", "0"), ("Dee", "0"), ("ann", "1")] {
            assert_eq!(of(sim, owner).count(1).output(Way::Shim, "gpus"), gpu);
        }
        of(sim, "bob").count(1).refused(Way::Shim, &["reserved for cy,dee", "reserved for @staff"]);
        assert!(sh("rungpuctl resume 0 --for cy").contains("stays reserved for cy,dee"));
        sh("rungpuctl resume all --for dee,cy");
        assert_eq!(sim.states(), "free reserved");
    });
}

#[test]
fn doctor_says_what_matches_nobody_and_what_is_one_gpu() {
    Host::with_gpus(8).run(|sim| {
        add_users();
        for owners in ["['ann, bob']", "['all']", "['%staff']", "['anm']"] {
            sim.config(&format!("[[quota]]\nowners = {owners}\nmax-gpus = 1"));
            let said = rungpuctl("doctor --spelling").stdout;
            assert!(said.contains("nobody"), "{owners}: {said}");
        }
        sim.config("[[quota");
        assert!(!rungpuctl("doctor --spelling").ok);
        sim.config("[allocator]\npool = 6\n[[quota]]\nowners = 'ann'\nmax-gpus = 0");
        let said = rungpuctl("doctor").stdout;
        assert!(said.contains("one GPU") && !said.contains("nobody"), "{said}");
        of(sim, "ann").count(1).refused(Way::Shim, &["the quota of ann"]);
    });
}

#[test]
fn doctor_says_that_a_relative_debug_log_is_not_written() {
    Host::with_gpus(1).run(|sim| {
        sim.config("debug-log = '~/rungpu.log'");
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, "gpus"), "0");
        let said = rungpuctl("doctor --spelling").stdout;
        assert!(said.contains("\"~/rungpu.log\" is not an absolute path"), "{said}");

        sim.config("debug-log = '/run/rungpu.log'");
        assert!(!rungpuctl("doctor --spelling").stdout.contains("debug-log"));
    });
}

#[test]
fn a_users_own_config_lifts_none_of_the_admins_rules() {
    Host::with_gpus(3).run(|sim| {
        add_users();
        sim.config("[allocator]\npool = '1-2'\n[[quota]]\nowners = ['*']\nmax-gpus = 1");
        write("/run/own.toml", "[allocator]\nscheduler = 'other'\ndefault-hold = 'monitor'");
        let line = format!("{} env RUNGPU_CONFIG=/run/own.toml rungpuctl run", by("bob"));
        run(&mut command(&format!("{line} -n 2 true"))).refusal(&["max-gpus = 1"]);
        assert_eq!(sh(&format!("{line} -n 1 printenv RUNGPU_ASSIGNED")), sim.uuid(1));
    });
}

#[test]
fn a_lease_with_a_stray_character_keeps_its_secret() {
    Host::with_gpus(1).run(|sim| {
        let (runner, key) = super::run_to_join("-n 1");
        sim.bundle().env(&format!("{key};")).refused(Way::Shim, &["RUNGPU_LEASE cannot be read"]);
        let status = sh("rungpuctl status --json");
        let secret = key.split('.').nth(1).unwrap();
        assert!(status.contains("cannot be read") && !status.contains(secret), "{status}");
        stop(runner);
    });
}

#[test]
fn a_swarm_task_is_refused_under_a_config_with_a_typo() {
    Host::with_gpus(1).run(|sim| {
        let task = || sim.bundle().env(&format!("DOCKER_RESOURCE_BIG={}", sim.uuid(0)));
        sim.config("[policy]\ndevice-variables = ['DOCKER_RESOURCE_BIG']\n[allocator]\ngrase = 1");
        task().refused(Way::Shim, &["unknown key \"grase\""]);
        sim.config("");
        write(
            "/etc/nvidia-container-runtime/config.toml",
            "swarm-resource = 'DOCKER_RESOURCE_BIG'\n[broken",
        );
        task().refused(Way::Shim, &["nvidia-container-runtime/config.toml"]);
    });
}
