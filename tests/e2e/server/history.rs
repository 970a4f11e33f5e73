//! Who has had which GPUs.

use serde_json::json;

use super::{add_users, by, endings, json_of, of};
use crate::sim::{Host, Way, sh, write};

fn line(owner: &str, holder: &str, weight: u32, [start, end]: [u64; 2]) -> String {
    let line = json!({
        "version": 1, "lease": holder, "owner": owner, "holder": holder, "id": null, "gpus": ["GPU-1", "GPU-2"],
        "weight": weight, "wait": 5, "start": start, "end": end, "ended": "exited",
    });
    format!("{line}\n")
}

#[test]
fn usage_adds_up_the_part_of_each_job_that_is_asked_for() {
    Host::with_gpus(1).run(|_| {
        const DAY: u64 = 86_400;
        write("/var/lib/rungpu/history.1", line("ann", "a", 1_000_000, [0, 2 * DAY]));
        let newer = [
            line("=cmd|' /c'!A1", "+1,\"x\"", 250_000, [DAY, DAY + 3600]),
            "{\"version\":1,\"torn".into(),
        ];
        write("/var/lib/rungpu/history", newer.concat());
        let hours = |flags: &str| {
            json_of(&format!("rungpuctl usage --json {flags}"))["owners"][0]["gpu_hours"].clone()
        };
        assert_eq!(
            [
                hours(""),
                hours("--since 1970-01-02"),
                hours("--until '1970-01-01 01:30' --owner ANN"),
                hours("--since 7d")
            ],
            [json!(96.0), json!(48.0), json!(3.0), json!(null)]
        );
        assert_eq!(
            sh("rungpuctl usage --csv"),
            "owner,jobs,gpu_hours,wait_seconds\nann,1,96,5\n'=cmd|' /c'!A1,1,0.5,5"
        );
        assert!(
            sh("rungpuctl history --csv")
                .contains(",\"'+1,\"\"x\"\"\",,GPU-1 GPU-2,0.5,5,1970-01-02T00:00:00Z,")
        );

        sh("rungpuctl run -n 1 --name next true");
        assert!(endings().contains(&"unknown next exited".into()));
        assert_eq!(sh("rungpuctl history | wc -l"), "4");
    });
}

#[test]
fn a_members_job_is_charged_to_them_once_and_a_reboot_closes_open_jobs() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sh(&format!("{} env RUNGPU_OWNER=ann rungpuctl run -n 1 --name mine true", by("bob")));
        assert!(sh(&format!("{} rungpuctl history", by("cy"))).contains("bob    mine"));
        sh("test ! -e /var/lib/rungpu/history; cp -a /run/rungpu/ended /run/kept");
        let open = of(sim, "cy").count(1).sleeper(Way::Shim);
        // As if the first had been killed before it removed the records.
        sh("rungpuctl enforce; cp -a /run/kept/. /run/rungpu/ended; rungpuctl enforce");
        drop(open);
        assert!(!sh(&format!("{} rungpuctl history", by("cy"))).contains("reboot"));
        sh("rm -r /run/rungpu; rungpuctl warm; rungpuctl enforce");
        assert_eq!(endings(), ["bob mine exited", "cy c0 reboot"]);
    });
}

#[test]
fn the_history_is_bounded() {
    Host::with_gpus(1).run(|_| {
        sh("mkdir -p /var/lib/rungpu; echo oldest >/var/lib/rungpu/history.1; truncate -s 32M /var/lib/rungpu/history");
        sh("rungpuctl run -n 1 --name last true; rungpuctl enforce");
        assert_eq!(sh("cd /var/lib/rungpu; wc -l <history; stat -c %s history.1"), "1\n33554432");
    });
}

#[test]
fn a_full_or_read_only_var_lib_stops_no_start_and_loses_no_job() {
    Host::with_gpus(1).run(|sim| {
        sh("mkdir -p /var/lib/rungpu; mount -t tmpfs -o size=16k,mode=755 small /var/lib/rungpu");
        for (state, damage, cure) in [
            ("full", "cat /dev/zero >/var/lib/rungpu/filler || true", "rm /var/lib/rungpu/filler"),
            (
                "read-only",
                "mount -o remount,ro /var/lib/rungpu",
                "mount -o remount,rw /var/lib/rungpu",
            ),
        ] {
            sh(damage);
            let bundle = of(sim, "ann").count(1);
            assert_eq!(bundle.output(Way::Shim, "gpus"), "0");
            assert!(sh("rungpuctl enforce 2>&1").contains("the history is not being kept"));
            assert!(sh("rungpuctl doctor").contains(&format!("/var/lib/rungpu is {state}")));
            sh(&format!(
                "{cure}; rungpuctl enforce; grep -q '\"{}\"' /var/lib/rungpu/history",
                bundle.id
            ));
        }
    });
}
