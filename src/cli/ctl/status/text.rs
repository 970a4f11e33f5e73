//! The status for a person.

use std::time::Duration;

use rungpu_linux::clock::unix_time;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::share::lease::ledger::State;
use rungpu_runtime::share::lease::rules::Turn;
use rungpu_runtime::share::outside::Outsider;
use rungpu_runtime::text::{OneLine, Span};

use crate::admin::status::{Fault, GpuState, Listed, Row, Status};
use crate::admin::wording;
use crate::cli::ctl::{drain, history};
use crate::table::{Table, memory, span};

/// Older failures are in the system's log.
const RECENT: Duration = Duration::from_secs(24 * 3600);

/// A GPU's lines in the table.
struct Block {
    /// Whether its vendor is not the first, and its index.
    place: (bool, u32),
    /// GPU, MODEL, USE, MEMORY and STATE.
    gpu: [String; 5],
    /// HOLDER, OWNER, HOLD, AGE, IDLE, LEFT and ID, for each who is on it.
    occupants: Vec<[String; 7]>,
}

pub fn render(status: &Status) -> String {
    let rows = status.rows();
    let mut sections =
        vec![gpus(status, &rows), queue(status, |_| true), notes(status, &rows), failures(status)];
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn gpus(status: &Status, rows: &[Row]) -> String {
    let mut blocks = Vec::from_iter(rows.iter().map(block));
    for gpu in &status.facts.host.missing {
        blocks.push(Block {
            place: (gpu.is_secondary, gpu.index),
            gpu: [&gpu.name(), "-", "-", "-", gpu.state()].map(String::from),
            occupants: status.holders_of(gpu).into_iter().map(holder).collect(),
        });
    }
    for (uuid, listed) in status.holders_of_unknown_gpus() {
        let gpu = ["?", uuid, "-", "-", "held"].map(String::from);
        blocks.push(Block { place: (true, u32::MAX), gpu, occupants: vec![holder(listed)] });
    }
    blocks.sort_by_key(|block| block.place);

    let mut table = Table::new([
        "GPU", "MODEL", "USE", "MEMORY", "STATE", "HOLDER", "OWNER", "HOLD", "AGE", "IDLE", "LEFT",
        "ID",
    ]);
    for Block { mut gpu, mut occupants, .. } in blocks {
        if occupants.is_empty() {
            occupants.push(["-", "", "", "", "", "", ""].map(String::from));
        }
        for [holder, owner, hold, age, idle, left, id] in occupants {
            // Further holders go on lines of their own.
            let [index, model, percent, size, state] = std::mem::take(&mut gpu);
            table.row([
                &index, &model, &percent, &size, &state, &holder, &owner, &hold, &age, &idle,
                &left, &id,
            ]);
        }
    }
    table.render()
}

fn block(row: &Row) -> Block {
    let device = row.device;
    let usage = device.usage();
    let percent = usage.percent.map_or("-".into(), |percent| format!("{percent}%"));
    let size = match usage.memory {
        Some(used) => format!("{} / {}", used >> 20, memory(device.memory())),
        None => memory(device.memory()),
    };
    let mut occupants = Vec::from_iter(row.own_holders().map(holder));
    occupants.extend(row.unrecorded_outsiders().map(outsider));
    let gpu = [device.to_string(), device.model(), percent, size, state(row)];
    Block { place: (device.gpu.is_secondary, device.gpu.index), gpu, occupants }
}

pub fn holder(listed: &Listed) -> [String; 7] {
    [
        history::with_slurm_job(listed.entry.label(), listed.entry.slurm_job()),
        listed.entry.owner.to_string(),
        hold(listed),
        span(listed.age()),
        span(listed.idle.filter(|idle| idle.as_secs() > 0)),
        span(listed.time_left()),
        listed.job.short_id(),
    ]
}

pub fn outsider(process: &Outsider) -> [String; 7] {
    let mut name = process.label();
    let mut id = String::new();
    if let Some((job, label)) = &process.job {
        name += &format!(" of {label}");
        id = job.short_id();
    }
    [
        name,
        process.owner.name.clone(),
        "no lease".into(),
        span(process.age()),
        String::new(),
        String::new(),
        id,
    ]
}

fn hold(listed: &Listed) -> String {
    match listed.share() {
        Some(bytes) => format!("{} share", memory(Some(bytes))),
        None if listed.entry.is_outside() => "no lease".into(),
        None => listed.entry.hold().to_string(),
    }
}

fn state(row: &Row) -> String {
    let state = row.state();
    for holder in &row.holders {
        if let (State::Stuck(time), GpuState::Stuck) = (holder.entry.state, state) {
            return format!("stuck {}", Span(time));
        }
    }
    state.name().into()
}

pub fn queue(status: &Status, is_shown: impl Fn(&Listed) -> bool) -> String {
    if !status.queue.iter().any(&is_shown) {
        return String::new();
    }
    let mut table = Table::new([
        "QUEUE",
        "WAITER",
        "OWNER",
        "WANTS",
        "HOLD",
        "AGE",
        "WAITS FOR",
        "SERVED WITHIN",
        "ID",
    ]);
    for (waiter, place) in status.queue.iter().zip(1..).filter(|(waiter, _)| is_shown(waiter)) {
        let entry = waiter.entry;
        let count = entry.record().map_or(0, |record| record.count);
        let among = Vec::from_iter(status.facts.host.devices().filter(|it| waiter.names(it)));
        let among = if among.is_empty() { "none".into() } else { Device::list(&among) };
        let reason = match waiter.turn {
            _ if entry.state == State::Stopped => "nothing: it is stopped",
            Some(Turn::OverQuota) => "its owner's other jobs (max-gpus)",
            Some(Turn::ShutOut) => "drained or reserved GPUs",
            _ => "free GPUs",
        };
        let wants = format!("{count} of {among}");
        let age = span(waiter.age());
        table.row([
            &place,
            &entry.label(),
            &entry.owner,
            &wants,
            &hold(waiter),
            &age,
            &reason,
            &span(waiter.served_within),
            &waiter.job.short_id(),
        ]);
    }
    table.render()
}

/// What does not fit in a column, in whole sentences.
fn notes(status: &Status, rows: &[Row]) -> String {
    let facts = status.facts;
    let mut notes = Vec::new();
    for Fault { part, message } in &facts.faults {
        notes.push(format!("There is a fault in the {part}: {message}"));
    }
    let name =
        |uuid: &str| facts.host.device(uuid).map_or(uuid.into(), |device| format!("GPU {device}"));
    for (uuid, restriction) in &facts.restrictions.current {
        notes.push(format!("{} is {}.", name(uuid), restriction.describe()));
    }
    let mut bookings = Vec::from_iter(&facts.restrictions.bookings);
    bookings.retain(|booking| !booking.has_begun());
    bookings.sort_by_key(|booking| (booking.from, name(&booking.gpu)));
    for booking in bookings {
        notes.push(format!("{} is {}.", name(&booking.gpu), drain::describe(booking)));
    }
    for row in rows.iter().filter(|row| row.state() == GpuState::Kept) {
        if let Some(waiter) = row.kept_for {
            let name = waiter.entry.label();
            notes.push(format!("GPU {} is kept for the waiter {name}.", row.device));
        }
    }
    let outside = Vec::from_iter(rows.iter().filter(|row| !row.is_in_pool).map(|row| row.device));
    if !outside.is_empty() {
        let outside = Device::list(&outside);
        notes.push(format!("Outside the pool, and so only to be had by name: GPU {outside}."));
    }
    notes.extend(status.holders.iter().flat_map(notes_on_holder));
    notes.dedup();
    notes.iter().map(|note| format!("{}\n", OneLine(note))).collect()
}

fn notes_on_holder(holder: &Listed) -> Vec<String> {
    let name = holder.entry.label();
    let mut notes = Vec::new();
    match &holder.entry.record {
        Err(why) => {
            let path = holder.entry.path();
            notes.push(format!("{path} is damaged ({why:#}). `rungpuctl doctor` says what to do."));
        }
        Ok(record) => {
            if let Some(hint) = &record.terms.hint {
                notes.push(format!("The owner of {name} is unknown. A hint: {hint}."));
            }
        }
    }
    notes.extend(warning(holder));
    if holder.is_over_share() {
        let used = memory(holder.memory_used);
        let share = memory(holder.share());
        notes.push(format!("{name} uses {used}, which is above its share of {share}."));
    }
    notes
}

pub fn warning(holder: &Listed) -> Option<String> {
    let (limit, text) = holder.warning()?;
    let name = holder.job.label();
    Some(format!(
        "{name} has been warned that it will {} in {}: {text}.",
        wording::fate(limit),
        Span(limit.left)
    ))
}

fn failures(status: &Status) -> String {
    let mut table = Table::new(["FAILED", "OWNER", "AGO", "ERROR"]);
    let mut is_empty = true;
    for failure in &status.facts.failures {
        let ago = Duration::from_secs(unix_time().saturating_sub(failure.time));
        if ago < RECENT {
            let name = failure.name.as_ref().unwrap_or(&failure.container);
            let owner = failure.owner.as_deref().unwrap_or("-");
            table.row([name, &owner, &Span(ago), &failure.message]);
            is_empty = false;
        }
    }
    if is_empty { String::new() } else { table.render() }
}
