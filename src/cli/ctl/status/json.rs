//! The status for scripts. These keys are a promise, so they are spelled out here.

use serde_json::{Value, json};

use super::{Status, holder_state, user};
use crate::cli::ctl::list::missing_as_json;
use crate::lease::Entry;
use crate::start::failures::Failure;

pub fn render(status: &Status) -> Value {
    let process = |(pid, name): &(u32, String)| json!({"pid": pid, "name": name});
    let gpus = status.rows.iter().map(|row| {
        json!({
            "index": row.device.gpu.index,
            "mig_slot": row.device.mig.map(|mig| mig.slot),
            "uuid": row.device.uuid(),
            "model": row.device.model(),
            "memory_bytes": row.device.memory(),
            "state": row.state(),
            "holders": row.holders.iter().map(|entry| party(entry)).collect::<Value>(),
            "outside_processes": row.outsiders.iter().map(process).collect::<Value>(),
        })
    });
    let lost = |gpu| {
        let holders = status.holders_of(gpu).into_iter().map(party).collect();
        with(missing_as_json(gpu), "holders", holders)
    };
    let failures = status.failures.iter().map(|Failure { time, container, message, command }| {
        json!({"time": time, "container": container, "message": message, "command": command})
    });
    let faults =
        status.faults.iter().map(|(part, message)| json!({"part": part, "message": message}));
    json!({
    "gpus": gpus.collect::<Value>(),
           "lost_gpus": status.host.lost().map(lost).collect::<Value>(),
           "leases": status.holders.iter().map(party).collect::<Value>(),
           "queue": status.queue.iter().map(party).collect::<Value>(),
           "failures": failures.collect::<Value>(),
    "faults": faults.collect::<Value>(),
       })
}

/// What a damaged record cannot say is `null`.
pub fn party(entry: &Entry) -> Value {
    let record = entry.record.as_ref().ok();
    json!({
        "name": record.map(|record| &record.label),
        "container_id": record.map(|record| &record.id),
        "pid": record.map(|record| record.life.pid()),
        "uid": entry.owner,
        "user": user(entry),
        "hold": entry.hold().name(),
        "state": holder_state(entry),
        "since": record.map(|record| record.since),
        "count": record.map(|record| record.count),
        "uuids": record.map(|record| &record.devices),
        "record": entry.path(),
    })
}

pub fn with(mut object: Value, key: &str, value: Value) -> Value {
    object.as_object_mut().and_then(|fields| fields.insert(key.into(), value));
    object
}
