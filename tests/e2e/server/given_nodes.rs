//! The nodes that an engine gives a container are a request for their GPUs.

use serde_json::json;

use super::of;
use crate::sim::{Bundle, Cgroups, Health, Host, Layout, Sim, Way, sh, write};

/// Prints the GPUs that it can open, and whether it has the driver.
const LOOK: &str = "gpus; if [ -e /usr/bin/nvidia-smi ]; then echo driver; fi";

fn with_nvidias(bundle: Bundle, minors: &[u32]) -> Bundle {
    let own = minors.iter().map(|minor| format!("/dev/nvidia{minor}"));
    own.fold(bundle.device("/dev/nvidiactl"), |bundle, node| bundle.device(&node))
}

/// As after `--device /dev/dri`.
fn with_dri(bundle: Bundle) -> Bundle {
    sh("find /dev/dri -type c").lines().fold(bundle, Bundle::device)
}

fn leased(sim: &Sim) -> String {
    sim.states().replace("held", "H").replace("free", "-")
}

#[test]
fn they_get_a_lease_and_no_driver() {
    Host::with_minors(&[2, 0, 1]).run(|sim| {
        for way in Way::ALL {
            let container = with_nvidias(of(sim, "ann"), &[2]).sleeper(way);
            assert_eq!((container.exec(LOOK), leased(sim)), ("2".into(), "H - -".into()));
            assert_eq!(sim.column("leases", "owner"), "ann");
            of(sim, "bob").count(3).refused(Way::Shim, &["ann"]);
            drop(container);

            let _held = sim.bundle().gpus("0").count(1).sleeper(Way::Shim);
            with_nvidias(of(sim, "ann"), &[2]).refused(way, &["GPU 0", "held"]);
        }
    });
}

#[test]
fn a_count_or_a_list_chooses_among_them_and_the_rest_are_withdrawn() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_gpus(4).cgroups(cgroups).run(|sim| {
            let _held = sim.bundle().gpus("1").count(1).sleeper(Way::Shim);
            for way in Way::BOTH {
                let given = |minors| with_nvidias(of(sim, "ann"), minors);
                for (bundle, gets, states) in [
                    (given(&[1, 2]).count(1), "2", "- H H -"),
                    (given(&[0, 1, 2, 3]).gpus("3"), "3", "- H - H"),
                    // A CUDA image says `all` by itself.
                    (given(&[0, 2]).gpus("all"), "0,2", "H H H -"),
                    (given(&[2]).gpus("none"), "2", "- H H -"),
                    (given(&[2]).gpus("3"), "2,3", "- H H H"),
                ] {
                    let container = bundle.sleeper(way);
                    assert_eq!(container.exec(LOOK), format!("{gets}\ndriver"), "{way:?}");
                    assert_eq!(leased(sim), states, "{way:?}");
                }
                given(&[2]).gpus("9").refused(way, &["NVIDIA_VISIBLE_DEVICES names GPU 9"]);
                given(&[2]).count(2).refused(way, &["2 GPUs requested", "--device"]);
            }
        });
    }
}

#[test]
fn all_of_them_are_all() {
    Host::with_amd(3).run(|sim| {
        let rocm = || with_dri(of(sim, "ann").device("/dev/kfd"));
        for way in Way::BOTH {
            let all = rocm();
            assert_eq!(all.output(way, "gpus"), "128,129,130");
            assert_eq!(rocm().amd("0").output(way, "gpus; ls /dev/dri"), "130\ncard3\nrenderD130");
            sh("rungpuctl drain 0");
            assert_eq!(all.output(way, "gpus"), "128,129");
            sh("rungpuctl resume 0");
            sim.amd_gpus()[1].set_on_the_bus(false);
            assert_eq!(all.output(way, "gpus"), "128,130");
            sim.amd_gpus()[1].set_on_the_bus(true);
        }

        sim.config("[allocator]\ndefault-count = 1\nimage-count = 0\n[[quota]]\nowners = ['*']\nmax-gpus = 1");
        let first = rocm();
        // The same bundle is started again, as by a restart.
        for way in [Way::Shim, Way::Shim, Way::Hook] {
            let bundle = if way == Way::Hook { rocm() } else { first.clone() };
            let container = bundle.sleeper(way);
            assert_eq!((container.exec("gpus"), leased(sim)), ("130".into(), "H - -".into()));
        }
    });
}

