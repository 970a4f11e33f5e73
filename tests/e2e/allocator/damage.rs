//! A ledger that is damaged, or has no room.

use super::at_once;
use crate::sim::{Host, Way, sh};

#[test]
fn a_damaged_record_keeps_its_gpus_back_and_says_how_to_recover() {
    Host::with_gpus(2).run(|sim| {
        for damage in [
            "truncate -s 40 $r",
            ": >$r",
            "truncate -s 9G $r",
            "sed -i s/version\\\":1/version\\\":2/ $r",
        ] {
            let holder = at_once(sim, 1).sleeper(Way::Shim);
            let record = sim.column("leases", "record");
            sh(&format!("r={record}; {damage}"));
            assert_eq!(sim.states(), "damaged free");
            assert!(sh("rungpuctl status").contains(&format!("{record} is damaged")));
            for way in Way::BOTH {
                at_once(sim, 2).refused(
                    way,
                    &[
                        "0 is held by an unknown holder",
                        &format!("remove the damaged record {record}"),
                    ],
                );
                assert_eq!(at_once(sim, 1).output(way, "gpus"), "1");
                assert_eq!(sim.bundle().output(way, "gpus"), "none");
            }
            drop(holder);
            sh(&format!("rm {record}"));
            assert_eq!(at_once(sim, 2).output(Way::Shim, "gpus"), "0,1");
        }
    });
}

#[test]
fn a_full_run_stops_only_what_needs_a_lease() {
    Host::with_gpus(2).run(|sim| {
        sh("mkdir /run/rungpu; mount -t tmpfs -o size=64k,mode=755 small /run/rungpu");
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        sh("cat /dev/zero >/run/rungpu/filler || true");
        for way in Way::BOTH {
            at_once(sim, 1).refused(way, &["/run is full; make room"]);
            assert_eq!(sim.bundle().output(way, "gpus"), "none");
        }
        assert_eq!(sim.states(), "held free");
        drop(holder);
        sh("rm /run/rungpu/filler");
        assert_eq!(at_once(sim, 2).output(Way::Shim, "gpus"), "0,1");
    });
}

#[test]
fn a_name_that_we_cannot_parse_keeps_every_gpu_from_counts() {
    Host::with_gpus(2).run(|sim| {
        sim.status();
        let record = format!("/run/rungpu/leases/{}.held-0.timeshared.0.v2", "ab".repeat(16));
        sh(&format!("echo '{{}}' >{record}; touch /run/rungpu/leases/notes.txt"));
        at_once(sim, 1).refused(Way::Shim, &["0-1 are held by an unknown holder", &record]);
        assert!(sh("rungpuctl status").contains(&format!("{record} is damaged")));
        assert!(sh("! rungpuctl doctor").contains(&record));
        assert_eq!(sim.bundle().gpus("1").output(Way::Shim, "gpus"), "1");
    });
}

#[test]
fn doctor_finds_a_container_whose_record_is_damaged_or_gone_and_does_not_free_its_gpu() {
    Host::with_gpus(2).run(|sim| {
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        sh("rungpuctl doctor");
        let record = sim.column("leases", "record");
        let finding = format!("the container of process {} (sleep) has /dev/nvidia0", holder.pid());
        for damage in ["rm", ": >"] {
            sh(&format!("{damage} {record}"));
            let doctor = sh("! rungpuctl doctor");
            assert!(doctor.contains(&finding) && !doctor.contains("fix: rm"), "{doctor}");
        }
        drop(holder);
        assert!(sh("! rungpuctl doctor").contains(&format!("fix: rm {record}")));
    });
}

#[test]
fn a_read_only_run_directory_is_named_as_the_cause() {
    Host::with_gpus(2).run(|sim| {
        let _holder = at_once(sim, 1).sleeper(Way::Shim);
        sh("mount --bind -o ro /run/rungpu /run/rungpu");
        assert_eq!(sim.states(), "held free");
        assert!(sh("! rungpuctl doctor").contains("is on a read-only file system"));
        at_once(sim, 1).refused(Way::Shim, &["read-only file system"]);
        let unrecorded = sim.bundle().gpus("1").run(Way::Shim, "gpus");
        assert!(unrecorded.ok && unrecorded.stderr.contains("has no lease"), "{unrecorded:?}");
    });
}
