//! Counts and holds.

use std::collections::BTreeSet;

use serde_json::json;

use super::at_once;
use crate::sim::{Host, Way, finish, majors, spawn};

#[test]
fn eight_at_once_get_eight_gpus_and_a_ninth_is_told_who_has_them() {
    Host::with_gpus(8).run(|sim| {
        let bundles: Vec<_> =
            Way::BOTH.repeat(4).into_iter().map(|way| (sim.bundle().count(1), way)).collect();
        let running: Vec<_> = std::thread::scope(|scope| {
            let starts: Vec<_> =
                bundles.iter().map(|(bundle, way)| scope.spawn(|| bundle.sleeper(*way))).collect();
            starts.into_iter().map(|start| start.join().unwrap()).collect()
        });
        let gpus: BTreeSet<String> =
            running.iter().map(|container| container.exec("gpus")).collect();
        assert_eq!(gpus, (0..8).map(|minor| minor.to_string()).collect());
        let names = ["c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7"];
        let parts = [
            &["1 GPU requested, 0 free after 3s: 0 is held by c", "set RUNGPU_WAIT to queue"],
            &names[..],
        ];
        sim.bundle().count(1).refused(Way::Shim, &parts.concat());
    });
}

#[test]
fn a_request_gets_its_whole_set_or_nothing() {
    Host::with_gpus(4).run(|sim| {
        let _holder = sim.bundle().gpus("0,1").sleeper(Way::Hook);
        for way in Way::ALL {
            at_once(sim, 3).refused(way, &["3 GPUs requested, 2 free: 0-1 are held by c0"]);
            assert_eq!(sim.states(), "held held free free");
            assert_eq!(at_once(sim, 2).output(way, "gpus"), "2,3");
        }
    });
}

#[test]
fn holds_work_like_a_readers_writer_lock() {
    Host::with_gpus(1).run(|sim| {
        let holding = |hold: &str| {
            sim.bundle().gpus("0").env(&format!("RUNGPU_HOLD={hold}")).env("RUNGPU_WAIT=0")
        };
        for (first, admitted) in [
            ("exclusive", "monitor"),
            ("", "shared monitor"),
            ("monitor", "exclusive shared monitor"),
        ] {
            for (way, other_way) in [(Way::Shim, Way::Hook), (Way::Hook, Way::Shim)] {
                let _holder = holding(first).sleeper(way);
                for second in ["exclusive", "shared", "monitor"] {
                    match admitted.contains(second) {
                        true => assert_eq!(holding(second).output(other_way, "gpus"), "0"),
                        false => holding(second)
                            .refused(other_way, &["GPU 0 requested, 0 free: 0 is held by"]),
                    }
                }
            }
        }
    });
}

#[test]
fn a_count_stays_within_the_list_and_the_shim_says_what_it_gave() {
    Host::with_gpus(4).run(|sim| {
        let script = "gpus; echo ${RUNGPU_ASSIGNED-unset}";
        let bundle = at_once(sim, 2).gpus("1,3");
        assert_eq!(bundle.output(Way::Hook, script), "1,3\nunset");
        assert_eq!(
            bundle.output(Way::Shim, script),
            format!("1,3\n{},{}", sim.uuid(1), sim.uuid(3))
        );
        for nothing in ["none", "void", ""] {
            assert_eq!(bundle.clone().gpus(nothing).output(Way::Shim, script), "none\nunset");
        }
    });
}

#[test]
fn what_can_never_be_met_fails_at_once() {
    Host::with_gpus(4).run(|sim| {
        sim.config("[allocator]\npool = [2, '3']");
        let forever = |count| sim.bundle().count(count).env("RUNGPU_WAIT=forever");
        forever(3).refused(
            Way::Shim,
            &["3 GPUs requested, but this host has 2 left after applying the pool"],
        );
        forever(1).env("RUNGPU_MATCH=memory>80GiB").refused(Way::Hook, &["has 0", "RUNGPU_MATCH"]);
        assert_eq!(forever(2).output(Way::Shim, "gpus"), "2,3");
        assert_eq!(
            sim.bundle().gpus("0").output(Way::Shim, "gpus"),
            "0",
            "the pool binds only counts"
        );
    });
}

