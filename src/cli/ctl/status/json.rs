//! The status for scripts. These keys are a promise, so they are spelled out here.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Shown, Status};
use crate::cli::ctl::list::missing_as_json;
use crate::config::in_gpus;
use crate::lease::queue::Turn;
use crate::lease::{Basis, Closure};
use crate::linux::user;

pub fn render(status: &Status) -> Value {
    let process = |(pid, name): &(u32, String)| json!({"pid": pid, "name": name});
    let owners = status.owners.iter().map(|(name, (held, limits))| {
        json!({"owner": name, "gpus": in_gpus(*held), "max_gpus": limits.gpus.map(in_gpus)})
    });
    let waiter = |(place, shown): (u32, &Shown)| {
        let waits_for = match shown.turn {
            Some(Turn::OverQuota) => "quota",
            Some(Turn::Closed) => "drain",
            _ => "gpus",
        };
        with(with(party(shown), "place", place.into()), "waits_for", waits_for.into())
    };
    let gpus = status.rows.iter().map(|row| {
        json!({
            "index": row.device.gpu.index,
            "mig_slot": row.device.mig.map(|mig| mig.slot),
            "uuid": row.device.uuid(),
            "model": row.device.model(),
            "memory_bytes": row.device.memory(),
            "state": row.state(),
            "utilization_percent": row.device.usage().percent,
            "memory_used_bytes": row.device.usage().memory,
            "memory_booked_bytes": row.booked(),
            "in_pool": row.is_in_pool,
            "drained": row.closure.filter(|closure| closure.owner.is_none()).map(closure),
            "reserved": row.closure.filter(|closure| closure.owner.is_some()).map(closure),
            "holders": row.holders.iter().map(|shown| party(shown)).collect::<Value>(),
            "outside_processes": row.outsiders.iter().map(process).collect::<Value>(),
        })
    });
    let lost = |gpu| {
        let holders = status.holders_of(gpu).into_iter().map(party).collect();
        with(missing_as_json(gpu), "holders", holders)
    };
    let failures = status.failures.iter().map(|it| {
        json!({
            "time": it.time, "container": it.container, "name": it.name, "owner": it.owner,
            "message": it.message, "command": it.command,
        })
    });
    let faults =
        status.faults.iter().map(|(part, message)| json!({"part": part, "message": message}));
    json!({
        "gpus": gpus.collect::<Value>(),
        "lost_gpus": status.host.lost().map(lost).collect::<Value>(),
        "leases": status.holders.iter().map(party).collect::<Value>(),
        "queue": (1..).zip(status.queue).map(waiter).collect::<Value>(),
        "owners": owners.collect::<Value>(),
        "failures": failures.collect::<Value>(),
        "faults": faults.collect::<Value>(),
    })
}

fn closure(Closure { since, reason, owner, until }: &Closure) -> Value {
    json!({"since": since, "reason": reason, "owner": owner, "until": until})
}

/// What a damaged record cannot say is `null`.
pub fn party(shown: &Shown) -> Value {
    let (entry, record) = (shown.entry, shown.entry.record());
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs());
    json!({
        "name": record.map(|record| &record.label),
        "container_id": record.map(|record| &record.id),
        "pid": record.map(|record| record.life.pid()),
        "uid": shown.uid(),
        "user": user::name(shown.uid()),
        "hold": entry.hold().name(),
        "state": shown.state(),
        "since": record.map(|record| record.since),
        "count": record.map(|record| record.count),
        "uuids": record.map(|record| &record.devices),
        "record": entry.path(),
        "owner": entry.owner.name,
        "owner_is_declared": entry.owner.basis == Basis::Declared,
        "owner_hint": record.map(|record| &record.terms().hint),
        "share_bytes": shown.share(),
        "memory_used_bytes": shown.used,
        "over_share": shown.is_over_share(),
        "idle_seconds": seconds(shown.idle),
        "time_limit_seconds": seconds(shown.limits.time),
        "time_left_seconds": seconds(shown.time_left()),
        "idle_limit_seconds": seconds(shown.limits.idle),
    })
}

pub fn with(mut object: Value, key: &str, value: Value) -> Value {
    object.as_object_mut().and_then(|fields| fields.insert(key.into(), value));
    object
}
