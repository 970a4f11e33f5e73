//! Asking the history questions, with few of its lines in memory at a time.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use anyhow::Result;
use rungpu_runtime::config::WHOLE;
use rungpu_runtime::share::history::Line;
use rungpu_runtime::share::history::unwritten::Unwritten;
use rungpu_runtime::share::history::{collect_if_root, files};
use rungpu_runtime::share::lease::ledger::Ledger;
use rungpu_runtime::share::lease::naming::Match;

use super::outside_time::OutsideTime;

#[derive(Default)]
pub struct Query {
    /// In seconds since 1970, as is `until`.
    pub since: Option<u64>,
    pub until: Option<u64>,
    pub owner: Option<String>,
}

/// What one owner has used.
#[derive(Default)]
pub struct Usage {
    pub owner: String,
    pub jobs: u64,
    pub gpu_seconds: f64,
    /// Those of them that were used without a lease.
    pub outside_seconds: f64,
    pub wait_seconds: u64,
    /// In seconds since 1970.
    pub first_start: Option<u64>,
}

impl Usage {
    pub fn total(all: &[Self]) -> Self {
        Self {
            owner: "(total)".into(),
            jobs: all.iter().map(|usage| usage.jobs).sum(),
            gpu_seconds: all.iter().fold(0.0, |sum, usage| sum + usage.gpu_seconds),
            outside_seconds: all.iter().fold(0.0, |sum, usage| sum + usage.outside_seconds),
            wait_seconds: all.iter().map(|usage| usage.wait_seconds).fold(0, u64::saturating_add),
            first_start: all.iter().filter_map(|usage| usage.first_start).min(),
        }
    }
}

pub struct History {
    unwritten: Unwritten,
}

impl History {
    /// For root, this also brings the files up to date.
    pub fn open() -> Result<Self> {
        let ledger = Ledger::open()?;
        collect_if_root(&ledger);
        Ok(Self { unwritten: Unwritten::find(&ledger)? })
    }

    /// Calls `each` for every line that the query chooses, the oldest first and the running last.
    pub fn each(&self, query: &Query, mut each: impl FnMut(&Line) -> Result<()>) -> Result<()> {
        let owner = query.owner.as_ref().map(|name| name.trim().to_lowercase());
        let mut offer = |line: &Line| {
            let is_owners = owner.as_ref().is_none_or(|name| *name == line.owner.to_lowercase());
            if is_owners && query.overlaps(line) { each(line) } else { Ok(()) }
        };
        let unwritten = self.unwritten.ended.iter().chain(&self.unwritten.open);
        let mut pending = BTreeSet::from_iter(unwritten.clone().map(Line::grant));
        files::each_line(query.since.unwrap_or(0)..=query.until.unwrap_or(u64::MAX), |line| {
            // Root may have collected it meanwhile.
            if !pending.is_empty() {
                pending.remove(&line.grant());
            }
            offer(&line)
        })?;
        unwritten.filter(|line| pending.contains(&line.grant())).try_for_each(offer)
    }

    /// The line that ended last of those with this name or id, or else with a container's id that
    /// begins so.
    pub fn last_named(&self, name: &str) -> Result<Option<Line>> {
        let mut last: Option<((Match, u64), Line)> = None;
        self.each(&Query::default(), |line| {
            if let Some(rank) = line.names().matches(name).map(|how| (how, line.end))
                && last.as_ref().is_none_or(|(best, _)| *best <= rank)
            {
                last = Some((rank, line.clone()));
            }
            Ok(())
        })?;
        Ok(last.map(|(_, line)| line))
    }

    pub fn has_name(&self, name: &str) -> Result<bool> {
        Ok(self.last_named(name)?.is_some_and(|line| line.holder == name))
    }

    /// The sums of each owner, running jobs included, with the largest first.
    pub fn usage(&self, query: &Query) -> Result<Vec<Usage>> {
        // Names that differ only in case are one owner, as they are for a quota.
        let mut by_owner: BTreeMap<String, Usage> = BTreeMap::new();
        let hasher = RandomState::new();
        let mut counted_jobs = HashSet::new();
        let mut outside = OutsideTime::default();
        self.each(query, |line| {
            let key = line.owner.to_lowercase();
            let is_new_job = counted_jobs.insert(hasher.hash_one((line.job(), &key)));
            let usage = by_owner
                .entry(key)
                .or_insert_with(|| Usage { owner: line.owner.clone(), ..Usage::default() });
            usage.first_start = usage.first_start.into_iter().chain([line.start]).min();
            usage.jobs += u64::from(is_new_job);
            if line.is_outside {
                outside.add_outside(line, query.span(line));
            } else {
                usage.gpu_seconds += query.gpu_seconds(line);
            }
            usage.wait_seconds = usage.wait_seconds.saturating_add(line.wait);
            Ok(())
        })?;
        if !outside.is_empty() {
            self.each(query, |line| {
                if !line.is_outside {
                    outside.add_leased(line, query.span(line));
                }
                Ok(())
            })?;
        }
        let mut usages = Vec::from_iter(by_owner.into_values());
        for usage in &mut usages {
            usage.outside_seconds = outside.seconds_of(&usage.owner) as f64;
            usage.gpu_seconds += usage.outside_seconds;
        }
        usages.sort_by(|a, b| b.gpu_seconds.total_cmp(&a.gpu_seconds));
        Ok(usages)
    }
}

impl Query {
    /// Only the part of a line that lies between `since` and `until` counts.
    fn span(&self, line: &Line) -> Range<u64> {
        line.start.max(self.since.unwrap_or(0))..line.end.min(self.until.unwrap_or(u64::MAX))
    }

    pub fn gpu_seconds(&self, line: &Line) -> f64 {
        let Range { start, end } = self.span(line);
        let gpus = line.gpus.len() as f64 * line.weight as f64 / WHOLE as f64;
        end.saturating_sub(start) as f64 * gpus
    }

    fn overlaps(&self, line: &Line) -> bool {
        self.since.is_none_or(|since| line.end >= since)
            && self.until.is_none_or(|until| line.start < until)
    }
}
