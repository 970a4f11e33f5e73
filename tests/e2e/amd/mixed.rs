//! Which vendor a host serves, and hosts that serve both.

use super::{BOTH_VENDORS, assert_has, column, json_of, rungpuctl};
use crate::sim::amd::Card;
use crate::sim::{Host, Way, link, sh};

const SEE: &str = "gpus; probe load libcuda.so.1 2>/dev/null";

#[test]
fn the_graphics_of_a_processor_never_stand_beside_or_in_for_a_card_of_nvidias() {
    Host::with_gpus(1).and_amd(1).run(|sim| {
        assert_eq!(column(&json_of("list")["gpus"], "vendor"), "nvidia");
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "0");
        let ignored = sim.bundle().amd("nonsense").run(Way::Shim, "gpus");
        assert_has(&ignored.stderr, &["ignoring AMD_VISIBLE_DEVICES", "serves no AMD GPU"]);
        assert_eq!(ignored.success(), "none");
        rungpuctl("run --gpus amd:0 -- true").refusal(&["serves no AMD GPU", "vendors"]);

        sh("rm -r /proc/driver/nvidia");
        sim.bundle().count(1).refused(Way::Shim, &["the NVIDIA driver is not loaded"]);
        sim.config("vendors = 'AMD'");
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "129");
        sim.config("vendors = ['intel']");
        sim.bundle()
            .count(1)
            .refused(Way::Shim, &["line 1", "no vendor \"intel\"", "nvidia and amd"]);
    });
}

#[test]
fn a_host_with_only_amd_starts_an_image_for_several_makes_and_refuses_a_request_for_nvidias() {
    Host::with_amd(1).run(|sim| {
        for way in Way::BOTH {
            let advice = ["serves no NVIDIA GPU", "set AMD_VISIBLE_DEVICES"];
            sim.bundle().gpus("0").refused(way, &advice);
            for entry in ["NVIDIA_VISIBLE_DEVICES=all", "CUDA_VERSION=9.0"] {
                let outcome = sim.bundle().env(entry).run(way, "gpus");
                assert_has(&outcome.stderr, &advice);
                assert_eq!(outcome.success(), "none");
            }
        }
        let image = || sim.bundle().gpus("all");
        let by_nodes = image().device("/dev/kfd").device("/dev/dri/renderD128");
        for bundle in [image().amd("0"), image().count(1), by_nodes] {
            let outcome = bundle.run(Way::Shim, "gpus");
            assert_eq!([outcome.stdout, outcome.stderr], ["128", ""]);
        }
    });
}

#[test]
fn a_swarm_task_gets_its_gpus_with_no_config() {
    Host::with_amd(2).run(|sim| {
        link("/usr/local/bin/amd-container-runtime", "rungpu");
        let id = sim.amd_gpus()[1].uuid.replace("GPU-", "0x");
        let task = sim.bundle().amd("all").env(&format!("DOCKER_RESOURCE_AMD_GPU={id}"));
        let task = task.runtime("amd-container-runtime");
        assert_eq!(task.output(Way::Plain, "gpus"), "128");
        // As in an image that was made from a task.
        for (list, gpus) in [("0", "129"), ("void", "none")] {
            assert_eq!(task.twin(&format!("c-{list}")).amd(list).output(Way::Plain, "gpus"), gpus);
        }
    });
}

#[test]
fn a_count_takes_the_graphics_of_a_processor_only_if_there_is_no_card_or_the_pool_names_them() {
    // It has the lower address, and reports more memory than the card.
    let graphics = |gfx_version| Card { gfx_version, gibibytes: 96, ..Card::mi210(1, 129) };
    let beside_a_card =
        |gfx_version| Host::with_amd_cards([Card::mi210(0, 128), graphics(gfx_version)]);
    beside_a_card(100_306).run(|sim| {
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "128");
        sim.bundle().count(2).refused(Way::Shim, &["a processor's graphics"]);
        sim.bundle().count(1).env("RUNGPU_MATCH=memory>=80GiB").refused(Way::Shim, &["has 0"]);
        assert_eq!(sim.bundle().amd("0").output(Way::Shim, "gpus"), "129");
        assert_eq!(sh("rungpuctl run --gpus device=0 echo named"), "named");
        sim.amd_gpus()[1].set_on_the_bus(false);
        sim.bundle().count(1).refused(Way::Shim, &["1 lost"]);
        sim.config("[allocator]\npool = [0, 1]");
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "129");
    });
    let strix_halo = 110_501;
    beside_a_card(strix_halo).run(|sim| {
        assert_eq!(sim.bundle().count(2).output(Way::Shim, "gpus"), "128,129");
    });
    Host::with_amd_cards([graphics(110_003)]).run(|sim| {
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "129");
    });
}

