//! The main job against an NVML that others wrote: the mock in NVIDIA's k8s-test-infra.
//!
//! `make test-whole-driver MOCK_NVML=DIR` runs these. DIR has the built library, and its profiles in
//! `configs/`. The kernel's side of each machine is made from the same profile.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::sim::{Gpu, Host, LIBDIR, Sim, Way, command, run, sh, write};

const PROFILE: &str = "/run/sim/profile.yaml";

fn mock_dir() -> Option<PathBuf> {
    let dir = std::env::var_os("MOCK_NVML").filter(|dir| !dir.is_empty());
    if dir.is_none() {
        let message = "MOCK_NVML is not set; see docs/testing.md";
        assert!(std::env::var_os("CI").is_none(), "{message}");
        // The test harness would swallow `eprintln!`.
        std::io::stderr().write_all(format!("\nSKIPPED: {message}\n").as_bytes()).unwrap();
    }
    dir.map(PathBuf::from)
}

fn on_profile(dir: &Path, name: &str, part: impl FnOnce(&mut Sim, Value)) {
    let text = std::fs::read_to_string(dir.join(format!("configs/mock-nvml-config-{name}.yaml")));
    let profile: Value = serde_saphyr::from_str(&text.unwrap()).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let gpus = (0..).zip(profile["devices"].as_array().unwrap()).map(|(index, device)| Gpu {
        uuid: text(&device["uuid"]),
        bus: u32::from_str_radix(text(&device["pci"]["bus_id"]).split(':').nth(1).unwrap(), 16)
            .unwrap(),
        ..Gpu::new(index, device["minor_number"].as_u64().unwrap().try_into().unwrap())
    });
    let version: &str = text(&profile["system"]["driver_version"]).leak();
    Host { gpus: gpus.collect(), ..Host::with_gpus(0).driver(version, 0) }.run(|sim| {
        let library = format!("{LIBDIR}/libnvidia-ml.so.{version}");
        std::fs::copy(dir.join("libnvidia-ml.so.1"), library).unwrap();
        write(PROFILE, profile.to_string());
        // SAFETY: in the sandbox this test is the only one, and has started no thread.
        #[allow(unsafe_code)]
        unsafe {
            std::env::set_var("MOCK_NVML_CONFIG", PROFILE)
        };
        sim.install_cuda("");
        part(sim, profile);
    });
}

fn list() -> Value {
    serde_json::from_str(&sh("rungpuctl list --json")).unwrap()
}

#[test]
#[ignore = "needs NVIDIA's mock NVML: run `make test-whole-driver`"]
fn each_profile_is_discovered_shared_out_and_passes_the_selftest() {
    let Some(dir) = mock_dir() else { return };
    for name in ["a100", "b200", "gb200", "gb300", "h100", "l40s", "t4"] {
        on_profile(&dir, name, |sim, profile| {
            let (found, defaults) = (list(), &profile["device_defaults"]);
            assert_eq!(found["gpus"].as_array().unwrap().len(), sim.host.gpus.len(), "{found:#}");
            for (gpu, real) in found["gpus"].as_array().unwrap().iter().zip(&sim.host.gpus) {
                assert_eq!(
                    (&gpu["uuid"], &gpu["minor"]),
                    (&(*real.uuid).into(), &real.minor.into())
                );
                assert_eq!(
                    (&gpu["bus_id"], &gpu["model"]),
                    (&real.bus_id().into(), &defaults["name"])
                );
                assert_eq!(gpu["memory_bytes"], defaults["memory"]["total_bytes"]);
            }
            for way in Way::BOTH {
                let named = sim.bundle().gpus(sim.uuid(1)).sleeper(way);
                let counted = sim.bundle().count(2).sleeper(way);
                let minor = sim.host.gpus[1].minor.to_string();
                assert_eq!(named.exec("gpus"), minor);
                let given = counted.exec("gpus");
                assert_eq!(given.split(',').filter(|other| *other != minor).count(), 2, "{given}");
                assert_eq!(sim.states().matches("held").count(), 3);
            }
            sh("rungpuctl doctor; rungpuctl cdi; rungpuctl status --prometheus");
            assert!(sh("rungpuctl selftest").ends_with("15 ok, 0 failed, 0 skipped"));
        });
    }
}

#[test]
#[ignore = "needs NVIDIA's mock NVML: run `make test-whole-driver`"]
fn a_gpu_that_the_mock_loses_is_lost_and_shifts_no_index() {
    let Some(dir) = mock_dir() else { return };
    on_profile(&dir, "t4", |sim, mut profile| {
        // With 1 it still describes the GPU, and fails only when asked for its memory.
        for after_calls in [0, 1] {
            profile["devices"][1]["failure"] =
                serde_json::json!({"mode": "lost", "after_calls": after_calls});
            write(PROFILE, profile.to_string());
            assert_eq!(list()["lost_gpus"][0]["uuid"], sim.uuid(1), "after {after_calls} calls");
            assert_eq!(sim.bundle().gpus("2").output(Way::Shim, "gpus"), "2");
            assert_eq!(sim.bundle().count(3).output(Way::Shim, "gpus"), "0,2,3");
            assert!(!run(&mut command("rungpuctl doctor")).ok);
        }
    });
}
