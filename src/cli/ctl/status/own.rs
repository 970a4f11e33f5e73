//! `rungpuctl status --me`: the caller's jobs and quota.

use rungpu_runtime::config::{WHOLE, in_gpus};
use rungpu_runtime::gpu::Device;
use rungpu_runtime::share::lease::{self, Basis, Owner};
use rungpu_runtime::text::{OneLine, Span};
use serde_json::{Value, json};

use super::{json, text};
use crate::admin::status::{Account, Listed, Status};
use crate::table::Table;

/// The person who has run this command, through `sudo` or not.
pub fn caller() -> Owner {
    Owner { name: lease::who_asks(), basis: Basis::User }
}

pub fn render(status: &Status, owner: &Owner) -> String {
    let is_own = |listed: &Listed| listed.entry.owner.key() == owner.key();
    let own = Vec::from_iter(status.holders.iter().filter(|holder| is_own(holder)));
    let mut table = Table::new(["GPU", "JOB", "HOLD", "AGE", "IDLE", "LEFT", "ID"]);
    let mut has_rows = false;
    let mut add = |gpus: String, [name, _, hold, age, idle, left, id]: [String; 7]| {
        table.row([&gpus, &name, &hold, &age, &idle, &left, &id]);
        has_rows = true;
    };
    for holder in &own {
        let devices = Vec::from_iter(status.facts.host.devices().filter(|it| holder.names(it)));
        add(
            if devices.is_empty() { "?".into() } else { Device::list(&devices) },
            text::holder(holder),
        );
    }
    for row in status.rows() {
        for process in row.unrecorded_outsiders().filter(|it| it.owner.key() == owner.key()) {
            add(row.device.to_string(), text::outsider(process));
        }
    }
    let mut notes = Vec::from_iter(own.iter().filter_map(|holder| text::warning(holder)));
    notes.dedup();
    notes.push(quota(status, owner));
    let notes = notes.iter().map(|note| format!("{}\n", OneLine(note))).collect();
    let mut sections = vec![
        if has_rows { table.render() } else { String::new() },
        text::queue(status, is_own),
        notes,
    ];
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

/// The lists of the whole status that are about owners.
pub fn as_json(status: &Status, owner: &Owner) -> Value {
    let is_own = |listed: &Listed| listed.entry.owner.key() == owner.key();
    let queue = status.queue.iter().zip(1..).filter(|(waiter, _)| is_own(waiter));
    json!({
        "leases": status.holders.iter().filter(|it| is_own(it)).map(json::lease).collect::<Value>(),
        "queue": queue.map(json::waiter).collect::<Value>(),
        "owners": [json::account(&owner.name, &status.account_of(owner))],
    })
}

/// `ann has 1 of at most 2 GPUs. A job may run for 72h, and be idle for 2h.`
pub fn quota(status: &Status, owner: &Owner) -> String {
    let Account { held, max_gpus } = status.account_of(owner);
    let (name, count) = (&owner.name, in_gpus(held));
    let gpus = |parts| if parts == WHOLE { "GPU" } else { "GPUs" };
    let holds = match max_gpus {
        Some(max) => format!("{name} has {count} of at most {} {}.", in_gpus(max), gpus(max)),
        None => format!("{name} has {count} {}.", gpus(held)),
    };
    let allowance = owner.allowance(&status.facts.config);
    match (allowance.time.map(Span), allowance.idle.map(Span)) {
        (Some(time), Some(idle)) => {
            format!("{holds} A job may run for {time}, and be idle for {idle}.")
        }
        (Some(time), None) => format!("{holds} A job may run for {time}."),
        (None, Some(idle)) => format!("{holds} A job may be idle for {idle}."),
        (None, None) => holds,
    }
}
