//! Which GPUs a count gets. The unit tests compare the choice with the exhaustive best.

use super::at_once;
use crate::sim::{Host, NVSWITCH, Way, sh};

#[test]
fn gpus_that_nvlink_joins_come_together() {
    let host = Host::with_gpus(4)
        .gpu(0, |gpu| gpu.nvlinks = vec![3, 3])
        .gpu(3, |gpu| gpu.nvlinks = vec![0, 0]);
    host.run(|sim| {
        assert_eq!(at_once(sim, 2).output(Way::Shim, "gpus"), "0,3");
        assert_eq!(at_once(sim, 1).output(Way::Hook, "gpus"), "1", "the pair is left whole");
    });
    let on_switch = |gpu: &mut crate::sim::Gpu| gpu.nvlinks = vec![NVSWITCH; 6];
    Host::with_gpus(4).gpu(1, on_switch).gpu(3, on_switch).run(|sim| {
        assert_eq!(at_once(sim, 2).output(Way::Shim, "gpus"), "1,3");
    });
}

#[test]
fn without_nvlink_the_pcie_switch_and_the_socket_decide() {
    let mut host = Host::with_gpus(8);
    for (index, gpu) in (0..).zip(&mut host.gpus) {
        (gpu.pcie_switch, gpu.socket) = (index / 2, index / 4);
    }
    host.run(|sim| {
        let _holder = sim.bundle().gpus("1").sleeper(Way::Shim);
        for (count, expected) in [(1, "0"), (2, "2,3"), (3, "0,2,3"), (4, "4,5,6,7")] {
            assert_eq!(at_once(sim, count).output(Way::Shim, "gpus"), expected);
        }
    });
}

#[test]
fn a_count_takes_only_gpus_that_match() {
    let small = |gpu: &mut crate::sim::Gpu| {
        (gpu.model, gpu.mebibytes, gpu.arch) = ("Tesla T4", 15360, "7.5")
    };
    Host::with_gpus(3).gpu(0, small).gpu(2, small).run(|sim| {
        for (variable, count, expected) in [
            ("RUNGPU_MATCH=memory>=40GiB, arch>=8.0", 1, "1"),
            ("RUNGPU_MATCH=model=t4", 2, "0,2"),
            ("NVIDIA_REQUIRE_ARCH=arch>=8", 1, "1"),
        ] {
            for way in Way::BOTH {
                assert_eq!(
                    at_once(sim, count).env(variable).output(way, "gpus"),
                    expected,
                    "{variable}"
                );
            }
        }
    });
}

#[test]
fn a_shared_count_spreads_out() {
    Host::with_gpus(2).run(|sim| {
        let containers =
            [0; 4].map(|_| at_once(sim, 1).env("RUNGPU_HOLD=shared").sleeper(Way::Shim));
        assert_eq!(
            containers.each_ref().map(|container| container.exec("gpus")),
            ["0", "1", "0", "1"]
        );
    });
}

#[test]
fn a_gpu_with_a_stray_context_is_shown_and_taken_last() {
    Host::with_gpus(2).run(|sim| {
        sim.change(|host| host.gpus[0].process = Some(1));
        assert!(sh("rungpuctl status | tr -s ' '").contains("busy sandbox[1] root no lease"));
        let holder = at_once(sim, 1).sleeper(Way::Hook);
        assert_eq!(holder.exec("gpus"), "1");
        let last = at_once(sim, 1).run(Way::Shim, "gpus");
        assert!(last.stdout == "0" && last.stderr.contains("GPU 0 is also used"), "{last:#?}");

        let inside = u32::try_from(holder.pid()).ok();
        sim.change(|host| host.gpus[1].process = inside);
        assert_eq!(sim.status()["gpus"][1]["outside_processes"], serde_json::json!([]));
    });
}

#[test]
fn gb_also_matches_the_size_that_a_card_is_sold_under() {
    let mut host = Host::with_gpus(5);
    // A T4, an L4, an L40S, an RTX 2080 Ti of 11 GB and an A100 of 40 GB.
    for (gpu, size) in host.gpus.iter_mut().zip([15360, 23034, 46068, 11264, 40960]) {
        gpu.mebibytes = size;
    }
    host.run(|_| {
        for (condition, expected) in [
            ("memory>=16GB", "0124"),
            ("memory=16GB", "0"),
            ("memory=15GB", "0"),
            ("memory=24gb", "1"),
            ("memory>=48GB", "2"),
            ("memory>=41GB", "2"),
            ("memory=12GB", ""),
            ("memory<16GB", "03"),
            ("memory!=16GB", "01234"),
            ("memory>=16GiB", "124"),
        ] {
            let matches = |index: &char| {
                let mut explain = crate::sim::command("rungpuctl explain -e RUNGPU_COUNT=1 -e");
                explain.arg(format!("RUNGPU_MATCH={condition}"));
                crate::sim::run(explain.arg(format!("-eNVIDIA_VISIBLE_DEVICES={index}"))).ok
            };
            assert_eq!(String::from_iter("01234".chars().filter(matches)), expected, "{condition}");
        }
    });
}
