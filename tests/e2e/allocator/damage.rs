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
