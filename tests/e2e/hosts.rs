//! Hosts of every shape, and in every state of repair.

use std::time::Duration;

use libc::{SYS_fsopen, SYS_mount_setattr, SYS_move_mount, SYS_open_tree, SYS_openat2};

use crate::sim::{
    Cgroups, Health, Host, LIBDIR, Layout, Way, as_user, majors, sh, without_calls, write,
};

const WORKS: &str = "probe open /dev/nvidia0; probe load libcuda.so.1; nvidia-smi | wc -l";
const WORKED: &str = "allowed\nlibcuda 550.54.14\n2";

#[test]
fn a_driver_container_brings_its_own_dev() {
    Host::with_gpus(1).layout(Layout::Container).run(|sim| {
        sim.config("driver-root = '/run/nvidia/driver'");
        sh("mkdir /run/nvidia/driver/dev; mv /dev/nvidia* /run/nvidia/driver/dev");
        for way in Way::BOTH {
            assert_eq!(sim.bundle().gpus("0").output(way, WORKS), WORKED);
            assert_eq!(
                sim.bundle().gpus("0").user_namespace(0, 100_000, 65536).output(way, WORKS),
                WORKED
            );
        }
        assert_eq!(sh("echo /dev/nvidia*"), "/dev/nvidia*");
    });
}

#[test]
fn a_half_upgraded_driver_is_named_with_both_versions() {
    Host::with_gpus(1).run(|sim| {
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, WORKS), WORKED);
        sh(&format!("cd {LIBDIR}; mv libcuda.so.550.54.14 libcuda.so.550.90.07"));
        sim.bundle().gpus("0").refused(Way::Shim, &["version 550.54.14, but libcuda is 550.90.07"]);
        sim.replace_driver_files("550.90.07");
        for way in Way::BOTH {
            sim.bundle()
                .gpus("0")
                .refused(way, &["550.54.14", "550.90.07", "reboot, or reload the module"]);
            assert_eq!(sim.bundle().output(way, "gpus"), "none");
        }
    });
}

#[test]
fn a_gpu_that_fell_off_the_bus_leaves_the_others_working() {
    Host::with_gpus(8).run(|sim| {
        assert_eq!(sim.bundle().gpus("3").output(Way::Shim, "gpus"), "3");
        sim.change(|host| host.gpus[3].health = Health::OffTheBus);
        for way in Way::BOTH {
            for name in ["3", sim.uuid(3), "0000:26:00.0"] {
                sim.bundle().gpus(name).refused(way, &["which is lost", "fell off the bus"]);
            }
            assert_eq!(sim.bundle().gpus("4").output(way, "gpus"), "4");
            assert_eq!(sim.bundle().gpus("all").output(way, "gpus"), "0,1,2,4,5,6,7");
            assert_eq!(sim.bundle().gpus("2,3,4").count(2).output(way, "gpus"), "2,4");
            sim.bundle().count(8).refused(way, &["this host has 7, and 1 lost"]);
        }
        assert!(sh("rungpuctl list").contains("\nGPU 3 is lost: "));
    });
}

#[test]
fn nvml_may_be_slow_but_not_hang() {
    Host { nvml_delay: Duration::from_secs(3000), ..Host::with_gpus(1) }.run(|sim| {
        sim.config("nvml-timeout = '500ms'");
        for way in Way::BOTH {
            sim.bundle()
                .gpus("0")
                .refused(way, &["NVML did not answer within 500ms", "persistence mode"]);
        }
        sim.config("");
        sim.change(|host| host.nvml_delay = Duration::from_secs(2));
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, WORKS), WORKED);
    });
}

/// As just after boot: nvidia-uvm is not loaded, and nothing has made the nodes.
fn unload_uvm(major_when_loaded: u32) {
    sh("rm /dev/nvidia*; grep -v uvm /run/sim/devices >/run/less; cat /run/less >/run/sim/devices");
    let load = format!("sed '1a {major_when_loaded} nvidia-uvm' /run/less >/run/sim/devices");
    write("/run/sim/modules/nvidia-uvm", load);
}

#[test]
fn missing_modules_and_nodes_are_loaded_and_made() {
    Host::with_gpus(1).run(|sim| {
        for way in Way::BOTH {
            unload_uvm(majors::UVM);
            sh("mv /proc/driver/nvidia /proc/driver/unloaded");
            write("/run/sim/modules/nvidia", "mv /proc/driver/unloaded /proc/driver/nvidia");
            let seen =
                sim.bundle().gpus("0").output(way, &format!("{WORKS}; probe open /dev/nvidia-uvm"));
            assert_eq!(seen, format!("{WORKED}\nallowed"));
            assert_eq!(
                sh("stat -c %a /dev/nvidia0 /dev/nvidiactl /dev/nvidia-uvm /dev/nvidia-uvm-tools \
                    | uniq"),
                "666"
            );
        }
    });
}

