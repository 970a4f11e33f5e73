//! `rungpuctl drain`, `reserve` and `resume`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use rungpu_linux::clock::unix_time;
use rungpu_runtime::config::Config;
use rungpu_runtime::request::DeviceList;
use rungpu_runtime::share::lease::rules::Booking;
use rungpu_runtime::text::{OneLine, Quoted, Span, shell_word};
use rungpu_runtime::typed::{Owners, span};

use super::moment::{self, in_local_time};
use super::parse_reason;
use crate::admin::drains::{self, Change, InTheWay, Overlap, Reservation};
use crate::cli::output::print;

const JOBS_GO_ON: &str = "Jobs that are running there go on; `rungpuctl status` shows them.";

#[derive(clap::Args)]
pub struct Gpus {
    /// Indexes, ranges such as 0-3, UUIDs or PCI bus ids with commas between them, or `all`
    gpus: String,
}

#[derive(clap::Args)]
pub struct Drain {
    #[command(flatten)]
    gpus: Gpus,
    /// Why, for `status` and for those who are refused
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    reason: Option<String>,
}

#[derive(clap::Args)]
pub struct Reserve {
    #[command(flatten)]
    drain: Drain,
    /// The only owners whose jobs may start on them, such as ann or ann,bob or @staff
    #[arg(long = "for", value_name = "OWNERS")]
    owners: Owners,
    /// For how long, such as 2d
    #[arg(long, value_name = "TIME", value_parser = span::limit, required_unless_present = "until")]
    time: Option<Duration>,
    /// Until when, such as friday or 18:00
    #[arg(long, value_name = "WHEN", conflicts_with = "time")]
    until: Option<String>,
    /// Book them from this time on, such as 'tomorrow 9:00' or '2027-01-15 18:00'. It is local time
    /// unless it names a zone. Without this they are reserved from now
    #[arg(long, value_name = "WHEN", value_parser = moment::parse_start)]
    from: Option<u64>,
}

#[derive(clap::Args)]
pub struct Resume {
    #[command(flatten)]
    gpus: Gpus,
    /// Cancel only the reservations of these owners, those of the future included
    #[arg(long = "for", value_name = "OWNERS")]
    owners: Option<Owners>,
}

impl Reserve {
    fn time(&self) -> Result<Duration> {
        let Some(until) = &self.until else { return self.time.context("give --time or --until") };
        let from = self.from.unwrap_or_else(unix_time);
        let until = moment::parse_end(until, from)
            .with_context(|| format!("--until is {}", Quoted(until)))?;
        moment::ensure_is_a_span("reservation", from, until, ["--from", "--until"])?;
        Ok(Duration::from_secs(until - from))
    }
}

impl Gpus {
    fn list(&self) -> Result<DeviceList> {
        DeviceList::typed_with_gpus("the list", &self.gpus)
    }
}

pub fn drain(args: &Drain, config: &Config) -> Result<()> {
    let mut lines = Vec::new();
    let changes = drains::drain(&args.gpus.list()?, args.reason.clone(), config)?;
    for change in &changes {
        lines.push(format!("GPU {} is drained{}.", change.gpu.name, bracketed(&args.reason)));
        lines.extend(replaced(change));
    }
    lines.push(JOBS_GO_ON.into());
    for (name, owner) in drains::outside_jobs_on(&changes)? {
        lines.push(format!(
            "{name} of {owner} computes there without a lease. To end it: `rungpuctl evict {}`.",
            shell_word(&name)
        ));
    }
    print_lines(&lines)
}

pub fn reserve(args: &Reserve, config: &Config) -> Result<()> {
    let Reserve { owners, from, drain, .. } = args;
    let time = args.time()?;
    let reservation =
        Reservation { owners: owners.clone(), from: *from, time, reason: drain.reason.clone() };
    let changes = match drains::reserve(&drain.gpus.list()?, &reservation, config) {
        Ok(changes) => changes,
        Err(error) => return explain_overlap(error),
    };
    let state = match from {
        Some(from) => booked(&owners.to_string(), *from, from.saturating_add(time.as_secs())),
        None => format!("reserved for {owners} for another {}", Span(time)),
    };
    let mut lines = Vec::new();
    for change in &changes {
        lines.push(format!("GPU {} is {state}{}.", change.gpu.name, bracketed(&drain.reason)));
        lines.extend(replaced(change));
    }
    for InTheWay { name, owner, time_left } in drains::in_the_way(&changes, &reservation, config)? {
        let how_long = match time_left {
            Some(left) => format!("may run for another {}", Span(left)),
            None => "has no time limit".into(),
        };
        lines.push(format!(
            "{name} of {owner} is in the way, and {how_long}. It goes on unless you end it: \
             `rungpuctl evict {}`.",
            shell_word(&name)
        ));
    }
    print_lines(&lines)
}

fn explain_overlap(error: anyhow::Error) -> Result<()> {
    let Some(Overlap { gpu, owner, from, until }) = error.downcast_ref() else { return Err(error) };
    bail!(
        "{error} from {} to {}; choose another GPU or time, or cancel that with `rungpuctl resume \
         {gpu} --for {}`",
        in_local_time(*from),
        in_local_time(*until),
        shell_word(owner)
    )
}

pub fn resume(args: &Resume, config: &Config) -> Result<()> {
    let list = args.gpus.list()?;
    let changes = drains::resume(&list, args.owners.as_ref(), config)?;
    let mut lines = Vec::new();
    for Change { gpu, lifted, cancelled, kept, stays } in &changes {
        let gpu = &gpu.name;
        if let Some(lifted) = lifted {
            lines.push(format!(
                "GPU {gpu} is open to everybody again. It was {}.",
                lifted.describe()
            ));
        }
        for booking in cancelled {
            lines.push(format!("GPU {gpu} is no longer {}.", describe(booking)));
        }
        if let Some(restriction) = stays {
            lines.push(format!("GPU {gpu} stays {}.", restriction.describe()));
        } else if lifted.is_none() && cancelled.is_empty() && list != DeviceList::All {
            lines.push(match &args.owners {
                Some(owner) => format!("GPU {gpu} was not reserved for {owner}."),
                None => format!("GPU {gpu} was neither drained nor reserved."),
            });
        }
        lines.extend(kept.iter().map(|booking| format!("GPU {gpu} stays {}.", describe(booking))));
    }
    if lines.is_empty() {
        lines.push("There was nothing to resume.".into());
    }
    print_lines(&lines)
}

/// `booked for ann from … to … (the deadline)`.
pub fn describe(booking: &Booking) -> String {
    booked(&booking.owner, booking.from, booking.until) + &bracketed(&booking.reason)
}

fn booked(owner: &str, from: u64, until: u64) -> String {
    format!("booked for {owner} from {} to {}", in_local_time(from), in_local_time(until))
}

fn replaced(change: &Change) -> Option<String> {
    let old = change.lifted.as_ref()?;
    Some(format!("That replaces what it was before: {}.", old.describe()))
}

fn bracketed(reason: &Option<String>) -> String {
    reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default()
}

fn print_lines(lines: &[String]) -> Result<()> {
    print(&String::from_iter(lines.iter().map(|line| format!("{}\n", OneLine(line)))))
}
