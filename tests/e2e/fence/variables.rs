//! The variables that `rungpuctl run` sets, and the containers that are passed them.

use super::{Shell, attempt, by, nvidia_host, with_units};
use crate::sim::{Health, Host, Way, sh};

const CUDAS: &str = "sh -c 'echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $RUNGPU_ASSIGNED'";

#[test]
fn a_confined_job_has_uuids_unless_it_asks_for_numbers() {
    with_units(nvidia_host(), |sim| {
        let uuids = format!("{},{}", sim.uuid(1), sim.uuid(3));
        for (flag, list) in [("", &*uuids), ("--numbers", "0,1")] {
            let seen = by("ann", &format!("rungpuctl run --gpus 1,3 {flag} {CUDAS}"));
            assert_eq!(seen, format!("{list} PCI_BUS_ID {uuids}"));
        }
    });
}

#[test]
fn another_has_the_indexes_as_it_counts_them() {
    nvidia_host().run(|sim| {
        let run = |user: &str| {
            sh(&format!("{user} rungpuctl run --gpus 1,3 printenv CUDA_VISIBLE_DEVICES"))
        };
        assert_eq!(run(""), "1,3");
        sh("echo rungpu:x:2999: >>/etc/group; rungpuctl warm; chmod 600 /dev/nvidia3");
        assert_eq!(run(&crate::sim::as_user(3001, Some(2999))), "1,2");
        sim.set_health(2, Health::OffTheBus);
        assert_eq!(run("rungpuctl list >/dev/null;"), format!("{},{}", sim.uuid(1), sim.uuid(3)));
    });
}

#[test]
fn on_amd_they_are_right_inside_the_jobs_cgroup_and_outside() {
    let look = "sh -c 'echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES'";
    with_units(Host::with_amd(4), |sim| {
        let [_, second, _, fourth] = sim.amd_gpus().try_into().ok().unwrap();
        let seen = by("ann", &format!("HIP_VISIBLE_DEVICES=3 rungpuctl run --gpus 1,3 {look}"));
        assert_eq!(seen, format!("{},{} 0,1 0,1", second.uuid, fourth.uuid));
    });
    // Partitions have no names in ROCm.
    with_units(Host::with_amd_cards([crate::sim::amd::Card::mi300(0)]), |_| {
        for (flag, is_warned) in [("", true), ("--numbers", false)] {
            let outcome = attempt("ann", &format!("rungpuctl run --gpus 2,3 {flag} {look}"));
            assert_eq!(outcome.stderr.contains("only by numbers"), is_warned, "{outcome:#?}");
            assert_eq!(outcome.success(), "0,1 0,1 0,1");
        }
    });
}

#[test]
fn a_container_that_joins_and_is_passed_the_list_gets_the_jobs_gpus() {
    Host::with_gpus(4).run(|sim| {
        let mut job = Shell::under("rungpuctl run --gpus 1,3");
        let joining = sim.bundle().env(&job.ask("echo RUNGPU_LEASE=$RUNGPU_LEASE"));
        for (number, list) in ["1,3", "0,1"].into_iter().enumerate() {
            for way in Way::BOTH {
                let bundle = joining.twin(&format!("j{number}{way:?}")).gpus(list);
                assert_eq!(bundle.output(way, "gpus"), "1,3");
            }
        }
        joining.twin("other").gpus("0,2").refused(Way::Shim, &["RUNGPU_LEASE holds 1,3"]);

        let passed = |id| joining.twin(id).env("CUDA_VISIBLE_DEVICES=1,3");
        let uuids = format!("{},{}", sim.uuid(1), sim.uuid(3));
        assert_eq!(passed("shim").output(Way::Shim, "echo $CUDA_VISIBLE_DEVICES"), uuids);
        passed("hook").refused(Way::Hook, &["the host's numbers"]);
    });
}
