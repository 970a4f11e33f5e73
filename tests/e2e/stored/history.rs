//! The history, and the leases that had ended but were not in it yet.

use serde_json::Value;

use super::{json_of, rows, since};
use crate::sim::{Sim, Way, sh};

fn history(sim: &Sim, fields: &str) -> Vec<String> {
    rows(sim, &json_of("history")["jobs"], fields)
}

#[test]
fn ended_leases_reach_the_history() {
    since("15791fb", "ended", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(sim.states(), "free free free free");
        for _before_and_after_root_has_collected_them in 0..2 {
            assert_eq!(
                history(sim, "owner holder gpus wait_seconds ended"),
                ["ann failing 0 2 exited", "bob stale 0,1 0 evicted"]
            );
            sh("rungpuctl enforce");
        }
    });
}

#[test]
fn ended_leases_keep_their_reason_their_status_and_their_end() {
    since("e169e71", "ended", |sim, sample| {
        let _planted = sample.plant(sim);
        assert_eq!(
            history(sim, "holder exit_status reason"),
            ["failing 3 -", "stale 143 bob has evicted it (wrong data)"]
        );
        // Each ran for two seconds, which the sample has only to the second.
        for job in json_of("history")["jobs"].as_array().unwrap() {
            let ran = job["end"].as_u64().unwrap() - job["start"].as_u64().unwrap();
            assert!(ran <= 3, "{job}");
        }
    });
}

#[test]
fn each_line_of_each_file_is_shown_and_charged() {
    since("15791fb", "history", |sim, sample| {
        sample.plant_as_it_is();
        let text = ["history.1", "history", "open"].map(|name| sample.text(name)).concat();
        let lines: Vec<Value> = text.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
        let seconds =
            |line: &Value| line["end"].as_f64().unwrap() - line["start"].as_f64().unwrap();
        // This machine's date may be before the sample's.
        let query = "--until 2100-01-01";

        for _before_and_after_today_has_written_to_it in 0..2 {
            let jobs = json_of(&format!("history {query}"))["jobs"].clone();
            let mut shown = rows(sim, &jobs, "owner holder gpus wait_seconds ended");
            shown.retain(|row| !row.starts_with("unknown"));
            assert_eq!(
                shown,
                [
                    "ann failing 0 2 exited",
                    "bob stale 0,1 0 evicted",
                    "cy half 3 0 exited",
                    "dee open 2 0 reboot"
                ]
            );
            let usage = json_of(&format!("usage {query}"))["owners"].clone();
            for (line, gpus) in lines.iter().zip([2.0, 1.0, 0.5, 1.0]) {
                let of_owner = |list: &Value| {
                    let mut items = list.as_array().unwrap().iter();
                    items.find(|item| item["owner"] == line["owner"]).unwrap().clone()
                };
                let job = of_owner(&jobs);
                for key in ["id", "start", "end", "reason", "exit_status"] {
                    assert_eq!(job[key], line[key], "{key}");
                }
                assert_eq!(job["job"], line["lease"]);
                let charged = of_owner(&usage)["gpu_hours"].as_f64().unwrap() * 3600.0;
                assert!((charged - gpus * seconds(line)).abs() < 0.2, "{charged} s for {line}");
            }
            assert_eq!(sim.bundle().gpus("0").output(Way::Shim, "gpus"), "2");
            sh("rungpuctl enforce");
        }
    });
}
