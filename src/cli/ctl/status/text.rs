//! The status for a person.

use std::time::Duration;

use super::{Row, Status, holder_state, user};
use crate::cli::ctl::table::{Table, memory};
use crate::gpu::Device;
use crate::lease::{Entry, State, short};
use crate::linux::sys::unix_time;
use crate::text::OneLine;

/// Older failures are in the system's log.
const RECENT: Duration = Duration::from_secs(24 * 3600);

pub fn render(status: &Status) -> String {
    let fault = |(part, why): &(_, String)| format!("The {part} is broken: {}\n", OneLine(why));
    let sections = [
        gpus(status),
        status.faults.iter().map(fault).collect(),
        queue(status),
        damage(status),
        failures(status),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn gpus(status: &Status) -> String {
    let mut table =
        Table::new(["GPU", "MODEL", "MEMORY", "STATE", "HOLDER", "USER", "HOLD", "AGE"]);
    let present = status.rows.iter().map(|row| {
        let device = row.device;
        let gpu = [device.to_string(), device.model(), memory(device.memory()), state(row)];
        (device.gpu.index, gpu, occupants(row))
    });
    let missing = status.host.missing.iter().map(|gpu| {
        let cells = [&gpu.index.to_string(), "-", "-", gpu.state()].map(String::from);
        (gpu.index, cells, status.holders_of(gpu).into_iter().map(holder).collect())
    });
    let unknown = status.holders_of_unknown_gpus().map(|(uuid, entry)| {
        (u32::MAX, ["?", uuid, "-", "held"].map(String::from), vec![holder(entry)])
    });
    let mut all = Vec::from_iter(present.chain(missing).chain(unknown));
    all.sort_by_key(|(index, ..)| *index);
    for (_, mut gpu, mut occupants) in all {
        if occupants.is_empty() {
            occupants.push(["-", "", "", ""].map(String::from));
        }
        for [holder, user, hold, age] in occupants {
            // Further holders go on lines of their own.
            let [index, model, size, state] = std::mem::take(&mut gpu);
            table.row([&index, &model, &size, &state, &holder, &user, &hold, &age]);
        }
    }
    table.render()
}

fn holder(entry: &Entry) -> [String; 4] {
    [entry.label().into(), user(entry), entry.hold().to_string(), age(entry)]
}

fn state(row: &Row) -> String {
    let stuck = row.holders.iter().find_map(|entry| match entry.state {
        State::Stuck(time) if row.state() == "stuck" => Some(format!("stuck {}", short(time))),
        _ => None,
    });
    let kept = row.kept_for.filter(|_| row.state() == "kept");
    let kept = kept.map(|waiter| format!("kept for {}", waiter.label()));
    stuck.or(kept).unwrap_or_else(|| row.state().into())
}

fn occupants(row: &Row) -> Vec<[String; 4]> {
    // A MIG device's holder is shown there, not at its GPU as well.
    let named = |entry: &&Entry| row.device.mig.is_some() || entry.names(&row.device);
    let outsiders = row
        .outsiders
        .iter()
        .map(|(pid, name)| [format!("{name}[{pid}]"), "-".into(), "no lease".into(), "-".into()]);
    row.holders.iter().copied().filter(named).map(holder).chain(outsiders).collect()
}

fn queue(status: &Status) -> String {
    let mut table = Table::new(["QUEUE", "WAITER", "USER", "WANTS", "HOLD", "AGE", "STATE"]);
    for (place, entry) in (1..).zip(status.queue) {
        let count = entry.record.as_ref().map_or(0, |record| record.count);
        let among: Vec<Device> =
            status.host.devices().filter(|device| entry.names(device)).collect();
        let wants = format!("{count} of {}", Device::list(&among));
        table.row([
            &place,
            &entry.label(),
            &user(entry),
            &wants,
            &entry.hold(),
            &age(entry),
            &holder_state(entry),
        ]);
    }
    if status.queue.is_empty() { String::new() } else { table.render() }
}

fn damage(status: &Status) -> String {
    let damaged = status
        .holders
        .iter()
        .filter_map(|entry| Some((entry.path(), entry.record.as_ref().err()?)));
    let line = |(path, why)| {
        format!(
            "{path} is damaged ({}). `rungpuctl doctor` says what to do.\n",
            OneLine(&format!("{why:#}"))
        )
    };
    damaged.map(line).collect()
}

fn failures(status: &Status) -> String {
    let mut table = Table::new(["FAILED", "AGO", "ERROR"]);
    let ago = |time| Duration::from_secs(unix_time().saturating_sub(time));
    let recent: Vec<_> =
        status.failures.iter().filter(|failure| ago(failure.time) < RECENT).collect();
    for failure in &recent {
        table.row([&failure.container, &short(ago(failure.time)), &failure.message]);
    }
    if recent.is_empty() { String::new() } else { table.render() }
}

fn age(entry: &Entry) -> String {
    entry.record.as_ref().map_or("-".into(), |record| short(record.age()))
}
