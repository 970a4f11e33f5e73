//! Saying who stands in the way of a request.

use std::time::Duration;

use super::decide::{Policy, Unit, Want};
use super::life::State;
use super::survey::Entry;
use crate::gpu::Device;
use crate::request::Hold;

/// The most holders that one line names.
const MAX_NAMED: usize = 16;

/// The error for GPUs that exist, but that others hold.
#[derive(Debug)]
pub struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Refusal {
    pub(super) fn new(
        want: &Want,
        others: &[Entry],
        waited: Duration,
        policy: &Policy,
        option: &str,
    ) -> Self {
        let party = want.party();
        let free = party.available(&Vec::from_iter(others.iter().map(Entry::party))).len();
        let blocks =
            |entry: &&Entry| party.units.iter().any(|unit| entry.party().blocks(want.hold, unit));
        let mut obstacles = others.iter().filter(blocks);
        let capped =
            Some(policy.max_wait).filter(|cap| policy.wait.is_some_and(|wait| wait > *cap));
        let after =
            if waited.as_secs() == 0 { String::new() } else { format!(" after {}", short(waited)) };
        let mut advice = vec![match capped {
            Some(cap) => format!(
                "an engine cannot wait longer than {} (max-wait): queue with `rungpuctl run --wait \
             forever`",
                short(cap)
            ),
            None => format!("set {option} to queue"),
        }];
        if let Some(damaged) = obstacles.clone().find(|entry| entry.state == State::Damaged) {
            advice.push(format!(
                "`rungpuctl doctor` says whether it is safe to remove the damaged record {}",
                damaged.path()
            ));
        }
        let shares_all = |entry: &&Entry| {
            entry.hold() == Hold::Shared && entry.record.as_ref().is_ok_and(|r| r.wants_all)
        };
        if want.is_all && want.hold == Hold::Shared {
            advice.push("if this container only watches the GPUs, set RUNGPU_HOLD=monitor".into());
        } else if let Some(entry) = obstacles.find(shares_all) {
            advice.push(format!(
                "if {} only watches the GPUs, start it with RUNGPU_HOLD=monitor",
                entry.label()
            ));
        }
        let (wanted, holders) = (wanted(want), holders(want, others));
        Self(format!("{wanted} requested, {free} free{after}: {holders}; {}", advice.join("; ")))
    }
}

pub fn notice(want: &Want, obstacles: &[Entry]) -> String {
    format!("waiting for {}: {}", wanted(want), holders(want, obstacles))
}

/// A duration in its largest unit, as far as that says enough: `59s`, `4m`, `30h`, `12d`.
pub fn short(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}

fn wanted(want: &Want) -> String {
    match (want.count, want.candidates.as_slice()) {
        (Some(1), _) => "1 GPU".into(),
        (Some(count), _) => format!("{count} GPUs"),
        (None, [device]) => format!("GPU {device}"),
        (None, devices) => format!("GPUs {}", Device::list(devices)),
    }
}

/// `0-5 are held by train-a, 6 by eval-b (stuck for 4m), 7 is kept for waiting sweep-c`.
fn holders(want: &Want, obstacles: &[Entry]) -> String {
    let mut unexplained = want.candidates.clone();
    let mut groups: Vec<(Vec<Device>, &Entry)> = Vec::new();
    for entry in obstacles {
        let party = entry.party();
        let blocks = |device: &Device| party.blocks(want.hold, &Unit::of(device));
        // Every holder must end, so each is named. Of the waiters, the first is enough.
        let among = if entry.name.is_waiting() { &unexplained } else { &want.candidates };
        let devices: Vec<Device> = among.iter().copied().filter(blocks).collect();
        unexplained.retain(|device| !blocks(device));
        groups.extend((!devices.is_empty()).then_some((devices, entry)));
    }
    groups.sort_by_key(|(devices, entry)| {
        (entry.name.is_waiting(), devices.first().map(|d| (d.gpu.index, d.mig.map(|mig| mig.slot))))
    });

    let describe = |(position, (devices, entry)): (usize, &(Vec<Device>, &Entry))| {
        let verb = if devices.len() == 1 { "is" } else { "are" };
        let link = match position {
            _ if entry.name.is_waiting() => format!("{verb} kept for waiting"),
            0 => format!("{verb} held by"),
            _ => "by".into(),
        };
        let note = match entry.state {
            State::Stuck(time) => format!(" (stuck for {})", short(time)),
            State::Ending => " (ending)".into(),
            _ => String::new(),
        };
        format!("{} {link} {}{note}", Device::list(devices), entry.label())
    };
    let mut parts: Vec<String> = groups.iter().enumerate().take(MAX_NAMED).map(describe).collect();
    parts.extend(
        (groups.len() > MAX_NAMED).then(|| format!("and {} more", groups.len() - MAX_NAMED)),
    );
    parts.join(", ")
}