#[test]
fn some_containers_are_left_alone() {
    Host::with_gpus(2).and_amd(2).run(|sim| {
        sim.config("vendors = ['nvidia', 'amd']");
        let _held = [sim.bundle().gpus("all"), sim.bundle().amd("all")]
            .map(|bundle| bundle.count(2).sleeper(Way::Shim));
        let privileged = with_nvidias(sim.bundle(), &[0, 1])
            .push(&["linux", "resources", "devices"], json!({"allow": true, "access": "rwm"}));
        let pod = with_nvidias(sim.bundle(), &[0]).edit(|spec| {
            spec["annotations"] =
                json!({"io.kubernetes.pod.namespace": "ns", "io.kubernetes.pod.name": "pod"});
        });
        for bundle in [privileged, pod, with_dri(sim.bundle())] {
            for way in Way::BOTH {
                let _container = bundle.sleeper(way);
                assert_eq!(sim.column("leases", "name"), "c0 c1");
                assert!(!bundle.spec().to_string().contains("--grant"));
            }
        }
    });
}

#[test]
fn one_with_a_driver_of_its_own_starts_although_the_hosts_is_broken() {
    Host::with_gpus(1).run(|sim| {
        sh("find /usr/lib -name 'libnvidia-ml.so*' -delete");
        for way in Way::BOTH {
            assert_eq!(with_nvidias(sim.bundle(), &[0]).output(way, "gpus"), "0");
            with_nvidias(sim.bundle().gpus("void").count(1), &[0]).refused(way, &["libnvidia-ml"]);
        }
    });
}

#[test]
fn a_node_under_another_gpus_name_is_leased_as_what_it_is() {
    Host::with_gpus(3).run(|sim| {
        let renamed = || {
            with_nvidias(sim.bundle(), &[1, 2]).edit(|spec| {
                spec["linux"]["devices"][2]["path"] = "/dev/nvidia0".into();
            })
        };
        for way in Way::BOTH {
            let container = renamed().sleeper(way);
            assert_eq!(leased(sim), "- H H");
            drop(container);
            assert_eq!(renamed().gpus("1").output(way, "gpus; ls /dev/nvidia?"), "1\n/dev/nvidia1");
        }
    });
}

#[test]
fn a_node_under_a_name_that_is_no_gpus_is_leased_too() {
    Host::with_gpus(3).run(|sim| {
        let renamed = |bundle: Bundle| {
            bundle.edit(|spec| spec["linux"]["devices"][0]["path"] = "/dev/gpu".into())
        };
        for way in Way::BOTH {
            let container = renamed(sim.bundle().device("/dev/nvidia2")).sleeper(way);
            assert_eq!((container.exec(LOOK), leased(sim)), ("2".into(), "- - H".into()));
            drop(container);

            let two = renamed(sim.bundle().device("/dev/nvidia2").device("/dev/nvidia1"));
            assert_eq!(two.gpus("1").output(way, "gpus; test ! -e /dev/gpu"), "1");

            // It has the same major, and is no GPU.
            let _container = renamed(sim.bundle().device("/dev/nvidiactl")).sleeper(way);
            assert_eq!(leased(sim), "- - -");
        }
    });
}

#[test]
fn a_renamed_node_of_a_driver_container_is_leased() {
    Host::with_gpus(3).layout(Layout::Container).run(|sim| {
        sim.config("driver-root = '/run/nvidia/driver'");
        sh("mkdir /run/nvidia/driver/dev; mv /dev/nvidia* /run/nvidia/driver/dev");
        let given = sim.bundle().device("/run/nvidia/driver/dev/nvidia2");
        let renamed =
            given.edit(|spec| spec["linux"]["devices"][0]["path"] = "/dev/nvidia0".into());
        let _container = renamed.sleeper(Way::Shim);
        assert_eq!(leased(sim), "- - H");
    });
}

