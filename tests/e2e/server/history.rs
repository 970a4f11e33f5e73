//! Who has had which GPUs.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::json;

use super::{add_users, by, endings, json_of, of};
use crate::sim::{Health, Host, Way, command, finish, run, sh, spawn, wait_until, write};

fn line(owner: &str, holder: &str, weight: u32, [start, end]: [u64; 2]) -> String {
    let token = format!("{:032x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(holder));
    let line = json!({
        "version": 1, "lease": token, "owner": owner, "holder": holder, "id": null, "gpus": ["GPU-1", "GPU-2"],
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
            "owner,jobs,gpu_hours,wait_seconds,capacity_percent,outside_gpu_hours\nann,1,96,5,0,0\n'=cmd|' /c'!A1,1,0.5,5,0,0"
        );
        assert!(
            sh("rungpuctl history --csv")
                .contains(",\"'+1,\"\"x\"\"\",,GPU-1 GPU-2,0.5,5,1970-01-02T00:00:00Z,")
        );

        sh("rungpuctl run -n 1 --name next true");
        assert!(endings().contains(&"unknown next exited".into()));
        assert_eq!(sh("rungpuctl history | grep -c exited"), "3");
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
fn nothing_is_dropped_and_a_report_reads_only_the_files_of_its_span() {
    Host::with_gpus(1).run(|_| {
        write("/var/lib/rungpu/history.1", line("oldest", "a", 1_000_000, [100, 200]));
        for owner in ["ann", "bob"] {
            let padding = format!("{}\n", " ".repeat(1 << 16)).repeat(512);
            write("/var/lib/rungpu/history", line(owner, owner, 1_000_000, [300, 400]) + &padding);
            sh("rungpuctl run -n 1 --name last true; rungpuctl enforce");
        }
        assert_eq!(
            sh("rungpuctl usage --csv | cut -d, -f1 | sort | xargs"),
            "ann bob oldest owner unknown"
        );
        let opened = sh("strace -e trace=openat rungpuctl usage --since 1d 2>&1 >/dev/null");
        assert!(opened.contains("history.2.300-") && !opened.contains("history.1"), "{opened}");
    });
}

#[test]
fn a_disk_that_fills_up_under_many_jobs_gets_no_line_twice() {
    Host::with_gpus(1).run(|_| {
        const JOBS: usize = 4000;
        sh("mkdir -p /var/lib/rungpu; mount -t tmpfs -o size=3m,mode=755 small /var/lib/rungpu");
        sh(&format!("rungpuctl run -n 1 --name {} true", "Z".repeat(128)));
        let name = sh("ls /run/rungpu/ended");
        // Long lines fill the disk with fewer jobs.
        let record = sh(&format!("cat /run/rungpu/ended/{name}")).replace('Z', "\\u0001");
        for number in 1..JOBS {
            write(format!("/run/rungpu/ended/{number:032x}{}", &name[32..]), &record);
        }
        assert!(sh("rungpuctl enforce 2>&1").contains("the history is not being kept"));
        sh("mount -o remount,size=32m /var/lib/rungpu; rungpuctl enforce");
        assert_eq!(sh("rungpuctl history --csv | tail -n +2 | wc -l"), JOBS.to_string());
    });
}

#[test]
fn usage_has_a_total_and_each_owners_part_and_leaves_out_the_selftest() {
    Host::with_gpus(4).run(|_| {
        let jobs = [("ann", 86_400), ("bob", 43_200), ("selftest", 3600)];
        let lines = jobs.map(|(owner, end)| line(owner, owner, 1_000_000, [0, end]));
        write("/var/lib/rungpu/history", lines.concat());
        let table = sh("rungpuctl usage --until 1970-01-02 | tr -s ' ' | head -4");
        assert_eq!(
            table,
            "OWNER JOBS GPU-HOURS WAITED OF CAPACITY WITHOUT LEASE\nann 1 48.0 5s 50.0% 0.0\nbob 1 24.0 5s 25.0% 0.0\n(total) 3 74.0 15s 77.1% 0.0"
        );
        assert_eq!(json_of("rungpuctl usage --json")["total"]["gpu_hours"], 74.0);
    });
}

#[test]
fn usage_charges_time_without_a_lease_only_where_its_owner_is_not_charged_for_the_gpu_already() {
    Host::with_gpus(2).run(|_| {
        let leased = |owner, holder, weight, hours: [u64; 2]| {
            line(owner, holder, weight, hours.map(|hour| hour * 3600))
        };
        let outside = |owner, holder, hours| {
            leased(owner, holder, 1_000_000, hours).replacen('{', "{\"is_outside\":true,", 1)
        };
        // Each line has two GPUs.
        let lines = [
            outside("ann", "debugger", [1, 2]),
            leased("Ann", "train", 1_000_000, [0, 4]),
            outside("ann", "kernel-1", [3, 6]),
            outside("ann", "kernel-2", [5, 7]),
            outside("bob", "trespasser", [0, 1]),
            leased("cy", "share", 500_000, [8, 10]),
            outside("cy", "beside-it", [8, 9]),
        ];
        write("/var/lib/rungpu/history", lines.concat());
        let hours = |flags: &str| {
            sh(&format!("rungpuctl usage --csv {flags} | tail -n +2 | cut -d, -f1,3,6"))
        };
        assert_eq!(hours(""), "ann,14,6\ncy,4,2\nbob,2,2");
        assert_eq!(hours("--owner ann --until '1970-01-01 05:00 UTC'"), "ann,10,2");
    });
}

#[test]
fn a_long_timeline_fits_in_memory_and_a_lost_gpu_keeps_its_row() {
    Host::with_gpus(2).run(|sim| {
        let _job = of(sim, "ann").gpus("0").sleeper(Way::Shim);
        let one = line("bob", "train", 1_000_000, [100, 200]).replace("GPU-1", sim.uuid(0));
        write("/var/lib/rungpu/history.1.100-200", one.repeat(150_000));
        let peak =
            sh("/usr/bin/time -f %M rungpuctl timeline --json --since 1970-01-01 2>&1 >/run/out");
        assert!(peak.parse::<u64>().unwrap() <= 64 << 10, "{peak} KiB");
        assert_eq!(sh("grep -c train /run/out"), "150000");

        sim.set_health(0, Health::SilentlyLost);
        let first = &json_of("rungpuctl list >/dev/null; rungpuctl timeline --json")["gpus"][0];
        assert_eq!([&first["gpu"], &first["spans"][0]["name"]], ["0", "c0"]);
    });
}

#[test]
fn a_file_full_of_bookings_still_takes_a_drain() {
    Host::with_gpus(8).run(|sim| {
        sh("rungpuctl reserve 0 --for ann --from 5h --time 1h");
        let mut stored = json_of("cat /var/lib/rungpu/closures.json");
        let mut past = stored["bookings"][0].clone();
        past["until"]["since_boot"]["secs"] = 1.into();
        let mut count = 1000;
        while format!("{stored:#}").len() < 1 << 20 {
            stored["bookings"] = vec![past.clone(); count].into();
            count = count * (1 << 20) / format!("{stored:#}").len() + 1;
        }
        stored["bookings"].as_array_mut().unwrap().pop();
        write("/var/lib/rungpu/closures.json", format!("{stored:#}"));
        sh("rungpuctl drain all --reason 'the room is too hot'");
        assert_eq!(sim.states(), ["drained"; 8].join(" "));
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

#[test]
fn a_collection_that_meets_a_handover_does_not_close_the_job() {
    Host::with_gpus(1).run(|sim| {
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        sh("rungpuctl enforce");
        // It lists the ledger and then stalls, and meanwhile the lease gets its next record.
        let record = sim.column("leases", "record");
        let name = record.rsplit('/').next().unwrap();
        let stalled = spawn(&mut command(&format!(
            "strace -o /run/trace -P {name} -e inject=openat:delay_enter=1500000:when=1 \
             rungpuctl history"
        )));
        wait_until("it stalls", || sh("cat /run/trace || true").contains(name));
        sh(&format!("mv {record} {}", record.replace("held-0", "held-1")));
        finish(stalled).success();
        assert_eq!(endings(), [""; 0]);
    });
}

#[test]
fn a_file_of_the_history_that_cannot_be_read_is_not_taken_for_empty() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sh("rungpuctl run -n 1 --name over true");
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        sh("rungpuctl enforce");
        for name in ["history", "open"] {
            let file = format!("/var/lib/rungpu/{name}");
            let failing = format!("strace -o /dev/null -P {file} -e inject=read:error=EIO");
            run(&mut command(&format!("{failing} {} rungpuctl usage", by("ann"))))
                .refusal(&[&format!("cannot read {file}")]);
        }
    });
}

#[test]
fn owners_that_differ_in_case_are_one_and_dates_are_read_as_dates() {
    Host::with_gpus(1).run(|_| {
        const DECEMBER: u64 = 1_796_083_200;
        let lines = [
            line("Ann", "a", 1_000_000, [DECEMBER - 3600, DECEMBER + 3600]),
            line("ann", "b", 1_000_000, [DECEMBER, DECEMBER + 3600]),
        ];
        write("/var/lib/rungpu/history", lines.concat());
        for since in ["20261201", "1796083200", "2026-12-01T02:00+02:00"] {
            assert_eq!(
                sh(&format!("rungpuctl usage --csv --since {since} | tail -n +2 | cut -d, -f1-4")),
                "Ann,2,4,10"
            );
        }
        assert!(
            run(&mut command("rungpuctl usage --since 2026")).stderr.contains("could be a year")
        );
    });
}

#[test]
fn a_listing_takes_no_more_memory_for_a_longer_history() {
    Host::with_gpus(1).run(|_| {
        let kibibytes = |jobs: u64, flag: &str| -> u64 {
            let lines = (0..jobs).map(|n| line("ann", &n.to_string(), 1_000_000, [n, n + 1]));
            write("/var/lib/rungpu/history", String::from_iter(lines));
            sh(&format!("/usr/bin/time -f %M rungpuctl history {flag} 2>&1 >/run/out"))
                .parse()
                .unwrap()
        };
        for flag in ["", "--csv", "--json"] {
            let [few, many] = [10, 10_000].map(|jobs| kibibytes(jobs, flag));
            assert!(many < few + 2048, "{flag}: {few} KiB, then {many}");
            assert_eq!(sh(&format!("rungpuctl history {flag} 2>&1 | head -1 | wc -l")), "1");
        }
        assert_eq!(json_of("cat /run/out")["jobs"].as_array().unwrap().len(), 10_000);
    });
}
