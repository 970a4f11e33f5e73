//! Files of sysfs that are missing, unreadable or malformed.

use super::{assert_has, column, json_of, rungpuctl};
use crate::sim::amd::{Card, NODES};
use crate::sim::{Host, Way, as_user, sh};

#[test]
fn a_damaged_gpu_is_left_out_and_the_others_keep_their_indexes() {
    Host::with_amd(4).run(|sim| {
        let gpu = sim.amd_gpus()[1].clone();
        let node = format!("{NODES}/{}", gpu.node);
        for (damage, why) in [
            (format!("rm -r {node}"), "offers no compute on it"),
            (format!(": >{node}/properties"), "it is cut short"),
            (
                format!("sed -i 's/^location_id.*/location_id x/' {node}/properties"),
                "its location_id is not a number",
            ),
            (format!("rm {node}/properties; mkdir {node}/properties"), "Is a directory"),
            (format!("printf '\\377\\377' >{}/config", gpu.dir), "it has fallen off the bus"),
            (format!("rm -r {}/drm", gpu.dir), "sysfs names no card node and render node"),
        ] {
            sh(&damage);
            let list = json_of("list");
            assert_eq!(column(&list["gpus"], "index"), "0 2 3", "{damage}");
            assert_eq!(column(&list["gpus"], "minor"), "130 129 128", "{damage}");
            sim.bundle().amd("1").refused(Way::Shim, &["GPU 1, which is lost", why]);
            assert_eq!(sim.bundle().count(3).output(Way::Shim, "gpus"), "128,129,130");
            assert_has(&rungpuctl("doctor").stdout, &["GPU 1 is lost", why]);
            sim.change(|_| {});
        }
    });
}

#[test]
fn without_kfd_or_its_node_the_error_says_so() {
    Host::with_amd(2).run(|sim| {
        sh("rm /dev/kfd");
        sim.bundle().amd("0").refused(Way::Shim, &["the device node /dev/kfd is missing"]);
        assert_has(&rungpuctl("doctor").stdout, &["the kernel has not made /dev/kfd"]);
        sh("rm -r /sys/class/kfd");
        sim.bundle().amd("0").refused(Way::Shim, &["offers no compute", NODES]);
        sh("rm -r /sys/module/amdgpu");
        sim.bundle().count(1).refused(Way::Shim, &["AMD driver is not loaded", "modprobe amdgpu"]);
        assert_eq!(sim.bundle().output(Way::Shim, "gpus"), "none");
    });
}

#[test]
fn partitions_that_kfd_hides_keep_their_places() {
    let four_dies = |number| Card { partitions: 4, ..Card::mi300(number) };
    Host::with_amd_cards((0..3).map(four_dies)).run(|sim| {
        let kept = &sim.amd_gpus()[9];
        sh(&format!(
            "chmod 0 {NODES}/*/properties; chmod 444 {NODES}/[01]/properties {NODES}/{}/properties",
            kept.node
        ));
        let user = as_user(1000, None);
        let list: serde_json::Value =
            serde_json::from_str(&sh(&format!("{user} rungpuctl list --json"))).unwrap();
        assert_eq!(column(&list["gpus"], "index"), "9");
        assert_eq!(column(&list["gpus"], "uuid"), kept.uuid);
        assert_eq!(column(&list["forbidden_gpus"], "index"), "0 1 2 3 4 5 6 7 8 10 11");
    });
}

#[test]
fn a_lost_gpu_stays_held_and_can_be_detached() {
    Host::with_amd(2).run(|sim| {
        let container = sim.bundle().amd("all").sleeper(Way::Shim);
        sh(&format!(": >{NODES}/2/properties"));
        assert_eq!(column(&sim.status()["lost_gpus"][0]["holders"], "name"), container.id());
        sh(&format!("rungpuctl detach {}", container.id()));
        assert_eq!(container.exec("gpus; ls /dev/dri"), "none");
    });
}

#[test]
fn names_and_drains_stay_when_linux_gives_each_partition_an_id_of_its_own() {
    let whole = Card { mode: Some("SPX"), partitions: 1, ..Card::mi300(1) };
    Host::with_amd_cards([Card::mi300(0), whole]).run(|sim| {
        let gpus = sim.amd_gpus();
        let uuids = || column(&json_of("list")["gpus"], "uuid");
        let before = uuids();
        sh("rungpuctl drain 0,3");
        let own_id = |index: usize| 0xabc0_0000_0000_0000 + u64::from(gpus[index].node);
        for (index, gpu) in gpus.iter().enumerate() {
            let id = own_id(index);
            sh(&format!(
                "sed -i 's/^unique_id .*/unique_id {id}/' {NODES}/{}/properties",
                gpu.node
            ));
        }
        assert_eq!(uuids(), before);
        let drained = "drained free free drained free free free free free";
        assert_eq!(sim.states(), drained);

        let in_rocm = format!("GPU-{:016x}", own_id(5));
        for name in [&gpus[5].uuid, &in_rocm] {
            assert_eq!(sim.bundle().amd(name).output(Way::Shim, "gpus"), gpus[5].minor.to_string());
        }
        assert_eq!(sh("rungpuctl run --gpus device=5 printenv ROCR_VISIBLE_DEVICES"), in_rocm);

        // What e169e71 stored under such a kernel.
        let old = format!("GPU-{:016x}-2", own_id(3));
        sh(&format!("sed -i s/{}/{old}/ /var/lib/rungpu/closures.json", gpus[3].uuid));
        assert_ne!(sim.states(), drained);
        sh("rungpuctl warm");
        assert_eq!(sim.states(), drained);
    });
}

#[test]
fn a_card_that_is_being_reset_keeps_no_job_from_the_others() {
    Host::with_amd_cards((0..3).map(Card::mi300)).run(|sim| {
        let gpus = sim.amd_gpus();
        // The job's cgroup hides all but one partition of the last card.
        sh(&format!(
            "chmod 0 {NODES}/*/properties {}/current_compute_partition
             chmod 444 {NODES}/[01]/properties {NODES}/{}/properties; chmod 666 /dev/kfd /dev/dri/*",
            gpus[8].dir, gpus[17].node
        ));
        let user = as_user(1000, None);
        let list: serde_json::Value =
            serde_json::from_str(&sh(&format!("{user} rungpuctl list --json"))).unwrap();
        assert_eq!(column(&list["gpus"], "uuid"), gpus[17].uuid);
        assert_eq!(column(&list["lost_gpus"], "index"), "8 9 10 11 12 13 14 15");
        let seen = sim.bundle().amd("17").rootless(1000, 0).output(Way::Shim, "ls /dev/dri/render*");
        assert_eq!(seen, format!("/dev/dri/renderD{}", gpus[17].minor));
    });
}
