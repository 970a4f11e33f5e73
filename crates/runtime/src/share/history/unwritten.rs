//! From the records of leases, running or ended, to the lines that the history does not have yet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rungpu_linux::clock::{self, since_boot};
use rungpu_linux::user;

use super::files;
use super::line::{GrantKey, Line, VERSION};
use super::overlaps::{Overlaps, Stretch};
use crate::request::Token;
use crate::share::lease::Owner;
use crate::share::lease::ledger::ended::{self, Ending};
use crate::share::lease::ledger::{Ledger, Record, Role};
use crate::text::cut;

/// A line is a member's word, so its size is bounded.
const MAX_GPUS: usize = 256;

#[derive(Default)]
pub struct Unwritten {
    /// The lines of the grants that are over, in the order of their ends.
    pub ended: Vec<Line>,
    /// The lines of those that still hold some GPU.
    pub open: Vec<Line>,
    /// The files that can go once `ended` is written.
    pub sources: Vec<PathBuf>,
    /// Those whose records are running. A line is known by its owner, who must keep their name.
    pub users: BTreeSet<u32>,
}

/// One lease. A run and the containers that joined it have one each, on the GPUs of one grant.
struct Part {
    record: Record,
    ending: Ending,
    reason: Option<String>,
    /// How long ago it ended.
    ago: Duration,
    sources: Vec<PathBuf>,
}

impl Unwritten {
    pub fn find(ledger: &Ledger) -> Result<Self> {
        let mut grants: BTreeMap<GrantKey, Vec<Part>> = BTreeMap::new();
        let mut add = |token: Token, owner: &Owner, part: Part| {
            let grant = part.record.grant(token);
            grants.entry((grant, owner.name.clone())).or_default().push(part);
        };
        // In this order: a record that moves between the two is then seen twice, and not missed.
        let running = ledger.holders()?;
        let (over, strays) = ended::read_all();
        let users = running.iter().map(|entry| entry.uid).collect();
        let mut damaged = BTreeSet::new();
        for entry in running {
            let token = entry.token();
            let Ok(record) = entry.record else {
                damaged.insert(token);
                continue;
            };
            let part = Part {
                record,
                ending: Ending::Running,
                reason: None,
                ago: Duration::ZERO,
                sources: Vec::new(),
            };
            add(token, &entry.owner, part);
        }
        for ended::Ended { token, record, owner, ending, reason, ago, files } in over {
            add(token, &owner, Part { record, ending, reason, ago, sources: files });
        }

        let mut unwritten = Self { sources: strays, users, ..Self::default() };
        for line in
            files::open_lines()?.into_iter().filter(|line| !grants.contains_key(&line.grant()))
        {
            if damaged.contains(&line.lease) {
                unwritten.open.push(line);
            } else {
                unwritten.ended.push(closed(line));
            }
        }
        let overlaps = Overlaps::among(stretches(&grants));
        for (grant, parts) in &grants {
            let lines = lines_of(grant, parts, &overlaps);
            if parts.iter().any(|part| part.ending == Ending::Running) {
                unwritten.open.extend(lines);
            } else {
                unwritten.ended.extend(lines);
                unwritten.sources.extend(parts.iter().flat_map(|part| part.sources.clone()));
            }
        }
        unwritten.ended.sort_by_key(|line| (line.end, line.start));
        Ok(unwritten)
    }
}

/// A line that was open when root last looked, and of whose lease there is now no trace.
fn closed(line: Line) -> Line {
    if line.ended != Ending::Running {
        return line;
    }
    // An ordinary user cannot move root's records, so does not find those that have just ended.
    let is_of_this_boot = line.end >= clock::date_ago(since_boot());
    let ended = if is_of_this_boot && !user::is_admin() { Ending::Exited } else { Ending::Reboot };
    Line { ended, ..line }
}

/// Each GPU of a grant is charged once, until the last lease on it has ended. The GPUs that end
/// together make one line.
fn lines_of<'a>(grant: &'a GrantKey, parts: &'a [Part], overlaps: &Overlaps<'a>) -> Vec<Line> {
    let (lease, owner) = grant;
    let Some(first) = first_of(parts) else { return Vec::new() };
    let start = first.record.start_date();
    let mut gpus = Vec::new();
    for uuid in parts.iter().flat_map(|part| &part.record.devices) {
        if !gpus.contains(&uuid) && gpus.len() < MAX_GPUS {
            gpus.push(uuid);
        }
    }
    let mut by_end: BTreeMap<(u64, Ending), Vec<&String>> = BTreeMap::new();
    for uuid in gpus {
        let on_it = Vec::from_iter(parts.iter().filter(|part| part.record.devices.contains(uuid)));
        let (mut end, ended) = end_of(&on_it);
        if let Some(taken_over) = overlaps.taken_over(grant, first.record.job, uuid) {
            end = end.min(taken_over.max(start));
        }
        by_end.entry((end, ended)).or_default().push(uuid);
    }

    let job = Some(first.record.job).filter(|job| job != lease);
    let mut wait = first.record.terms.waited;
    let mut lines = Vec::new();
    for ((end, ended), gpus) in by_end {
        // People know a job by its container, if it has one.
        let mut containers =
            parts.iter().map(|part| &part.record).filter(|record| !record.is_run());
        let named =
            containers.rfind(|record| gpus.iter().any(|uuid| record.devices.contains(uuid)));
        let named = named.unwrap_or(&first.record);
        lines.push(Line {
            version: VERSION,
            lease: *lease,
            owner: owner.clone(),
            holder: cut(&named.label, 256),
            id: named.id.as_ref().map(|id| cut(id, 256)),
            vendor: first.record.terms.vendor,
            gpus: gpus.iter().map(|uuid| cut(uuid, 64)).collect(),
            weight: first.record.weight(),
            wait: std::mem::take(&mut wait),
            start: start.min(end),
            end,
            ended,
            reason: parts
                .iter()
                .filter(|part| part.ending == ended)
                .find_map(|part| part.reason.clone()),
            exit_status: first.record.terms.exit_status,
            slurm_job: named.terms.slurm_job,
            is_outside: first.record.role == Role::Outside,
            job,
        });
    }
    lines
}

fn stretches(grants: &BTreeMap<GrantKey, Vec<Part>>) -> Vec<Stretch<'_>> {
    let mut stretches = Vec::new();
    for (grant, parts) in grants {
        let Some(first) = first_of(parts) else { continue };
        let job = first.record.job;
        let start = first.record.start_date();
        for part in parts {
            for gpu in &part.record.devices {
                stretches.push(Stretch { grant, job, gpu, start, ended_ago: part.ago });
            }
        }
    }
    stretches
}

/// The lease that the others of its grant have joined.
fn first_of(parts: &[Part]) -> Option<&Part> {
    parts.iter().find(|part| part.record.is_run()).or(parts.first())
}

/// When and how the last of these leases on one GPU ended.
fn end_of(parts: &[&Part]) -> (u64, Ending) {
    let Some(last) = parts.iter().min_by_key(|part| part.ago) else { return (0, Ending::Exited) };
    // A GPU that was detached from a container, and stayed with its run, did not end that way.
    let endings = parts.iter().map(|part| part.ending).filter(|it| *it != Ending::Detached);
    (clock::date_ago(last.ago), endings.fold(last.ending, Ending::max))
}
