//! A container can open the GPUs that it asks for, and no others.

use crate::sim::{Cgroups, Host, Way, command, downloaded, majors, other_device, run, sh};

const CGROUPS: [Cgroups; 2] = [Cgroups::V1, Cgroups::V2];

#[test]
fn an_index_is_not_a_minor_by_any_way_in() {
    for cgroups in CGROUPS {
        Host::with_minors(&[2, 0, 1]).cgroups(cgroups).run(|sim| {
            for way in Way::ALL {
                let script =
                    "probe open /dev/nvidia2 /dev/nvidia0 /dev/nvidiactl /dev/nvidia-uvm; gpus";
                let seen = sim.bundle().gpus("0").output(way, script);
                assert_eq!(seen, "allowed\nmissing\nallowed\nallowed\n2", "{way:?}");
            }
            assert_eq!(sim.bundle().gpus("0").output(Way::Plain, "gpus"), "none");
        });
    }
}

#[test]
fn gpus_are_named_in_every_form() {
    Host::with_minors(&[3, 2, 1, 0]).run(|sim| {
        for (list, minors) in [
            ("all", "0,1,2,3"),
            ("1,3", "0,2"),
            (sim.uuid(2), "1"),
            (&format!("0,{}", sim.uuid(1).to_uppercase()), "2,3"),
            (&sim.uuid(3)[..8], "0"),
            (&sim.uuid(3)[4..], "0"),
            ("00000000:1E:00.0", "2"),
            (" \"0, 0,,1\" ", "2,3"),
        ] {
            for way in Way::BOTH {
                assert_eq!(sim.bundle().gpus(list).output(way, "gpus"), minors, "{list} {way:?}");
            }
        }
    });
}

#[test]
fn none_gives_the_driver_and_no_gpu() {
    Host::with_gpus(2).run(|sim| {
        for way in Way::ALL {
            let script = "gpus; probe open /dev/nvidiactl; probe load libcuda.so.1";
            let seen = sim.bundle().gpus("none").output(way, script);
            assert_eq!(seen, "none\nallowed\nlibcuda 550.54.14", "{way:?}");
        }
    });
}

#[test]
fn void_gives_nothing_and_the_last_value_wins() {
    Host::with_gpus(2).run(|sim| {
        for way in Way::ALL {
            let bundle = sim.bundle().gpus("all").gpus("void");
            let seen =
                bundle.output(way, "gpus; probe open /dev/nvidiactl; probe load libcuda.so.1");
            assert_eq!(seen, "none\nmissing\nunloadable", "{way:?}");
        }
        assert_eq!(sim.nvml_loads(), 0);
    });
}

#[test]
fn what_the_user_allowed_stays_allowed_and_the_rest_stays_denied() {
    for cgroups in CGROUPS {
        Host::with_gpus(2).cgroups(cgroups).run(|sim| {
            let rule = other_device(4, "rw");
            let script = format!("probe gpus {}; probe open /dev/null; gpus", majors::OTHER);
            for way in Way::BOTH {
                let bundle =
                    sim.bundle().gpus("1").push(&["linux", "resources", "devices"], rule.clone());
                assert_eq!(bundle.output(way, &script), "4\nopen\n1", "{way:?}");
            }
        });
    }
}

#[test]
fn a_process_that_joins_later_has_the_same_gpus() {
    Host::with_gpus(2).run(|sim| {
        for way in Way::BOTH {
            let container = sim.bundle().gpus("1").sleeper(way);
            assert_eq!(container.exec("gpus; probe load libcuda.so.1"), "1\nlibcuda 550.54.14");
        }
    });
}

#[test]
fn runc_update_leaves_the_shims_container_its_gpus() {
    Host::with_gpus(2).cgroups(Cgroups::V1).run(|sim| {
        let container = sim.bundle().gpus("1").sleeper(Way::Shim);
        run(&mut container.call("update --cpu-quota 50000")).success();
        assert_eq!(container.exec("gpus"), "1");
        let link = format!("readlink /dev/char/{}:1", majors::NVIDIA);
        assert_eq!(sh(&link), "/dev/nvidia1");
    });
}

#[test]
fn a_second_hook_does_nothing() {
    Host::with_gpus(2).run(|sim| {
        let container = sim.bundle().gpus("0").create(Way::Hook, "true").unwrap();
        let mounts = format!("cat /proc/{}/mountinfo", container.pid());
        let before = sh(&mounts);
        assert!(before.contains("libcuda"));
        container.hook_by_hand().success();
        assert_eq!(sh(&mounts), before);
    });
}

#[test]
fn a_newer_runc_and_crun_give_the_same() {
    let Some(newer) = downloaded("runc/bin/runc") else { return };
    let newer = newer.to_str().unwrap();
    // Debian 12's crun cannot load its device program without CAP_SYS_RESOURCE.
    for (runtime, cgroups) in [(newer, Cgroups::V1), (newer, Cgroups::V2), ("crun", Cgroups::V1)] {
        Host::with_minors(&[1, 0]).cgroups(cgroups).run(|sim| {
            sim.config(&format!("runtimes = [{runtime:?}]"));
            let version = run(&mut command(&format!("{runtime} --version"))).success();
            assert_eq!(sh("rungpu --version"), version);
            for way in Way::ALL {
                let bundle = sim.bundle().gpus("0").runtime(runtime);
                let seen = bundle.output(way, "gpus; probe load libcuda.so.1");
                assert_eq!(seen, "1\nlibcuda 550.54.14", "{runtime} {way:?}");
            }
        });
    }
}

#[test]
fn nodes_that_only_a_group_may_open_keep_that_group() {
    Host::with_gpus(1).run(|sim| {
        sh("chown root:44 /dev/nvidia*; chmod 660 /dev/nvidia*");
        for way in Way::BOTH {
            let seen = sim.bundle().gpus("0").output(way, "stat -c %u:%g:%a /dev/nvidia* | uniq");
            assert_eq!(seen, "0:44:660", "{way:?}");
        }
    });
}