#[test]
fn the_host_sets_the_default_hold_and_the_allowed_ones() {
    Host::with_gpus(2).run(|sim| {
        sim.config(
            "[allocator]\ndefault-hold = 'exclusive'\nallow-holds = ['exclusive', 'monitor']",
        );
        let _holder = sim.bundle().gpus("0").sleeper(Way::Hook);
        sim.bundle()
            .gpus("all")
            .env("RUNGPU_WAIT=0")
            .refused(Way::Hook, &["GPUs 0-1 requested, 1 free"]);
        sim.bundle()
            .gpus("1")
            .env("RUNGPU_HOLD=shared")
            .refused(Way::Shim, &["allows only: exclusive, monitor"]);
    });
}

#[test]
fn a_shared_all_is_told_of_the_monitor_hold() {
    Host::with_gpus(2).run(|sim| {
        let dashboard = sim.bundle().gpus("all").sleeper(Way::Shim);
        at_once(sim, 1).refused(
            Way::Shim,
            &["if c0 only watches the GPUs, start it with RUNGPU_HOLD=monitor"],
        );
        drop(dashboard);
        let _job = at_once(sim, 1).sleeper(Way::Shim);
        sim.bundle()
            .gpus("all")
            .env("RUNGPU_WAIT=0")
            .refused(Way::Shim, &["set RUNGPU_HOLD=monitor"]);
    });
}

#[test]
fn a_count_is_never_ignored_where_the_spec_gives_gpus_anyway() {
    Host::with_gpus(2).run(|sim| {
        let rules = ["linux", "resources", "devices"];
        for way in Way::BOTH {
            for bundle in [
                at_once(sim, 1).push(&rules, json!({"allow": true, "access": "rwm"})),
                at_once(sim, 1).push(
                    &rules,
                    json!({"allow": true, "type": "c", "major": majors::NVIDIA, "access": "rw"}),
                ),
            ] {
                bundle.refused(way, &["RUNGPU_COUNT cannot be honoured"]);
            }
        }
        // This is what a CDI spec without hooks leaves.
        for way in Way::BOTH {
            assert_eq!(
                at_once(sim, 1).device("/dev/nvidia1").gpus("void").output(way, "gpus"),
                "1"
            );
        }
    });
}

#[test]
fn under_kubernetes_the_kubelet_stays_the_allocator() {
    Host::with_gpus(2).run(|sim| {
        sim.config("[allocator]\ndefault-hold = 'exclusive'");
        let pod = |name: &str, kind: &str, gpus| {
            let annotations = json!({
                "io.kubernetes.cri.sandbox-namespace": "lab",
                "io.kubernetes.cri.sandbox-name": name,
                "io.kubernetes.cri.container-type": kind,
            });
            sim.bundle()
                .gpus(gpus)
                .edit(|spec| spec["annotations"] = annotations)
                .sleeper(Way::Shim)
        };
        let sandbox = pod("a", "sandbox", "all");
        assert_eq!((sandbox.exec("gpus"), sim.states()), ("none".into(), "free free".into()));
        let _agent = pod("plugin", "container", "all");
        let _time_sliced = [pod("a", "container", "0"), pod("a", "container", "0")];
        assert_eq!(sim.states(), "held free");
        assert!(sim.column("leases", "name").contains("lab/plugin"));
    });
}

#[test]
fn two_starts_from_one_bundle_each_get_their_own_gpu() {
    Host::with_gpus(4).run(|sim| {
        let bundle = sim.bundle().count(1).bind("/run/sim", "/mnt");
        // Each waits for the others, so all four hold their GPUs at once.
        let script = "touch /mnt/on-$(gpus); until [ $(ls /mnt/on-* | wc -l) = 4 ]; do usleep \
                      9000; done; gpus";
        bundle.run_command(Way::Shim, script);
        let start = |id| {
            let mut same = bundle.clone().wrapped("timeout 60");
            same.id = format!("twin{id}");
            spawn(&mut same.call(Way::Shim, "run"))
        };
        let gpus = [0, 1, 2, 3].map(start).map(|child| finish(child).success());
        assert_eq!(BTreeSet::from(gpus).len(), 4);
    });
}

#[test]
fn an_edited_bundle_does_not_get_its_gpus_again_behind_the_shims_back() {
    Host::with_gpus(1).run(|sim| {
        let bundle = at_once(sim, 1);
        assert_eq!(bundle.output(Way::Shim, "gpus"), "0");
        bundle.refused(Way::Plain, &["granted to an earlier start"]);
    });
}