#[test]
fn who_may_not_load_a_module_is_told_the_command() {
    Host::with_gpus(1).run(|sim| {
        unload_uvm(majors::UVM);
        sim.bundle()
            .gpus("0")
            .rootless(1000, 0)
            .refused(Way::Shim, &["/dev/nvidiactl is missing", "`nvidia-modprobe -c 255`"]);
        sim.bundle().gpus("0").capabilities("utility").output(Way::Shim, "true");
        for way in Way::BOTH {
            sim.bundle()
                .gpus("0")
                .rootless(1000, 0)
                .refused(way, &["nvidia-uvm", "`nvidia-modprobe -u -c 0`"]);
        }
        sim.config("load-modules = false");
        sim.bundle().gpus("0").refused(Way::Shim, &["load-modules is off"]);
    });
}

#[test]
fn a_module_that_came_back_with_another_major_is_followed() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        let script = format!(
            "probe open /dev/nvidia-uvm; probe gpus {}; probe gpus {}",
            majors::UVM,
            majors::OTHER
        );
        assert_eq!(bundle.output(Way::Shim, &script), "allowed\n0,1\nnone");
        sh(&format!(
            "sed 's/^{} /{} /' /proc/devices >/run/new; cat /run/new >/run/sim/devices",
            majors::UVM,
            majors::OTHER
        ));
        assert_eq!(bundle.output(Way::Shim, &script), "allowed\nnone\n0,1");
    });
}

#[test]
fn in_a_user_namespace_what_we_create_is_the_containers_own() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_gpus(2).cgroups(cgroups).run(|sim| {
            for way in Way::ALL {
                let bundle = sim
                    .bundle()
                    .gpus("0")
                    .user_namespace(0, 100_000, 65536)
                    .bind("/dev/nvidia1", "/other");
                let seen = bundle.output(
                    way,
                    &format!("{WORKS}; probe open /other; ldconfig; stat -c %u /usr/lib/rungpu"),
                );
                assert_eq!(seen, format!("{WORKED}\ndenied\n0"), "{way:?}");
                assert_eq!(sh(&format!("find {} ! -user 100000", bundle.rootfs.display())), "");
            }
        });
    }
}

#[test]
fn rootless_and_rootful_containers_work_with_one_config() {
    Host::with_gpus(1).run(|sim| {
        let _rootful = sim.bundle().gpus("0").sleeper(Way::Shim);
        for way in Way::ALL {
            assert_eq!(
                sim.bundle().gpus("0").rootless(1000, 0).output(way, WORKS),
                WORKED,
                "{way:?}"
            );
        }
        // As with Podman's keep-id: the engine is root in a user namespace, and the container has
        // the caller as 1000. Here it has no root at all, which only crun allows.
        sim.config("runtimes = ['crun']");
        let engine = format!("{} unshare --user --map-root-user --mount", as_user(1000, None));
        for way in Way::BOTH {
            let bundle =
                sim.bundle().gpus("0").rootless(1000, 1000).runtime("crun").wrapped(&engine).edit(
                    |spec| {
                        spec["linux"]["uidMappings"][0]["hostID"] = 0.into();
                        spec["linux"]["gidMappings"][0]["hostID"] = 0.into();
                    },
                );
            assert_eq!(bundle.output(way, WORKS), WORKED, "{way:?}");
        }
        sim.config("");
        assert_eq!(sim.nvml_loads(), 2, "once for root and once for the user");

        write(
            "/run/user/1000/.config/rungpu/config.toml",
            "[policy]\nallow-capabilities = ['utility']",
        );
        assert_eq!(
            sim.bundle().gpus("0").rootless(1000, 0).output(Way::Shim, "probe load libcuda.so.1"),
            "unloadable"
        );
    });
}

#[test]
fn kernels_without_the_new_mount_api() {
    Host::with_gpus(1).run(|sim| {
        let linux_4_18 = without_calls(&[
            SYS_open_tree,
            SYS_move_mount,
            SYS_fsopen,
            SYS_mount_setattr,
            SYS_openat2,
        ]);
        let linux_5_4 = without_calls(&[SYS_mount_setattr, SYS_openat2]);
        let script =
            format!("{WORKS}; grep libcuda.so /proc/self/mountinfo | cut -d' ' -f6,7 | uniq");
        let expected = format!("{WORKED}\nro,nosuid,nodev,relatime -");
        for (kernel, way) in [&linux_4_18, &linux_5_4]
            .into_iter()
            .flat_map(|kernel| Way::ALL.map(|way| (kernel, way)))
        {
            for bundle in [sim.bundle(), sim.bundle().user_namespace(0, 100_000, 65536)] {
                let bundle = bundle.gpus("0").capabilities("all").wrapped(kernel);
                match way {
                    Way::ByHand => {
                        bundle.refused(way, &["before Linux 5.6", "run rungpu-hook as a hook"])
                    }
                    _ => assert_eq!(bundle.output(way, &script), expected, "{kernel} {way:?}"),
                }
            }
        }
    });
}
