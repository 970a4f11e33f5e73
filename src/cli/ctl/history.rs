//! `rungpuctl history` and `usage`. The names of their columns are a promise to scripts.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::print_json;
use super::table::Table;
use crate::cli::print;
use crate::config::{WHOLE, in_gpus};
use crate::lease::history::{self, Ending, Line};
use crate::lease::{Ledger, short};
use crate::linux::sys::unix_time;
use crate::linux::user;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// From this time on: 7d (ago), 2026-12-01, or '2026-12-01 08:00', in UTC
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    since: Option<u64>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    until: Option<u64>,
    /// Only this owner's jobs
    #[arg(long)]
    owner: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    csv: bool,
}

/// The history must never keep anything else from working.
pub fn collect_if_root(ledger: &Ledger) {
    if let Some(Err(error)) = user::is_admin().then(|| history::collect(ledger)) {
        log::warn!("the history is not being kept: {error:#}");
    }
}

pub fn history(args: &Args) -> Result<()> {
    let mut lines = Vec::new();
    args.each(|line| lines.extend(Some(line).filter(|line| line.ended != Ending::Running)))?;
    if args.json {
        let job = |line: &Line| {
            json!({
                "owner": line.owner, "holder": line.holder, "id": line.id, "gpus": line.gpus,
                "gpu_hours": hours(args.gpu_seconds(line)), "wait_seconds": line.wait,
                "start": line.start, "end": line.end, "ended": line.ended,
            })
        };
        return print_json(&json!({"jobs": lines.iter().map(job).collect::<Value>()}));
    }
    if args.csv {
        let mut table = Table::new([
            "owner",
            "holder",
            "id",
            "gpus",
            "gpu_hours",
            "wait_seconds",
            "start",
            "end",
            "ended",
        ]);
        for line in &lines {
            let (id, used) =
                (line.id.as_deref().unwrap_or_default(), hours(args.gpu_seconds(line)));
            table.row([
                &line.owner,
                &line.holder,
                &id,
                &line.gpus.join(" "),
                &used,
                &line.wait,
                &date(line.start),
                &date(line.end),
                &line.ended.name(),
            ]);
        }
        return print(&table.csv()?);
    }
    let mut table = Table::new(["OWNER", "HOLDER", "GPUS", "WAITED", "START", "RAN", "ENDED"]);
    for line in &lines {
        let [waited, ran] = [line.wait, line.end.saturating_sub(line.start)]
            .map(|time| short(Duration::from_secs(time)));
        let gpus = in_gpus(line.weight.min(WHOLE) * line.gpus.len() as u64);
        table.row([
            &line.owner,
            &line.holder,
            &gpus,
            &waited,
            &date(line.start),
            &ran,
            &line.ended.name(),
        ]);
    }
    print(&table.render())
}

pub fn usage(args: &Args) -> Result<()> {
    let mut sums: BTreeMap<String, (u64, f64, u64)> = BTreeMap::new();
    args.each(|line| {
        let (used, wait) = (args.gpu_seconds(&line), line.wait);
        let (jobs, seconds, waited) = sums.entry(line.owner).or_default();
        (*jobs, *seconds, *waited) = (*jobs + 1, *seconds + used, waited.saturating_add(wait));
    })?;
    let mut sums = Vec::from_iter(sums);
    sums.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    if args.json {
        let owner = |(owner, (jobs, seconds, waited)): &(String, (u64, f64, u64))| json!({"owner": owner, "jobs": jobs, "gpu_hours": hours(*seconds), "wait_seconds": waited});
        return print_json(&json!({"owners": sums.iter().map(owner).collect::<Value>()}));
    }
    let mut table = Table::new(if args.csv {
        ["owner", "jobs", "gpu_hours", "wait_seconds"]
    } else {
        ["OWNER", "JOBS", "GPU-HOURS", "WAITED"]
    });
    for (owner, (jobs, seconds, waited)) in &sums {
        match args.csv {
            true => table.row([owner, jobs, &hours(*seconds), waited]),
            false => table.row([
                owner,
                jobs,
                &format!("{:.1}", seconds / 3600.0),
                &short(Duration::from_secs(*waited)),
            ]),
        }
    }
    print(&if args.csv { table.csv()? } else { table.render() })
}

impl Args {
    /// Calls `take` for each job that the flags choose, those that are running included.
    fn each(&self, mut take: impl FnMut(Line)) -> Result<()> {
        let (ledger, owner) =
            (Ledger::open()?, self.owner.as_ref().map(|name| name.trim().to_lowercase()));
        collect_if_root(&ledger);
        history::read(&ledger, |line| {
            let is_in_time = self.since.is_none_or(|since| line.end >= since)
                && self.until.is_none_or(|until| line.start < until);
            if is_in_time && owner.as_ref().is_none_or(|name| *name == line.owner.to_lowercase()) {
                take(line);
            }
            Ok(())
        })
    }

    /// Only the part of a job that lies between `--since` and `--until` counts.
    fn gpu_seconds(&self, line: &Line) -> f64 {
        let seconds = line
            .end
            .min(self.until.unwrap_or(u64::MAX))
            .saturating_sub(line.start.max(self.since.unwrap_or(0)));
        seconds as f64 * line.gpus.len() as f64 * line.weight as f64 / WHOLE as f64
    }
}

fn hours(seconds: f64) -> f64 {
    (seconds / 3600.0 * 1e6).round() / 1e6
}

fn date(time: u64) -> String {
    // The formatter ends with the year 9999.
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.min(253_402_300_799)))
        .to_string()
}

fn parse_moment(text: &str) -> Result<u64> {
    let text = text.trim().to_uppercase();
    let absolute = ["", ":00", " 00:00:00"]
        .iter()
        .find_map(|rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok());
    let absolute =
        absolute.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map(|time| time.as_secs());
    let ago = || {
        text::duration(text.trim_end_matches("AGO"))
            .map(|ago| unix_time().saturating_sub(ago.as_secs()))
    };
    absolute
        .or_else(ago)
        .context("a time is a date such as 2026-12-01 or '2026-12-01 08:00', or a span such as 7d")
}
