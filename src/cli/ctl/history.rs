//! `rungpuctl history`, and the flags that it shares with `usage`. The names of its columns
//! are a promise to scripts.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use rungpu_linux::clock::unix_time;
use rungpu_runtime::config::{WHOLE, in_gpus};
use rungpu_runtime::share::history::Line;
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::text::{Quoted, Span};
use rungpu_runtime::typed::owners;
use serde_json::json;

use super::moment::{self, in_local_time, in_utc};
use crate::admin::history::{History, Query};
use crate::admin::wording;
use crate::cli::output::{JsonList, print_with};
use crate::table::{self, Columns, Csv};

#[derive(clap::Args)]
pub struct Args {
    /// From this time on: 7d (ago), yesterday, monday, 2026-12-01, or '2026-12-01 08:00'. It is local
    /// time unless it names a zone
    #[arg(long, value_name = "TIME", value_parser = moment::parse_past)]
    since: Option<u64>,
    /// Up to this time. A date alone is the midnight at which that day begins
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// The whole of this month, such as 2026-11
    #[arg(long, value_parser = moment::parse_month, conflicts_with_all = ["since", "until"])]
    month: Option<(u64, u64)>,
    /// Only this owner's jobs
    #[arg(long, value_parser = owners::name)]
    owner: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    pub(super) json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    pub(super) csv: bool,
}

impl Args {
    fn until(&self) -> Result<Option<u64>> {
        let Some(text) = &self.until else { return Ok(None) };
        let until = moment::parse_end_of_past(text, self.since);
        until.map(Some).with_context(|| format!("--until is {}", Quoted(text)))
    }

    pub(super) fn query(&self) -> Result<Query> {
        let (since, until) =
            if self.month.is_some() { self.month.unzip() } else { (self.since, self.until()?) };
        if let Some(since) = since {
            // What begins this very second is not empty.
            let until = until.unwrap_or_else(|| unix_time() + 1);
            moment::ensure_is_a_span("report", since, until, ["--since", "--until"])?;
        }
        Ok(Query { since, until, owner: self.owner.clone() })
    }
}

/// The last line of a table.
pub(super) fn covered(since: Option<u64>, until: Option<u64>) -> String {
    let since = since.map_or("the start of the history".into(), in_local_time);
    format!(
        "\nThis covers the time from {since} to {}.\n",
        in_local_time(until.unwrap_or_else(unix_time))
    )
}

/// The lines that have ended. The history is too long to be held in memory, so each is printed as
/// it is read.
struct Listing {
    history: History,
    query: Query,
}

pub fn history(args: &Args) -> Result<()> {
    let listing = Listing { history: History::open()?, query: args.query()? };
    print_with(|out| {
        if args.json {
            listing.as_json(out)
        } else if args.csv {
            listing.as_csv(out)
        } else {
            listing.as_table(out)
        }
    })
}

impl Listing {
    fn each(&self, mut each: impl FnMut(&Line) -> Result<()>) -> Result<()> {
        let each_ended =
            |line: &Line| if line.ended == Ending::Running { Ok(()) } else { each(line) };
        self.history.each(&self.query, each_ended)
    }

    fn as_json(&self, out: &mut dyn Write) -> Result<()> {
        let mut list = JsonList::begin(out, "jobs")?;
        self.each(|line| {
            list.push(&json!({
                "owner": line.owner,
                "holder": line.holder,
                "id": line.id,
                "gpus": line.gpus,
                "gpu_hours": hours(self.query.gpu_seconds(line)),
                "wait_seconds": line.wait,
                "start": line.start,
                "end": line.end,
                "ended": line.ended,
                "job": line.job(),
                "reason": line.reason,
                "exit_status": line.exit_status,
                "slurm_job": line.slurm_job,
                "vendor": line.vendor,
                "short_id": line.job().short_id(),
                "outside": line.is_outside,
            }))
        })?;
        list.end()
    }

    fn as_csv(&self, out: &mut dyn Write) -> Result<()> {
        let heading = [
            "owner",
            "holder",
            "id",
            "gpus",
            "gpu_hours",
            "wait_seconds",
            "start",
            "end",
            "ended",
            "job",
            "reason",
            "exit_status",
            "slurm_job",
            "outside",
        ];
        let mut csv = Csv::new(out, heading)?;
        self.each(|line| {
            csv.row([
                &line.owner,
                &line.holder,
                &line.id.as_deref().unwrap_or_default(),
                &line.gpus.join(" "),
                &hours(self.query.gpu_seconds(line)),
                &line.wait,
                &in_utc(line.start),
                &in_utc(line.end),
                &line.ended.name(),
                &line.job(),
                &line.reason.as_deref().unwrap_or_default(),
                &line.exit_status.map(|status| status.to_string()).unwrap_or_default(),
                &line.slurm_job.map(|number| number.to_string()).unwrap_or_default(),
                &line.is_outside,
            ])
        })?;
        csv.end()
    }

    /// It reads the lines twice: first for the widths of the columns.
    fn as_table(&self, out: &mut dyn Write) -> Result<()> {
        let heading = ["OWNER", "HOLDER", "GPUS", "WAITED", "START", "RAN", "ID", "ENDED", "WHY"]
            .map(String::from);
        let cells = |line: &Line| {
            table::cells([
                &line.owner,
                &with_slurm_job(&wording::job_name(&line.holder, line.is_outside), line.slurm_job),
                &in_gpus(line.weight.min(WHOLE) * line.gpus.len() as u64),
                &span(line.wait),
                &in_local_time(line.start),
                &span(line.end.saturating_sub(line.start)),
                &line.job().short_id(),
                &line.ended.name(),
                &why(line).unwrap_or_default(),
            ])
        };
        let mut columns = Columns::fitting(&heading);
        self.each(|line| {
            columns.fit(&cells(line));
            Ok(())
        })?;
        out.write_all(columns.line(&heading).as_bytes())?;
        self.each(|line| Ok(out.write_all(columns.line(&cells(line)).as_bytes())?))?;
        Ok(out.write_all(covered(self.query.since, self.query.until).as_bytes())?)
    }
}

pub fn with_slurm_job(holder: &str, number: Option<u32>) -> String {
    match number {
        Some(number) => format!("{holder} (Slurm job {number})"),
        None => holder.into(),
    }
}

/// The reason and the exit status, as far as the line has them.
pub fn why(line: &Line) -> Option<String> {
    match (&line.reason, line.exit_status) {
        (Some(reason), Some(status)) => Some(format!("{reason}; exit status {status}")),
        (Some(reason), None) => Some(reason.clone()),
        (None, Some(status)) => Some(format!("exit status {status}")),
        (None, None) => None,
    }
}

pub(super) fn hours(seconds: f64) -> f64 {
    (seconds / 3600.0 * 1e6).round() / 1e6
}

pub(super) fn span(seconds: u64) -> Span {
    Span(Duration::from_secs(seconds))
}
