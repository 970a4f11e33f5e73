//! `list`, `explain`, `doctor`, `report`, `selftest` and `cdi`.

use serde_json::Value;

use super::{BOTH_VENDORS, assert_has, column, json_of, rungpuctl, with_cdi};
use crate::sim::{Host, Sim, Way, sh, write};

/// A `rocminfo` that lists a processor and these GPUs.
fn install_rocminfo(uuids: &[&str]) {
    let agents =
        String::from_iter(["CPU-XX"].iter().chain(uuids).map(|it| format!("  Uuid:    {it}   \n")));
    write("/usr/local/bin/rocminfo", format!("#!/bin/sh\necho '{agents}'\n"));
    sh("chmod 755 /usr/local/bin/rocminfo");
}

fn states_of_selftest() -> String {
    let report: Value = serde_json::from_str(&rungpuctl("selftest --json").stdout).unwrap();
    let steps = report["steps"].as_array().unwrap().iter();
    steps.map(|step| format!("{}: {}, ", step["name"], step["state"]).replace('"', "")).collect()
}

fn uuids(sim: &Sim) -> Vec<String> {
    sim.amd_gpus().into_iter().map(|gpu| gpu.uuid).collect()
}

#[test]
fn list_explain_doctor_and_report_describe_the_host() {
    Host::with_amd(2).run(|sim| {
        let uuids = uuids(sim);
        let gpu = &json_of("list")["gpus"][0];
        let fields = ["vendor", "model", "arch", "device", "bus_id", "uuid"]
            .map(|key| gpu[key].as_str().unwrap());
        assert_eq!(
            fields,
            [
                "amd",
                "AMD Instinct MI210",
                "gfx90a",
                "/dev/dri/renderD129",
                "0000:44:00.0",
                &uuids[0]
            ]
        );
        assert_eq!(gpu["memory_bytes"], 64u64 << 30);

        let explained = json_of("explain -e AMD_VISIBLE_DEVICES=1");
        assert_eq!(explained["vendor"], "amd");
        let paths = "/dev/kfd /dev/dri/card1 /dev/dri/renderD128 /dev/.rungpu /dev/.rungpu/.served";
        assert_eq!(column(&explained["steps"], "path"), paths);
        assert!(!sh("rungpuctl explain -e RUNGPU_COUNT=1").contains("cuda"));

        assert_has(&rungpuctl("doctor").success(), &["amdgpu 6.10.5", "2 of AMD's answer"]);
        sim.config(&format!("[allocator]\npool = ['{}']", uuids[0]));
        let report = sh("rungpuctl warm; rungpuctl report");
        assert_has(&report, &["module   6.10.5", "AMD Instinct MI210", "/dev/kfd"]);
        assert!(!report.contains(&uuids[0][4..]), "{report}");
    });
}

#[test]
fn the_selftest_checks_isolation_and_asks_rocminfo() {
    Host::with_amd(2).run(|sim| {
        assert_eq!(
            states_of_selftest(),
            "discovery: ok, host rocminfo: skipped, containers: ok, shim start: ok, shim nodes: ok, \
             shim isolation: ok, hook start: ok, hook nodes: ok, hook isolation: ok, two counts: ok, "
        );
        let uuids = uuids(sim);
        install_rocminfo(&[&uuids[1], &uuids[0]]);
        assert_has(&states_of_selftest(), &["host rocminfo: ok"]);
        install_rocminfo(&[&uuids[1], "GPU-XX"]);
        assert_has(&states_of_selftest(), &["host rocminfo: failed"]);
    });
    Host::with_gpus(1).and_amd(1).run(|sim| {
        sim.config(BOTH_VENDORS);
        assert_has(&states_of_selftest(), &["shim isolation: ok", "amd hook isolation: ok"]);
    });
}

#[test]
fn a_cdi_device_takes_a_lease_and_a_count_chooses_among_its_gpus() {
    Host::with_gpus(1).and_amd(2).run(|sim| {
        sim.config(BOTH_VENDORS);
        sh("rungpuctl cdi --vendor amd --output /etc/cdi/rungpu-amd.json");
        let read =
            || -> Value { serde_json::from_str(&sh("cat /etc/cdi/rungpu-amd.json")).unwrap() };
        let spec = read();
        assert_eq!(spec["kind"], "amd.com/gpu");
        let uuids = uuids(sim);
        assert_eq!(column(&spec["devices"], "name"), format!("0 {} 1 {} all", uuids[0], uuids[1]));
        assert_eq!(column(&spec["containerEdits"]["deviceNodes"], "path"), "/dev/kfd");

        let first = with_cdi(sim.bundle().gpus("all"), &[130]).sleeper(Way::Plain);
        assert_eq!((first.exec("gpus"), sim.states()), ("130".into(), "free held free".into()));
        for way in [Way::Plain, Way::Shim] {
            let bundle = with_cdi(sim.bundle().count(1), &[129, 130]);
            assert_eq!(bundle.output(way, "gpus; ls /dev/dri"), "129\ncard2\nrenderD129");
        }

        drop(first);
        sim.change(|host| drop(host.amd.pop()));
        assert_has(
            &rungpuctl("doctor").stdout,
            &["is stale", "rungpuctl cdi --vendor amd --output"],
        );
        sh("rungpuctl warm");
        assert_eq!(column(&read()["devices"], "name"), format!("0 {} all", uuids[1]));
    });
}
