//! The status for scripts. These keys are a promise, so they are spelled out here.

use std::time::Duration;

use rungpu_linux::clock;
use rungpu_runtime::config::in_gpus;
use rungpu_runtime::share::lease::Basis;
use rungpu_runtime::share::lease::rules::{Booking, Restriction};
use rungpu_runtime::share::outside::Outsider;
use rungpu_runtime::start::failures::Failure;
use rungpu_runtime::state;
use serde::Serialize;
use serde_json::{Value, json};

use crate::admin::status::{Account, Fault, Listed, Row, Status};
use crate::cli::ctl::list::missing_as_json;

pub fn render(status: &Status) -> Value {
    let facts = status.facts;
    let lost = facts.host.lost().map(|gpu| {
        let holders: Value = status.holders_of(gpu).into_iter().map(lease).collect();
        with(missing_as_json(gpu), "holders", holders)
    });
    let owners = status.owners.iter().map(|(name, its)| account(name, its));
    let fault = |Fault { part, message }: &Fault| json!({"part": part, "message": message});
    json!({
        "gpus": status.rows().iter().map(gpu).collect::<Value>(),
        "lost_gpus": lost.collect::<Value>(),
        "leases": status.holders.iter().map(lease).collect::<Value>(),
        "queue": status.queue.iter().zip(1..).map(waiter).collect::<Value>(),
        "owners": owners.collect::<Value>(),
        "failures": facts.failures.iter().map(failure).collect::<Value>(),
        "faults": facts.faults.iter().map(fault).collect::<Value>(),
    })
}

pub fn account(name: &str, Account { held, max_gpus }: &Account) -> Value {
    json!({"owner": name, "gpus": in_gpus(*held), "max_gpus": max_gpus.map(in_gpus)})
}

fn gpu(row: &Row) -> Value {
    let device = row.device;
    let process = |outsider: &Outsider| {
        json!({
            "pid": outsider.pid,
            "name": outsider.name,
            "user": outsider.owner.name,
            "memory_bytes": outsider.memory,
            "age_seconds": outsider.age().map(|age| age.as_secs()),
            "job": outsider.job.as_ref().map(|(id, _)| id),
        })
    };
    json!({
        "index": device.gpu.index,
        "vendor": device.gpu.vendor,
        "mig_slot": device.mig.map(|mig| mig.slot),
        "uuid": device.uuid(),
        "model": device.model(),
        "memory_bytes": device.memory(),
        "state": row.state().name(),
        "utilization_percent": device.usage().percent,
        "memory_used_bytes": device.usage().memory,
        "memory_booked_bytes": row.booked(),
        "in_pool": row.is_in_pool,
        "drained": row.drain().map(restriction),
        "reserved": row.reservation().map(restriction),
        "bookings": row.bookings.iter().map(|it| booking(it)).collect::<Value>(),
        "holders": row.holders.iter().map(|holder| lease(holder)).collect::<Value>(),
        "outside_processes": row.outsiders.iter().map(process).collect::<Value>(),
    })
}

fn restriction(Restriction { since, reason, owner, time_left }: &Restriction) -> Value {
    let until = time_left.map(clock::date_in);
    json!({"since": since, "reason": reason, "owner": owner, "until": until})
}

fn booking(Booking { owner, from, until, reason, .. }: &Booking) -> Value {
    json!({"owner": owner, "from": from, "until": until, "reason": reason})
}

/// What a damaged record cannot say is `null`.
pub fn lease(listed: &Listed) -> Value {
    let entry = listed.entry;
    let record = entry.record();
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs());
    let count = record.map(|it| if entry.is_waiting() { it.count } else { listed.uuids.len() });
    json!({
        "name": record.map(|record| &record.label),
        "container_id": record.map(|record| &record.id),
        "pid": record.map(|record| record.terms.container_pid.or(record.life.pid())),
        "uid": listed.job.uid(),
        "user": state::user_name(listed.job.uid()),
        "hold": entry.hold_name(),
        "state": listed.state().name(),
        "since": record.map(|record| record.since),
        "count": count,
        "uuids": record.map(|_| &listed.uuids),
        "record": entry.path(),
        "owner": entry.owner.name,
        "owner_is_declared": entry.owner.basis == Basis::Declared,
        "owner_hint": record.map(|record| &record.terms.hint),
        "share_bytes": listed.share(),
        "memory_used_bytes": listed.memory_used,
        "over_share": listed.is_over_share(),
        "idle_seconds": seconds(listed.idle),
        "time_limit_seconds": seconds(listed.time_limit().map(|time| time.allowed)),
        "time_left_seconds": seconds(listed.time_left()),
        "idle_limit_seconds": seconds(listed.limits.max_idle),
        "job": listed.job.id().to_string(),
        "short_id": listed.job.short_id(),
        "warning": listed.warning().map(|(limit, text)| {
            json!({"reason": text, "time_left_seconds": limit.left.as_secs()})
        }),
        "slurm_job": listed.entry.slurm_job(),
        "vendor": record.map(|record| record.terms.vendor),
    })
}

pub fn waiter((listed, place): (&Listed, u32)) -> Value {
    let object = with(with(lease(listed), "place", place), "waits_for", listed.waits_for());
    with(object, "served_within_seconds", listed.served_within.map(|time| time.as_secs()))
}

fn failure(failure: &Failure) -> Value {
    json!({
        "time": failure.time,
        "container": failure.container,
        "name": failure.name,
        "owner": failure.owner,
        "message": failure.message,
        "command": failure.command,
    })
}

pub fn with(mut object: Value, key: &str, value: impl Serialize) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.insert(key.into(), json!(value));
    }
    object
}
