//! GPUs that are divided.

use crate::sim::{Bundle, Host, Sim, Way, majors, sh};

/// GPU 0 is whole. GPU 1, with minor 0, has three MIG devices and an empty slot.
fn host() -> Host {
    Host::with_minors(&[1, 0])
        .gpu(1, |gpu| gpu.migs = Some(vec!["3g.40gb", "", "1g.10gb", "1g.10gb"]))
}

/// The GPUs, and then the capabilities whose nodes are there and open.
const OPEN: &str = "gpus; cd /dev/nvidia-caps 2>/dev/null && for n in *; do [ $(probe open $n) != \
                    allowed ] || echo ${n#nvidia-cap}; done | sort -n | xargs";

fn capabilities(sim: &Sim, slots: &[u32]) -> String {
    let minors = slots.iter().map(|&slot| sim.host.gpus[1].mig_minor(slot));
    minors.map(|minor| format!("{minor} {}", minor + 1)).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_mig_device_is_named_in_every_form_and_brings_only_its_own_capabilities() {
    host().run(|sim| {
        let sibling = sim.host.gpus[1].mig_minor(3);
        let script = format!(
            "{OPEN}; mknod /dev/other c {} {sibling}; probe open /dev/other; cd \
             /proc/driver/nvidia; find capabilities -type f | sort | xargs",
            majors::CAPS
        );
        let files = "capabilities/gpu0/mig/gi9/access capabilities/gpu0/mig/gi9/ci0/access";
        for name in ["1:2", &sim.host.gpus[1].mig_uuid(2), &format!("MIG-{}/9/0", sim.uuid(1))] {
            for way in Way::BOTH {
                let seen = sim.bundle().gpus(name).output(way, &script);
                assert_eq!(
                    seen,
                    format!("0\n{}\ndenied\n{files}", capabilities(sim, &[2])),
                    "{name}"
                );
            }
        }
        assert_eq!(
            sim.bundle().gpus("all").output(Way::Shim, OPEN),
            format!("0,1\n{}", capabilities(sim, &[0, 2, 3]))
        );
        assert_eq!(sim.bundle().gpus("1").output(Way::Shim, OPEN), "0");
        sim.bundle()
            .gpus("1:1")
            .refused(Way::Hook, &["names 1:1, but this host has the MIG devices 1:0,1:2,1:3"]);
        assert!(sh("rungpuctl list | tr -s ' '").contains("\n1:2 MIG 1g.10gb 10240 MiB"));
    });
}

#[test]
fn a_changed_layout_is_seen_although_it_leaves_no_trace() {
    host().run(|sim| {
        let bundle = sim.bundle().count(1).env("RUNGPU_MATCH=profile=2g.20gb");
        bundle.refused(Way::Shim, &["this host has 0"]);
        sim.change(|host| host.gpus[1].migs.as_mut().unwrap()[0] = "2g.20gb");
        assert_eq!(bundle.output(Way::Shim, "echo $RUNGPU_ASSIGNED"), sim.host.gpus[1].mig_uuid(0));
    });
}

#[test]
fn mig_devices_are_leased_like_gpus_and_conflict_only_with_their_parent() {
    host().run(|sim| {
        let small =
            || sim.bundle().count(1).env("RUNGPU_MATCH=profile=1g.10gb").env("RUNGPU_WAIT=0");
        let holders = Way::BOTH.map(|way| small().sleeper(way));
        let held = holders.each_ref().map(|holder| holder.exec(OPEN));
        assert_eq!(held, [2, 3].map(|slot| format!("0\n{}", capabilities(sim, &[slot]))));
        small().refused(Way::Shim, &["1:2 is held by c0, 1:3 by c1"]);
        assert_eq!(sim.states(), "free held free held held");

        let named = |name| sim.bundle().gpus(name).env("RUNGPU_WAIT=0");
        named("1:0").output(Way::Hook, "true");
        named("1").refused(Way::Hook, &["GPU 1 requested"]);
        assert_eq!(
            sim.bundle().count(1).output(Way::Shim, OPEN),
            "1",
            "a plain count takes a whole GPU"
        );
        drop(holders);
        let _parent = named("1").sleeper(Way::Shim);
        small().refused(Way::Hook, &["1:2,1:3 are held by"]);
    });
}

#[test]
fn config_and_monitor_are_for_privileged_containers_only() {
    host().run(|sim| {
        for (variable, minor) in
            [("NVIDIA_MIG_CONFIG_DEVICES", 1), ("NVIDIA_MIG_MONITOR_DEVICES", 2)]
        {
            let asking =
                |gpus| -> Bundle { sim.bundle().gpus(gpus).env(&format!("{variable}=ALL")) };
            for way in Way::BOTH {
                asking("1").refused(way, &[variable, "needs a privileged container"]);
                asking("1:0").privileged().refused(way, &[variable, "single MIG devices"]);

                let container = asking("1").privileged().sleeper(way);
                assert_eq!(container.exec(OPEN), format!("0\n{minor}"));
                // As if it had made an instance of its GPU, and someone else one of the other.
                sh(&format!(
                    "cd /dev/nvidia-caps; mknod nvidia-cap30 c {0} 30; mknod nvidia-cap200 c {0} \
                     200",
                    majors::CAPS
                ));
                assert_eq!(container.exec(OPEN), format!("0\n{minor} 30"));
                assert_eq!(
                    container.exec("ls /proc/driver/nvidia/capabilities/mig | xargs"),
                    "config monitor"
                );
                sh("rm /dev/nvidia-caps/nvidia-cap30 /dev/nvidia-caps/nvidia-cap200");
            }
        }
    });
}

#[test]
fn a_manager_of_eight_divided_gpus_fits_the_kernels_limits() {
    let mut host = Host::with_gpus(8);
    host.gpus.iter_mut().for_each(|gpu| gpu.migs = Some(vec!["1g.10gb"; 7]));
    host.run(|sim| {
        for way in Way::BOTH {
            let bundle = sim.bundle().gpus("all").env("NVIDIA_MIG_CONFIG_DEVICES=all").privileged();
            assert_eq!(
                bundle.output(way, &format!("({OPEN}) | wc -w")),
                (1 + 1 + 8 * 7 * 2).to_string()
            );
        }
        assert_eq!(
            sim.bundle().count(7).output(Way::Shim, "gpus"),
            "0",
            "the parts of one GPU go together"
        );
    });
}

#[test]
fn a_container_that_makes_an_instance_can_make_its_nodes() {
    host().run(|sim| {
        for way in Way::BOTH {
            let bundle = sim.bundle().gpus("1").env("NVIDIA_MIG_CONFIG_DEVICES=all").privileged();
            let node = "/dev/nvidia-caps/nvidia-cap30";
            let script =
                format!("mknod {node} c {} 30; probe open {node}; rm {node}", majors::CAPS);
            assert_eq!(bundle.output(way, &script), "allowed");
        }
    });
}
