//! `rungpuctl usage`. The names of its columns are a promise to scripts.

use anyhow::Result;
use rungpu_linux::clock::unix_time;
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::makes;
use rungpu_runtime::share::lease::SELFTEST;
use serde_json::{Value, json};

use super::history::{Args, covered, hours, span};
use crate::admin::history::{History, Usage};
use crate::cli::output::{print, print_json, print_with};
use crate::table::{Csv, Table};

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let query = args.query()?;
    let mut usages = History::open()?.usage(&query)?;
    let total = Usage::total(&usages);
    usages.retain(|usage| usage.owner != SELFTEST);
    let since = query.since.or(total.first_start);
    let until = query.until.unwrap_or(u64::MAX).min(unix_time());
    let capacity = (gpus(config) * until.saturating_sub(since.unwrap_or(until))) as f64;
    let percent = |usage: &Usage| {
        (capacity > 0.0).then(|| (usage.gpu_seconds / capacity * 1000.0).round() / 10.0)
    };

    if args.json {
        let object = |usage: &Usage| {
            json!({
                "owner": usage.owner,
                "jobs": usage.jobs,
                "gpu_hours": hours(usage.gpu_seconds),
                "wait_seconds": usage.wait_seconds,
                "capacity_percent": percent(usage),
                "outside_gpu_hours": hours(usage.outside_seconds),
            })
        };
        return print_json(&json!({
            "since": since,
            "until": query.until.unwrap_or(until),
            "owners": usages.iter().map(object).collect::<Value>(),
            "total": object(&total),
        }));
    }
    // A spreadsheet adds up by itself, and would count a total twice.
    if args.csv {
        return print_with(|out| {
            let heading = [
                "owner",
                "jobs",
                "gpu_hours",
                "wait_seconds",
                "capacity_percent",
                "outside_gpu_hours",
            ];
            let mut csv = Csv::new(out, heading)?;
            for usage in &usages {
                let percent = percent(usage).map(|it| it.to_string()).unwrap_or_default();
                let outside = hours(usage.outside_seconds);
                let hours = hours(usage.gpu_seconds);
                csv.row([
                    &usage.owner,
                    &usage.jobs,
                    &hours,
                    &usage.wait_seconds,
                    &percent,
                    &outside,
                ])?;
            }
            csv.end()
        });
    }
    let mut table =
        Table::new(["OWNER", "JOBS", "GPU-HOURS", "WAITED", "OF CAPACITY", "WITHOUT LEASE"]);
    for usage in usages.iter().chain([&total]) {
        let hours = format!("{:.1}", usage.gpu_seconds / 3600.0);
        let percent = percent(usage).map_or("-".into(), |percent| format!("{percent:.1}%"));
        let outside = format!("{:.1}", usage.outside_seconds / 3600.0);
        table.row([
            &usage.owner,
            &usage.jobs,
            &hours,
            &span(usage.wait_seconds),
            &percent,
            &outside,
        ]);
    }
    print(&(table.render() + &covered(since, query.until)))
}

/// How many the host has today. The history counts each MIG device as one.
fn gpus(config: &Config) -> u64 {
    let host =
        makes::discover_all(config, Refresh::Never).unwrap_or_else(|_| makes::last_known(config));
    let present: usize = host.gpus.iter().map(|gpu| gpu.slices().count().max(1)).sum();
    (present + host.missing.len()) as u64
}
