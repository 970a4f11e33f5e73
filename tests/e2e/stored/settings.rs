//! What an admin has set up: the config, the engines, and drains, reservations and bookings.

use std::fs;

use serde_json::Value;

use super::{HOUR, json_of, leases, rows, since};
use crate::sim::{Bundle, Sim, VERSION, Way, people, sh};

fn of(sim: &Sim, owner: &str) -> Bundle {
    sim.bundle().env(&format!("RUNGPU_OWNER={owner}")).env("RUNGPU_WAIT=0")
}

#[test]
fn the_shipped_config_with_each_key_set_still_gives_the_defaults() {
    since("d7a9cc6", "config", |sim, sample| {
        let bundle = sim.bundle().gpus("1").capabilities("all");
        let explain = format!("explain {}", bundle.dir.display());
        let by_default = json_of(&explain);
        sim.config(&sample.text("config.toml"));
        assert_eq!(json_of(&explain), by_default);
        sh("rungpuctl doctor --spelling");

        let container = bundle.sleeper(Way::Shim);
        assert_eq!(
            container.exec("echo $(gpus; probe load libcuda.so.1)"),
            format!("3 libcuda {VERSION}")
        );
        assert_eq!(leases(sim, "hold owner time_limit_seconds"), ["shared unknown -"]);
        assert_eq!(sim.bundle().count(3).output(Way::Shim, "gpus"), "0,1,2");
    });
}

#[test]
fn a_labs_config_keeps_its_rules() {
    since("15791fb", "config", |sim, sample| {
        people::add();
        sh("sed -i '/^staff:/d' /etc/group; echo staff:x:2998:ann >>/etc/group");
        sim.config(&sample.text("lab.toml"));
        sh("rungpuctl doctor --spelling");
        sim.bundle().gpus("0").refused(Way::Shim, &["RUNGPU_OWNER"]);
        of(sim, "bob").count(3).refused(Way::Shim, &["max-gpus = 2"]);
        // The later file has `image-count = 0` beside `default-count = 1`.
        let by_default = if sample.release == "15791fb" { "1" } else { "none" };

        let _staff = of(sim, "ann").gpus("0,1,2").sleeper(Way::Shim);
        assert_eq!(of(sim, "bob").gpus("all").output(Way::Shim, "gpus"), by_default);
        let _other = of(sim, "bob").count(1).sleeper(Way::Shim);
        assert_eq!(
            leases(sim, "owner hold uuids time_limit_seconds idle_limit_seconds"),
            [
                format!("ann exclusive 0,1,2 {} {}", 7 * 24 * HOUR, 12 * HOUR),
                format!("bob exclusive 3 {} {}", 72 * HOUR, 2 * HOUR)
            ]
        );
    });
}

#[test]
fn unregister_puts_back_what_register_had_noted() {
    since("d7a9cc6", "register", |sim, sample| {
        sample.plant_as_it_is();
        // The link that the engines call says which runtime is beneath the shim.
        let shim = sample.json("daemon.json")["runtimes"]["rungpu"]["path"].clone();
        let version = sh(&format!("{} --version", shim.as_str().unwrap()));
        assert!(version.contains("crun version"), "{version}");
        assert_eq!(sim.states(), "free free free free");

        for (engine, path) in [
            ("docker", "/etc/docker/daemon.json"),
            ("containerd", "/etc/containerd/config.toml"),
            ("podman", "/etc/containers/containers.conf"),
        ] {
            sh(&format!("rungpuctl unregister {engine}"));
            assert_eq!(fs::read_to_string(path).unwrap(), sample.text(&format!("{path}.before")));
        }
        sh("rungpuctl unregister crio");
        assert!(!fs::exists("/etc/crio/crio.conf.d/99-rungpu.conf").unwrap());
    });
}

/// From now until a date, to the nearest.
fn hours_until(date: &Value) -> u64 {
    (date.as_u64().unwrap() + HOUR / 2 - sh("date +%s").parse::<u64>().unwrap()) / HOUR
}

#[test]
fn drains_and_reservations_stay_in_force() {
    since("15791fb", "restrictions", |sim, sample| {
        let _planted = sample.plant(sim);
        for _before_and_after_today_has_written_them in 0..2 {
            assert_eq!(sim.states(), "drained reserved free free");
            assert_eq!(hours_until(&sim.status()["gpus"][1]["reserved"]["until"]), 48);
            of(sim, "ann").gpus("0").refused(Way::Shim, &["the fan is broken"]);
            of(sim, "bob").gpus("1").refused(Way::Shim, &["reserved for ann"]);
            assert_eq!(of(sim, "ann").count(1).output(Way::Shim, "gpus"), "3");
            sh("rungpuctl drain 3; rungpuctl resume 3");
        }
        sh("rungpuctl resume 0,1");
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
fn a_booking_keeps_its_slot() {
    since("e169e71", "restrictions", |sim, sample| {
        let _planted = sample.plant(sim);
        let bookings = sim.status()["gpus"][2]["bookings"].clone();
        assert_eq!(rows(sim, &bookings, "owner reason"), ["bob a deadline"]);
        assert_eq!(["from", "until"].map(|key| hours_until(&bookings[0][key])), [72, 96]);
        let for_days = |days| of(sim, "cy").gpus("2").env(&format!("RUNGPU_TIME={days}d"));
        assert_eq!(for_days(2).output(Way::Shim, "gpus"), "0");
        for_days(4).refused(Way::Shim, &["bob"]);
    });
}
