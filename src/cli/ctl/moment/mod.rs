//! Dates and times, as people type them and as we print them. Both are in local time.

mod words;

use anyhow::{Context, Result, ensure};
use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, ZonedDateTime};

use words::{Direction, Reader};

const FORMAT: &str = "%a %Y-%m-%d %H:%M %Z";

/// A time in seconds since 1970. A span, a weekday or a date without a year counts back from now.
pub fn parse_past(text: &str) -> Result<u64> {
    Reader::new(now(), Direction::Back).read(text)
}

/// The same, but they count ahead.
pub fn parse_future(text: &str) -> Result<u64> {
    Reader::new(now(), Direction::Ahead).read(text)
}

/// The start of a booking.
pub fn parse_start(text: &str) -> Result<u64> {
    let start = parse_future(text)?;
    let now = seconds(Timestamp::now());
    ensure!(
        start + words::A_MOMENT > now,
        "that is {}, which is in the past",
        in_local_time(start)
    );
    Ok(start.max(now))
}

/// The end of what begins at `start`, so that `12:00` is the first noon after that.
pub fn parse_end(text: &str, start: u64) -> Result<u64> {
    Reader::new(now(), Direction::Ahead).recurring_after(local(start)).read(text)
}

/// The end of a report. In `--since monday --until friday` it is the Friday after that Monday.
pub fn parse_end_of_past(text: &str, since: Option<u64>) -> Result<u64> {
    let until = parse_past(text)?;
    match since {
        Some(since) if until <= since => {
            Reader::new(now(), Direction::Back).recurring_after(local(since)).read(text)
        }
        _ => Ok(until),
    }
}

/// The first second of a month such as `2026-11`, and that of the next.
pub fn parse_month(text: &str) -> Result<(u64, u64)> {
    let bounds = || {
        let first = Date::strptime("%Y-%m-%d", format!("{}-01", text.trim())).ok()?;
        let start =
            |day: Date| Some(seconds(day.to_zoned_datetime(TimeZone::system()).ok()?.timestamp()));
        start(first).zip(start(first.checked_add(1.month()).ok()?)).filter(|_| first.year() >= 1970)
    };
    bounds().context("a month is such as 2026-11")
}

/// `what` is the thing that has this span, and `flags` are those that give its ends.
pub fn ensure_is_a_span(what: &str, since: u64, until: u64, flags: [&str; 2]) -> Result<()> {
    let [start, end] = flags;
    ensure!(
        since < until,
        "the {what} would begin at {} and end at {}; give a {start} that is before {end}",
        in_local_time(since),
        in_local_time(until)
    );
    Ok(())
}

fn now() -> ZonedDateTime {
    Timestamp::now().to_zoned_datetime(TimeZone::system())
}

fn local(time: u64) -> ZonedDateTime {
    timestamp(time).to_zoned_datetime(TimeZone::system())
}

fn seconds(time: Timestamp) -> u64 {
    time.as_second().try_into().unwrap_or(0)
}

/// `2026-12-01T08:00:00Z`.
pub fn in_utc(time: u64) -> String {
    timestamp(time).strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// `Tue 2026-12-01 09:00 CET`.
pub fn in_local_time(time: u64) -> String {
    local(time).strftime(FORMAT).to_string()
}

/// The times between these two that an axis should name, in local time: each day, or each full hour
/// of a short span.
pub fn marks(since: u64, until: u64) -> Vec<(u64, String)> {
    const HOUR: u64 = 3600;
    const MAX_MARKS: usize = 400;
    let is_short = until - since <= 36 * HOUR;
    let Ok(mut mark) = local(since).start_of_day() else {
        return Vec::new();
    };
    let mut marks = Vec::new();
    while seconds(mark.timestamp()) < until && marks.len() < MAX_MARKS {
        let format = if is_short && mark.hour() != 0 { "%H:%M" } else { "%a %d" };
        if seconds(mark.timestamp()) >= since {
            marks.push((seconds(mark.timestamp()), mark.strftime(format).to_string()));
        }
        let Ok(next) = mark.checked_add(if is_short { 1.hour() } else { 1.day() }) else { break };
        mark = next;
    }
    marks
}

fn timestamp(time: u64) -> Timestamp {
    let time = i64::try_from(time).ok().and_then(|time| Timestamp::from_second(time).ok());
    time.unwrap_or(Timestamp::MAX)
}