#[test]
fn a_makers_cdi_spec_keeps_its_hooks_and_gets_a_lease() {
    Host::with_gpus(2).run(|sim| {
        write("/run/makers/nvidia-cdi-hook", "#!/bin/sh\necho ran >>/run/hooks\n");
        sh("chmod 755 /run/makers/nvidia-cdi-hook");
        let hook = json!({"path": "/run/makers/nvidia-cdi-hook", "args": ["nvidia-cdi-hook"]});
        let applied = || {
            with_nvidias(sim.bundle().gpus("void"), &[1])
                .push(&["hooks", "createRuntime"], hook.clone())
        };
        let annotated = applied()
            .edit(|spec| spec["annotations"] = json!({"cdi.k8s.io/gpu": "nvidia.com/gpu=1"}));
        for (bundle, way) in
            [(applied(), Way::Shim), (applied(), Way::Hook), (annotated, Way::Shim)]
        {
            let container = bundle.sleeper(way);
            assert_eq!((container.exec(LOOK), leased(sim)), ("1".into(), "- H".into()));
            assert_eq!(sh("cat /run/hooks; rm /run/hooks"), "ran");
        }
    });
}

#[test]
fn they_are_a_job_to_attach_detach_and_evict() {
    Host::with_gpus(3).run(|sim| {
        sim.config("[allocator]\ngrace = 0");
        let container = with_nvidias(sim.bundle(), &[0]).sleeper(Way::Shim);
        sh("rungpuctl attach c0 2; rungpuctl detach c0 0");
        assert_eq!((container.exec(LOOK), leased(sim)), ("2".into(), "- - H".into()));
        sh("rungpuctl evict c0");
        assert_eq!(container.state()["status"], "stopped");

        sim.set_health(1, Health::OffTheBus);
        sh("rungpuctl list");
        with_nvidias(sim.bundle(), &[1]).refused(Way::Shim, &["--device names GPU 1", "lost"]);
    });
}

#[test]
fn a_rootless_container_has_them_bound_in() {
    Host::with_gpus(2).run(|sim| {
        super::add_users();
        let bound = |node: &str, bundle: Bundle| bundle.bind(node, node);
        let bundle = bound("/dev/nvidia0", bound("/dev/nvidia1", sim.bundle().gpus("1")));
        let container = bundle.rootless(3001, 0).wrapped(&super::by("ann")).sleeper(Way::Shim);
        assert_eq!(
            (container.exec("ls /dev/nvidia?"), leased(sim)),
            ("/dev/nvidia1".into(), "- H".into())
        );
    });
}

#[test]
fn a_container_that_has_run_keeps_them_beside_its_list_but_a_mig_device_stays_one() {
    Host::with_gpus(3).gpu(0, |gpu| gpu.migs = Some(vec!["1g.10gb", "1g.10gb"])).run(|sim| {
        for (list, minors, leased) in [
            ("1", &[1, 2][..], json!([sim.uuid(1), sim.uuid(2)])),
            ("0:1", &[0], json!([sim.host.gpus[0].mig_uuid(1)])),
        ] {
            // To a release that knew only the list, it was the same without these nodes.
            let bundle = sim.bundle().gpus(list);
            bundle.output(Way::Shim, "true");
            let _container = with_nvidias(bundle, minors).sleeper(Way::Shim);
            assert_eq!(sim.status()["leases"][0]["uuids"], leased);
        }
    });
}

#[test]
fn a_node_in_a_volume_is_closed_and_one_that_only_has_a_gpus_name_is_none() {
    Host::with_amd(2).run(|sim| {
        sh("rungpuctl drain 1");
        let rocm = with_dri(sim.bundle().device("/dev/kfd")).bind("/dev/dri", "/dev/dri");
        assert_eq!(rocm.output(Way::Hook, "gpus"), "129");
        assert_eq!(sh("ls /dev/dri/renderD*"), "/dev/dri/renderD128\n/dev/dri/renderD129");
    });
    Host::with_gpus(4).run(|sim| {
        let masked = sim.bundle().device("/dev/null").edit(|spec| {
            spec["linux"]["devices"][0]["path"] = "/dev/nvidia0".into();
        });
        let _container = masked.sleeper(Way::Shim);
        assert_eq!(leased(sim), "- - - -");
    });
}
