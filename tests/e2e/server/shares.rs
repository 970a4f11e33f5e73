//! Shares of one GPU.

use super::{of, set_use};
use crate::sim::{Cgroups, Host, Way, sh};

#[test]
fn shares_are_packed_never_overbooked_and_keep_other_holders_out() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let share = |size: &str| of(sim, "ann").env(&format!("RUNGPU_MEMORY={size}"));
        let held = ["50GiB", "60 gb"].map(|size| share(size).sleeper(Way::Shim));
        assert_eq!(held.each_ref().map(|container| container.exec("gpus")), ["0", "1"]);
        assert!(sim.column("leases", "record").contains(".shared.0"));
        for way in Way::BOTH {
            assert_eq!(share("20G").output(way, "gpus"), "1");
            assert_eq!(share("20481MiB").output(way, "gpus"), "0");
            assert_eq!(share("1.5GiB").count(2).output(way, "gpus"), "0,1");
            assert_eq!(share("1GiB").gpus("0").output(way, "gpus"), "0");
            share("31GiB").refused(way, &["31744 MiB on 1 GPU requested, 0 free"]);
            share("81GiB").refused(way, &["the size of the share"]);
            of(sim, "bob").gpus("0").refused(way, &["0 is held by c0 of ann"]);
            assert_eq!(
                of(sim, "bob").gpus("0").env("RUNGPU_HOLD=monitor").output(way, "gpus"),
                "0"
            );
        }
        assert_eq!(sim.status()["owners"][0]["gpus"], 1.375);

        set_use(sim, 0, 97, 60_000);
        let pid = held[0].pid().try_into().unwrap();
        sim.change(|host| host.gpus[0].process = Some(pid));
        let status = sh("rungpuctl status");
        assert!(
            status.contains("97%")
                && status.contains("c0 uses 60000 MiB, which is above its share of 51200 MiB"),
            "{status}"
        );
    });
}

#[test]
fn a_driver_that_can_caps_the_containers_cgroup() {
    Host::with_minors(&[0, 1]).driver("615.10.01", 13040).cgroups(Cgroups::V2).run(|sim| {
        for way in Way::BOTH {
            for (bundle, limits) in [
                (sim.bundle().env("RUNGPU_MEMORY=2GiB"), "0 0 2048"),
                (
                    sim.bundle()
                        .gpus("1")
                        .env("NVIDIA_GPU_MEMORY_LIMIT=512")
                        .env("NVIDIA_GPU_MEMORY_REQUEST=256"),
                    "1 256 512",
                ),
            ] {
                let container = bundle.sleeper(way);
                let cgroup = sh(&format!("sed -n s/^0:://p /proc/{}/cgroup", container.pid()));
                assert_eq!(
                    sh("cat /run/sim/memory-limits; rm /run/sim/memory-limits"),
                    format!("{limits} /sys/fs/cgroup{cgroup}")
                );
            }
        }
    });
}

#[test]
fn with_another_driver_nvidias_limit_gets_a_warning_and_a_share_loads_no_nvml() {
    Host::with_gpus(1).run(|sim| {
        let outcome =
            sim.bundle().gpus("0").env("NVIDIA_GPU_MEMORY_LIMIT=512").run(Way::Shim, "true");
        assert!(
            outcome.ok && outcome.stderr.contains("NVIDIA_GPU_MEMORY_LIMIT has no effect"),
            "{outcome:?}"
        );
        sim.config("[allocator]\navoid-busy = false");
        let loads = sim.nvml_loads();
        sim.bundle().env("RUNGPU_MEMORY=2GiB").output(Way::Shim, "true");
        assert_eq!(sim.nvml_loads(), loads);
    });
}