#[test]
fn the_variable_says_which_make_and_a_bare_count_means_the_first() {
    Host::with_gpus(2).and_amd(2).run(|sim| {
        sim.config(BOTH_VENDORS);
        for way in Way::BOTH {
            assert_eq!(sim.bundle().gpus("1").output(way, SEE), "1\nlibcuda 550.54.14");
            assert_eq!(sim.bundle().amd("1").output(way, SEE), "130\nunloadable");
            assert_eq!(sim.bundle().count(2).output(way, "gpus"), "0,1");
            assert_eq!(sim.bundle().amd("all").count(2).output(way, "gpus"), "130,131");
        }
        sim.bundle().gpus("0").amd("0").refused(Way::Shim, &["only one make", "to `void`"]);

        sim.config("vendors = ['amd', 'nvidia']\n[allocator]\npool = [1, 'nvidia:0']");
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "130");
        assert_eq!(sim.bundle().gpus("all").count(1).output(Way::Shim, "gpus"), "0");
        assert_eq!(sim.bundle().gpus("1").output(Way::Shim, "gpus"), "1");
    });
}

#[test]
fn commands_name_the_second_vendor_and_one_quota_counts_both() {
    Host::with_gpus(2).and_amd(2).run(|sim| {
        sim.config(&format!("{BOTH_VENDORS}[[quota]]\nowners = ['ann']\nmax-gpus = 2"));
        let anns = || sim.bundle().count(1).env("RUNGPU_OWNER=ann").env("RUNGPU_WAIT=0");
        let nvidias = anns().sleeper(Way::Shim);
        let amds = anns().amd("all").sleeper(Way::Shim);
        anns().amd("all").refused(Way::Shim, &["max-gpus"]);
        sh("rungpuctl drain amd:1");
        assert_eq!(sim.states(), "held free held drained");
        assert_eq!(sim.column("gpus", "vendor"), "nvidia nvidia amd amd");
        assert_has(&sh("rungpuctl status"), &["\namd:0 ", "GPU amd:1 is drained"]);
        assert_has(&sh("rungpuctl status --prometheus"), &["gpu_drained{gpu=\"amd:1\""]);
        assert_has(&sh("rungpuctl list"), &["CUDA 12.4", "AMD driver 6.10.5", "\namd:1 "]);
        rungpuctl("run --gpus amd:all --count 1 --wait 0 -- true").refusal(&["amd:0", "amd:1"]);
        rungpuctl("run --gpus 1,amd:1 -- true").refusal(&["different makes"]);

        sh("rungpuctl resume amd:all");
        let uuid = &sim.amd_gpus()[1].uuid;
        assert_eq!(
            &sh(&format!("rungpuctl run --gpus {uuid} -- printenv ROCR_VISIBLE_DEVICES")),
            uuid
        );
        rungpuctl(&format!("attach {} amd:1", nvidias.id())).refusal(&["only one make"]);
        sh(&format!("rungpuctl attach {} --owner bob", amds.id()));
        assert_eq!(amds.exec("gpus"), "130,131");
        sh(&format!("rungpuctl detach {} amd:0", amds.id()));
        assert_eq!(amds.exec("gpus"), "130");
    });
}

#[test]
fn a_container_that_joins_a_run_gets_its_make_whatever_the_image_says() {
    Host::with_gpus(2).and_amd(2).run(|sim| {
        sim.config(BOTH_VENDORS);
        let bundle = sim.bundle().gpus("all").env("RUNGPU_LEASE=KEY");
        bundle.run_command(Way::Shim, "gpus");
        let script = format!(
            "cd {}; sed -i s/=KEY/=$RUNGPU_LEASE/ config.json; rungpu run joiner",
            bundle.dir.display()
        );
        assert_eq!(sh(&format!("rungpuctl run --gpus amd:1 -- sh -ec '{script}'")), "130");
    });
}

#[test]
fn one_broken_driver_leaves_the_other_at_work() {
    Host::with_gpus(1).and_amd(1).run(|sim| {
        sim.config(BOTH_VENDORS);
        let steps = column(&json_of("doctor")["findings"], "check");
        assert_has(&steps, &["module libraries gpus nodes module gpus nodes"]);
        sh("rm -r /proc/driver/nvidia");
        assert_eq!(sim.bundle().amd("0").output(Way::Shim, "gpus"), "129");
        assert_eq!(sim.column("gpus", "vendor"), "amd");
        assert_has(&sim.column("faults", "message"), &["NVIDIA driver is not loaded"]);
        rungpuctl("drain 0").refusal(&["names GPU 0, but this host has only GPU amd:0"]);
    });
}
