//! A container that calls itself a monitor gets past every rule, and so nothing to compute with.

use super::of;
use crate::sim::{Bundle, Host, Way, sh};

fn monitor(bundle: Bundle) -> Bundle {
    bundle.env("RUNGPU_HOLD=monitor")
}

#[test]
fn a_monitor_computes_only_if_somebody_other_than_its_image_vouches_for_it() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let _job = of(sim, "ann").count(2).sleeper(Way::Shim);
        let all = || sim.bundle().gpus("all").capabilities("all");
        let computes = |bundle: Bundle, way| {
            let seen = bundle.output(way, "gpus; find /dev/nvidia-uvm /usr /lib* -name nvidia-uvm -o -name 'libcuda.so.1' 2>&- || true");
            assert!(seen.starts_with("0,1"), "{seen}");
            seen != "0,1"
        };
        for way in [Way::Shim, Way::Hook] {
            assert!(!computes(monitor(all()), way));
            assert!(computes(monitor(all()).privileged(), way));
        }
        sim.config("[allocator]\ndefault-hold = 'monitor'");
        assert!(computes(all(), Way::Shim));

        sim.config(&sh("cat configs/lab.toml"));
        assert_eq!(monitor(sim.bundle().gpus("all")).output(Way::Shim, "nvidia-smi -L | grep -c ^GPU"), "2");
    });
}

#[test]
fn on_amd_it_lacks_kfd_and_starts_under_the_labs_config() {
    Host::with_amd(3).run(|sim| {
        sim.config(&sh("cat configs/lab.toml"));
        let look = "gpus; probe open /dev/kfd";
        let by_name = || monitor(sim.bundle().amd("all"));
        assert_eq!(by_name().output(Way::Shim, look), "128,129,130\nmissing");
        assert_eq!(
            by_name().privileged().env("RUNGPU_OWNER=root").output(Way::Shim, look),
            "128,129,130\nallowed"
        );
        let dashboard = by_name().sleeper(Way::Shim);
        sh(&format!("rungpuctl detach {} 0", dashboard.id()));
        assert_eq!(dashboard.exec(look), "128,129\nmissing");
        let by_cdi = crate::amd::with_cdi(monitor(sim.bundle()), &[128, 129, 130]);
        assert_eq!(by_cdi.output(Way::Plain, look), "128,129,130\nmissing");
    });
}
