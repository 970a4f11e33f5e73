//! For each GPU, who has had it, who has it and until when, and who has booked it.

use std::rc::Rc;

use anyhow::Result;
use rungpu_linux::clock;
use rungpu_runtime::gpu::MissingGpu;
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::share::lease::rules::{Booking, Restriction};
use serde::{Serialize, Serializer};

use super::history::{History, Query};
use super::status::{Listed, Status};
use super::wording;

/// The names of these fields are JSON keys, and a promise to scripts. Times are in seconds since
/// 1970.
#[derive(Serialize)]
pub struct Timeline {
    pub since: u64,
    pub until: u64,
    pub now: u64,
    pub gpus: Vec<Track>,
}

#[derive(Serialize)]
pub struct Track {
    /// Its index, as commands take it.
    pub gpu: String,
    pub uuid: String,
    /// By their start. A job with many GPUs is in memory once.
    #[serde(serialize_with = "shared_spans")]
    pub spans: Vec<Rc<Span>>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Span {
    pub kind: Kind,
    pub owner: Option<String>,
    /// The job's.
    pub name: Option<String>,
    pub start: u64,
    /// `None` if nothing limits it.
    pub end: Option<u64>,
    pub reason: Option<String>,
}

/// Where two cover the same time, the later one here is drawn.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Drained,
    Ended,
    Running,
    /// A reservation that is in force, or a booking.
    Reserved,
}

impl Timeline {
    pub fn new(status: &Status, since: u64, until: u64) -> Result<Self> {
        let mut placed = Vec::new();
        for row in status.rows() {
            let gpu = row.device.gpu;
            let spans = spans_to_come(&row.holders, row.restriction, &row.bookings);
            let track =
                Track { gpu: row.device.to_string(), uuid: row.device.uuid().into(), spans };
            placed.push(((gpu.is_secondary, gpu.index), track));
        }
        for missing in &status.facts.host.missing {
            placed
                .push(((missing.is_secondary, missing.index), Track::of_missing(missing, status)));
        }
        placed.sort_by_key(|(place, _)| *place);
        let mut gpus = Vec::from_iter(placed.into_iter().map(|(_, track)| track));
        let query = Query { since: Some(since), until: Some(until), owner: None };
        History::open()?.each(&query, |line| {
            let only_watched = line.weight == 0;
            if line.ended == Ending::Running || only_watched {
                return Ok(());
            }
            let span = Rc::new(Span {
                kind: Kind::Ended,
                owner: Some(line.owner.clone()),
                name: Some(line.holder.clone()),
                start: line.start,
                end: Some(line.end),
                reason: line.reason.clone(),
            });
            for track in gpus.iter_mut().filter(|track| line.gpus.contains(&track.uuid)) {
                track.spans.push(Rc::clone(&span));
            }
            Ok(())
        })?;
        for track in &mut gpus {
            track
                .spans
                .retain(|span| span.start < until && span.end.is_none_or(|end| end >= since));
            track.spans.sort_by_key(|span| span.start);
        }
        Ok(Self { since, until, now: clock::unix_time(), gpus })
    }
}

impl Track {
    fn of_missing(gpu: &MissingGpu, status: &Status) -> Self {
        let uuid = gpu.uuid.clone().unwrap_or_default();
        let restrictions = &status.facts.restrictions;
        let mut bookings = Vec::from_iter(&restrictions.bookings);
        bookings.retain(|booking| booking.gpu == uuid && !booking.has_begun());
        let spans =
            spans_to_come(&status.holders_of(gpu), restrictions.current.get(&uuid), &bookings);
        Self { gpu: gpu.name(), uuid, spans }
    }
}

/// What is on a GPU now, and what is booked.
fn spans_to_come(
    holders: &[&Listed],
    restriction: Option<&Restriction>,
    bookings: &[&Booking],
) -> Vec<Rc<Span>> {
    let mut spans = Vec::new();
    for holder in holders.iter().filter(|holder| !holder.entry.is_monitor()) {
        let Some(record) = holder.entry.record() else { continue };
        spans.push(Span {
            kind: Kind::Running,
            owner: Some(holder.entry.owner.name.clone()),
            name: Some(wording::job_name(&record.label, holder.entry.is_outside())),
            start: record.start_date(),
            end: holder.time_left().map(clock::date_in),
            reason: None,
        });
    }
    if let Some(restriction) = restriction {
        spans.push(Span {
            kind: if restriction.is_drain() { Kind::Drained } else { Kind::Reserved },
            owner: restriction.owner.clone(),
            name: None,
            start: restriction.since,
            end: restriction.time_left.map(clock::date_in),
            reason: restriction.reason.clone(),
        });
    }
    for booking in bookings {
        spans.push(Span {
            kind: Kind::Reserved,
            owner: Some(booking.owner.clone()),
            name: None,
            start: booking.from,
            end: Some(booking.until),
            reason: booking.reason.clone(),
        });
    }
    spans.into_iter().map(Rc::new).collect()
}

fn shared_spans<S: Serializer>(spans: &[Rc<Span>], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(spans.iter().map(Rc::as_ref))
}
