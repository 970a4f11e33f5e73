//! What is known of the host is kept between starts, and is never wrong.

use std::time::Duration;

use crate::sim::{Bundle, Health, Host, LIBDIR, Library, Sim, Way, as_user, majors, sh, write};

const CACHE: &str = "/run/rungpu/host";

/// Runs `part` for each way in, on a host of its own whose cache is warm. It is given the function
/// that runs a script in a container by that way.
fn with_warm_cache(host: Host, part: impl Fn(&mut Sim, &dyn Fn(&Bundle, &str) -> String)) {
    for way in Way::BOTH {
        host.clone().run(|sim| {
            for _ in 0..2 {
                assert_eq!(sim.bundle().gpus("0").output(way, "gpus"), "0");
            }
            assert_eq!(sim.nvml_loads(), 1);
            part(sim, &|bundle, script| bundle.output(way, script));
        });
    }
}

fn swap_minors(sim: &mut Sim) {
    sim.change(|host| (host.gpus[0].minor, host.gpus[1].minor) = (1, 0));
}

#[test]
fn thirty_two_cold_starts_load_nvml_once_and_a_warm_one_not_at_all() {
    Host { nvml_delay: Duration::from_secs(2), ..Host::with_gpus(2) }.run(|sim| {
        let ways = Way::BOTH.repeat(16).into_iter();
        let starts = Vec::from_iter(ways.map(|way| sim.bundle().gpus("1").run_command(way, ":")));
        let children = Vec::from_iter(starts.into_iter().map(|mut start| start.spawn().unwrap()));
        children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
        assert_eq!(sim.bundle().gpus("all").output(Way::Shim, "gpus"), "0,1");
        assert_eq!(sim.bundle().gpus("0,1").output(Way::Hook, "gpus"), "0,1");
        assert_eq!(sim.nvml_loads(), 1);
    });
}

#[test]
fn an_upgrade_a_downgrade_and_a_further_library() {
    with_warm_cache(Host::with_gpus(1), |sim, output| {
        let (bundle, load) =
            (sim.bundle().gpus("0"), "probe load libcuda.so.1 libnvidia-nscq.so.2");
        Library::new("libnvidia-nscq.so.2", "added")
            .install(format!("{LIBDIR}/libnvidia-nscq.so.550.54.14"));
        assert_eq!(output(&bundle, load), "libcuda 550.54.14\nadded");
        for version in ["570.86.10", "535.54.03"] {
            sim.replace_driver_files(version);
            sim.change(|host| host.version = Some(version));
            assert_eq!(output(&bundle, load), format!("libcuda {version}\nunloadable"));
        }
    });
}

#[test]
fn a_reloaded_module_that_numbers_the_gpus_anew() {
    with_warm_cache(Host::with_gpus(2), |sim, output| {
        sh("rmdir /sys/module/nvidia");
        swap_minors(sim);
        assert_eq!(output(&sim.bundle().gpus("0"), "gpus"), "1");
    });
}

#[test]
fn a_changed_major() {
    with_warm_cache(Host::with_gpus(1), |sim, output| {
        let (old, new) = (majors::NVIDIA, majors::OTHER);
        sh(&format!("sed 's/^{old} /{new} /' /proc/devices >/run/new"));
        sh("cat /run/new >/run/sim/devices");
        let script = format!("probe open /dev/nvidia0; probe gpus {old}; probe gpus {new}");
        assert_eq!(output(&sim.bundle().gpus("0"), &script), "allowed\nnone\n0");
    });
}

#[test]
fn a_gpu_that_is_divided_and_then_divided_differently() {
    with_warm_cache(Host::with_gpus(1), |sim, output| {
        for profile in ["3g.40gb", "1g.10gb"] {
            sim.change(|host| host.gpus[0].migs = Some(vec![profile]));
            let bundle = sim.bundle().count(1).env(&format!("RUNGPU_MATCH=profile={profile}"));
            assert_eq!(output(&bundle, "ls /dev/nvidia-caps | wc -l"), "2");
        }
    });
}

#[test]
fn a_gpu_that_is_lost_and_comes_back() {
    with_warm_cache(Host::with_gpus(2), |sim, output| {
        for (health, left) in [(Health::OffTheBus, "1"), (Health::Sound, "0,1")] {
            sim.change(|host| host.gpus[0].health = health);
            assert_eq!(output(&sim.bundle().gpus("all"), "gpus"), left);
        }
    });
}

#[test]
fn what_only_root_has_seen_reaches_a_users_own_cache() {
    Host::with_gpus(3).run(|sim| {
        sh("echo rungpu:x:2999: >>/etc/group; rungpuctl status");
        let user = as_user(1000, Some(2999));
        let granted = || sh(&format!("{user} rungpuctl run -n 1 printenv RUNGPU_ASSIGNED"));
        assert_eq!(granted(), sim.uuid(0));

        sh("rungpuctl status");
        let loads = sim.nvml_loads();
        assert_eq!(granted(), sim.uuid(0));
        assert_eq!(sim.nvml_loads(), loads, "root saw nothing new, so the cache still serves");

        sim.change(|host| host.gpus[0].health = Health::SilentlyLost);
        sh("rungpuctl status");
        assert_eq!(granted(), sim.uuid(1));

        sim.change(|host| host.gpus[1].migs = Some(Vec::new()));
        sh("rungpuctl status");
        assert_eq!(granted(), sim.uuid(2));
    });
}

#[test]
fn a_changed_config() {
    with_warm_cache(Host::with_gpus(1), |sim, output| {
        write("/run/elsewhere/extra", "added");
        sim.config("[files]\nadd = ['/run/elsewhere/extra']");
        assert_eq!(output(&sim.bundle().gpus("0"), "cat /run/elsewhere/extra"), "added");

        let libcuda = format!("{LIBDIR}/libcuda.so.550.54.14");
        Library::new("libcuda.so.1", "another root's").install(format!("/run/elsewhere{libcuda}"));
        sh(&format!("cp {LIBDIR}/libnvidia-ml.so.550.54.14 /run/elsewhere{LIBDIR}"));
        sim.config("driver-root = '/run/elsewhere'");
        assert_eq!(output(&sim.bundle().gpus("0"), "probe load libcuda.so.1"), "another root's");
    });
}

#[test]
fn a_damaged_file_even_if_it_is_still_json() {
    with_warm_cache(Host::with_gpus(2), |sim, output| {
        let one_digit = r#"sed -i 's/"minor":0/"minor":1/'"#;
        for (loads, damage) in (2..).zip([one_digit, "truncate -s 100", "truncate -s 0", "shred"]) {
            sh(&format!("{damage} {CACHE}"));
            assert_eq!(output(&sim.bundle().gpus("0"), "gpus"), "0", "{damage}");
            assert_eq!(sim.nvml_loads(), loads, "{damage}");
        }
    });
}

#[test]
fn root_does_not_trust_a_cache_that_another_user_can_write() {
    with_warm_cache(Host::with_gpus(2), |sim, output| {
        // Without a reload this leaves no trace, so only a start that asks NVML can know of it.
        swap_minors(sim);
        assert_eq!(output(&sim.bundle().gpus("0"), "gpus"), "0");
        sh("chown 1000 /run/rungpu");
        assert_eq!(output(&sim.bundle().gpus("0"), "gpus"), "1");
    });
}
