//! `evict`, `enforce`, and records that lie.

use super::{add_users, by, endings, job, of, set_use};
use crate::sim::{Cgroups, Host, Way, command, finish, run, sh, wait_until, write};

#[test]
fn evict_asks_first_then_kills_and_returns_when_the_gpus_are_free() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_gpus(2).cgroups(cgroups).run(|sim| {
            add_users();
            sim.config("[allocator]\ngrace = 1");
            let script =
                "trap 'touch /asked' TERM; sleep 600 & touch /ready; while :; do sleep 0.1; done";
            let bundle = of(sim, "bob").count(1).sharing_pids();
            let _stubborn = bundle.start(Way::Shim, script).unwrap();
            wait_until("it is ready", || bundle.path("/ready").exists());
            let anns = job(sim, "leases", "ann", "train", "-n 1 sleep 600");
            for name in ["train", &bundle.id] {
                run(&mut command(&format!("{} rungpuctl evict {name}", by("bob"))))
                    .refusal(&["only root can evict it"]);
            }
            assert!(sh("rungpuctl evict --dry-run train").starts_with("Would end train of ann"));
            assert_eq!(sim.states(), "held held");
            sh(&format!("{} rungpuctl evict train; rungpuctl evict {}", by("ann"), bundle.id));
            assert_eq!((sim.states(), bundle.path("/asked").exists()), ("free free".into(), true));
            assert!(!finish(anns).ok);
            assert_eq!(
                endings(),
                ["ann train evicted".into(), format!("bob {} evicted", bundle.id)]
            );
        });
    }
}

#[test]
fn enforce_ends_what_is_past_its_time_and_loads_no_nvml_for_that() {
    Host::with_gpus(3).run(|sim| {
        sim.config(
            "[allocator]\ngrace = 0\nwarn-before = 0\n[[quota]]\nowners = ['bob']\nmax-time = '1s'",
        );
        let _held = [of(sim, "ann").env("RUNGPU_TIME=1s"), of(sim, "bob"), of(sim, "cy")]
            .map(|bundle| bundle.count(1).sleeper(Way::Shim));
        // Nobody uses CUDA, so there is no outside process to look for either.
        crate::sim::write("/sys/module/nvidia_uvm/refcnt", "0\n");
        let loads = sim.nvml_loads();
        wait_until("both are due", || sh("rungpuctl enforce --dry-run").lines().count() == 2);
        assert!(sh("rungpuctl enforce").contains("Ending c1 of bob: it has run for"));
        assert_eq!(sim.nvml_loads(), loads);
        assert_eq!(sim.states(), "free free held");
        assert_eq!(endings(), ["ann c0 max-time", "bob c1 max-time"]);
    });
}

#[test]
fn only_a_gpu_that_is_known_to_be_idle_ends_its_job() {
    Host::with_gpus(3).run(|sim| {
        sim.config(
            "[allocator]\ngrace = 0\nwarn-before = 0\n[[quota]]\nowners = ['*']\nmax-idle = '2s'",
        );
        let _held = ["0", "1", "2"].map(|gpu| of(sim, "ann").gpus(gpu).sleeper(Way::Shim));
        set_use(sim, 0, 0, 9000);
        set_use(sim, 1, 80, 9000);
        assert_eq!(sh("rungpuctl enforce"), "");
        wait_until("it has been idle", || {
            sim.status()["gpus"][0]["holders"][0]["idle_seconds"].as_u64() >= Some(2)
        });
        sim.replace_driver_files("570.86.10");
        assert_eq!(sh("rungpuctl enforce"), "");
        sim.replace_driver_files("550.54.14");
        wait_until("it is ended", || sh("rungpuctl enforce").contains("max-idle is 2s"));
        assert_eq!(
            (sim.states(), endings()),
            ("free held held".into(), vec!["ann c0 max-idle".into()])
        );
    });
}

#[test]
fn a_forged_record_ends_nobody_elses_process_and_charges_nobody_else() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sim.config("[allocator]\ngrace = 0\n[[quota]]\nowners = ['*']\nmax-gpus = 2");
        let victim = of(sim, "ann").count(1).sleeper(Way::Shim);
        let real = sim.column("leases", "record");
        // It has the victim's process, cgroup and owner, claims to be of its job, and is long overdue.
        let mut forged: serde_json::Value = serde_json::from_str(&sh(&format!("cat {real}"))).unwrap();
        let token = &real.rsplit('/').next().unwrap()[..32];
        (forged["label"], forged["since"], forged["units"][0]["minor"]) = ("forged".into(), 1.into(), 9.into());
        (forged["terms"]["time"], forged["job"], forged["role"]) = (1.into(), token.into(), "joined".into());
        forged["terms"]["began"]["secs"] = 0.into();
        write("/run/forged", forged.to_string());
        let name = format!("{}00000000.held-0.exclusive.9", &token[..24]);
        sh(&format!("{} sh -c 'cp /run/forged /run/rungpu/leases/{name}; cp /run/forged /run/rungpu/ended/{name}'", by("bob")));

        assert_eq!(sim.column("leases", "owner"), "bob ann");
        assert_eq!(of(sim, "ann").count(1).output(Way::Shim, "gpus"), "1");
        for line in ["rungpuctl enforce", "rungpuctl evict forged"] {
            let outcome = run(&mut command(line));
            assert!(!outcome.ok && outcome.stderr.contains("forged has not ended"), "{outcome:?}");
        }
        assert_eq!(victim.exec("gpus"), "0");
        let usage = super::json_of("rungpuctl usage --json --owner ann");
        assert!(usage["owners"][0]["gpu_hours"].as_f64().unwrap() < 1.0, "{usage}");
    });
}

#[test]
fn the_timer_ends_a_job_under_real_systemd() {
    Host::with_gpus(1).cgroups(Cgroups::Systemd).run(|sim| {
        sim.config("[allocator]\ngrace = 0");
        // This systemd has none of the targets that ordinary units depend on.
        sh("for unit in packaging/systemd/rungpu-enforce.*; do
                sed 's|/usr/bin/|/usr/local/bin/|; s|^\\[Unit]|&\\nDefaultDependencies=no|; s|=10s|=1s|; s|=1min|=1s|' $unit \\
                    >/run/systemd/system/${unit##*/}
            done; systemctl daemon-reload; systemctl start rungpu-enforce.timer");
        let _job = of(sim, "ann").count(1).env("RUNGPU_TIME=3s").sleeper(Way::Shim);
        wait_until("the timer has ended it", || sh("grep -c max-time /var/lib/rungpu/history || true") == "1");
        assert_eq!(sim.states(), "free");
    });
}
