//! The status in Prometheus's text format.

use std::collections::BTreeMap;

use super::{Status, user};
use crate::lease::Entry;
use crate::text::OneLine;

const STATES: [&str; 8] = ["free", "held", "kept", "ending", "stuck", "damaged", "busy", "lost"];

pub fn render(status: &Status) -> String {
    let mut state = Metric::new("gpu_state", "1 for the state that a GPU is in.");
    let mut memory = Metric::new("gpu_memory_bytes", "The memory of a GPU.");
    let mut age = Metric::new("holder_age_seconds", "How long a holder has had a GPU.");
    let mut outside =
        Metric::new("gpu_outside_processes", "Processes that compute on a GPU without a lease.");
    let mut set_state = |index: &str, uuid: &str, current: &str| {
        for name in STATES {
            state.set(
                &[("gpu", index), ("uuid", uuid), ("state", name)],
                u64::from(name == current),
            );
        }
    };
    let mut set_holders = |gpu: &[(&str, &str)], holders: &[&Entry]| {
        for entry in holders {
            let holder =
                [("holder", entry.label()), ("user", &user(entry)), ("hold", entry.hold().name())];
            age.set(&[gpu, &holder].concat(), seconds(entry));
        }
    };
    for row in &status.rows {
        let index = row.device.to_string();
        let gpu = [("gpu", index.as_str()), ("uuid", row.device.uuid())];
        set_state(&index, row.device.uuid(), row.state());
        outside.set(&gpu, row.outsiders.len() as u64);
        if let Some(bytes) = row.device.memory() {
            memory.set(&[&gpu[..], &[("model", &row.device.model())]].concat(), bytes);
        }
        set_holders(&gpu, &row.holders);
    }
    for lost in status.host.lost() {
        let (index, uuid) = (&lost.index.to_string(), lost.uuid.as_deref().unwrap_or_default());
        set_state(index, uuid, "lost");
        set_holders(&[("gpu", index), ("uuid", uuid)], &status.holders_of(lost));
    }
    for (uuid, entry) in status.holders_of_unknown_gpus() {
        set_holders(&[("gpu", ""), ("uuid", uuid)], &[entry]);
    }
    let mut fault = Metric::new("fault", "1 if the config or the driver is broken.");
    for part in ["config", "driver"] {
        fault.set(&[("part", part)], status.faults.iter().any(|fault| fault.0 == part).into());
    }
    let mut length = Metric::new("queue_length", "Requests that are waiting for GPUs.");
    length.set(&[], status.queue.len() as u64);
    let mut longest =
        Metric::new("queue_longest_wait_seconds", "How long the first of them has waited.");
    longest.set(&[], status.queue.first().map_or(0, seconds));
    [state, memory, age, outside, length, longest, fault].iter().map(Metric::render).collect()
}

fn seconds(entry: &Entry) -> u64 {
    entry.record.as_ref().map_or(0, |record| record.age().as_secs())
}

/// A gauge.
struct Metric {
    name: &'static str,
    help: &'static str,
    /// By their labels. One series twice would make a collector drop the whole file, and two
    /// holders can have the same name.
    samples: BTreeMap<String, u64>,
}

impl Metric {
    fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, samples: BTreeMap::new() }
    }

    fn set(&mut self, labels: &[(&str, &str)], value: u64) {
        let escape = |text: &str| {
            let line = |line| OneLine(line).to_string().replace('\\', "\\\\").replace('"', "\\\"");
            Vec::from_iter(text.split('\n').map(line)).join("\\n")
        };
        let labels: Vec<String> =
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escape(text))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.samples.entry(labels).or_insert(value);
    }

    fn render(&self) -> String {
        let Self { name, help, samples } = self;
        let lines =
            samples.iter().map(|(labels, value)| format!("rungpu_{name}{labels} {value}\n"));
        format!(
            "# HELP rungpu_{name} {help}\n# TYPE rungpu_{name} gauge\n{}",
            lines.collect::<String>()
        )
    }
}
