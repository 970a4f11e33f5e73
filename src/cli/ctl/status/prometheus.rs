//! The status in Prometheus's text format.

use std::collections::BTreeMap;
use std::time::Duration;

use rungpu_runtime::config::in_gpus;
use rungpu_runtime::state;
use rungpu_runtime::text::OneLine;

use crate::admin::status::{Listed, Status};

const STATES: [&str; 10] =
    ["free", "held", "kept", "drained", "reserved", "ending", "stuck", "damaged", "busy", "lost"];
/// The names, after `rungpu_`, and the help texts.
const GAUGES: [(&str, &str); 18] = [
    ("gpu_state", "1 for the state that a GPU is in."),
    ("gpu_memory_bytes", "The memory of a GPU."),
    ("holder_age_seconds", "How long a holder has had a GPU."),
    ("gpu_outside_processes", "Processes that compute on a GPU without a lease."),
    ("queue_length", "Requests that are waiting for GPUs."),
    ("queue_longest_wait_seconds", "How long the first of them has waited."),
    ("fault", "1 if the config, the driver or the list of drains is broken."),
    ("gpu_utilization_percent", "How busy a GPU was at the last sample."),
    ("gpu_memory_used_bytes", "The memory in use on a GPU."),
    ("gpu_memory_booked_bytes", "The memory that shares have booked on a GPU."),
    ("gpu_drained", "1 if a GPU is drained, whether or not jobs are still on it."),
    ("gpu_reserved", "1 for the owner for whom a GPU is reserved."),
    ("holder_info", "1 for the owner of a holder."),
    ("holder_share_bytes", "The memory that a holder has booked on a GPU."),
    ("holder_idle_seconds", "How long a holder's GPUs have been idle."),
    ("holder_time_left_seconds", "How long a holder may still run."),
    ("owner_gpus", "The GPUs that an owner holds, with a share as its fraction."),
    ("owner_max_gpus", "The quota of an owner who holds GPUs."),
];

pub fn render(status: &Status) -> String {
    let mut all = Metrics::default();
    for row in &status.rows() {
        let index = row.device.to_string();
        let usage = row.device.usage();
        let gpu = [("gpu", index.as_str()), ("uuid", row.device.uuid())];
        all.gpu(&gpu, row.state().name(), &row.holders);
        all.set("gpu_outside_processes", &gpu, Some(row.outsiders.len()));
        let model = row.device.model();
        all.set("gpu_memory_bytes", &with(&gpu, "model", &model), row.device.memory());
        all.set("gpu_utilization_percent", &gpu, usage.percent);
        all.set("gpu_memory_used_bytes", &gpu, usage.memory);
        all.set("gpu_memory_booked_bytes", &gpu, Some(row.booked()));
        all.flag("gpu_drained", &gpu, row.drain().is_some());
        if let Some(owner) = row.reservation().and_then(|reservation| reservation.owner.as_deref())
        {
            all.flag("gpu_reserved", &with(&gpu, "owner", owner), true);
        }
    }
    for lost in status.facts.host.lost() {
        let index = &lost.name();
        let uuid = lost.uuid.as_deref().unwrap_or_default();
        all.gpu(&[("gpu", index), ("uuid", uuid)], "lost", &status.holders_of(lost));
    }
    for (uuid, listed) in status.holders_of_unknown_gpus() {
        all.gpu(&[("gpu", ""), ("uuid", uuid)], "held", &[listed]);
    }
    for (name, account) in &status.owners {
        all.set("owner_gpus", &[("owner", name)], Some(in_gpus(account.held)));
        all.set("owner_max_gpus", &[("owner", name)], account.max_gpus.map(in_gpus));
    }
    for part in ["config", "driver", "drains"] {
        all.flag(
            "fault",
            &[("part", part)],
            status.facts.faults.iter().any(|fault| fault.part == part),
        );
    }
    let longest = status.queue.iter().filter_map(Listed::age).max().unwrap_or_default();
    all.set("queue_length", &[], Some(status.queue.len()));
    all.set("queue_longest_wait_seconds", &[], Some(longest.as_secs()));
    all.render()
}

type Labels<'a> = [(&'a str, &'a str)];

fn with<'a>(labels: &Labels<'a>, name: &'a str, value: &'a str) -> Vec<(&'a str, &'a str)> {
    [labels, &[(name, value)]].concat()
}

/// Values by name and labels. One series twice would make a collector drop the whole file, and two
/// holders can have the same name.
#[derive(Default)]
struct Metrics(BTreeMap<&'static str, BTreeMap<String, String>>);

impl Metrics {
    fn gpu(&mut self, gpu: &Labels, state: &str, holders: &[&Listed]) {
        for name in STATES {
            self.flag("gpu_state", &with(gpu, "state", name), name == state);
        }
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs());
        for listed in holders {
            let entry = listed.entry;
            let user = state::user_name(listed.job.uid());
            let own = [("holder", entry.label()), ("user", &user), ("hold", entry.hold_name())];
            let holder = [gpu, &own].concat();
            self.set("holder_age_seconds", &holder, seconds(listed.age()).or(Some(0)));
            let holder = with(&holder, "owner", &entry.owner.name);
            self.flag("holder_info", &holder, true);
            self.set("holder_share_bytes", &holder, listed.share());
            self.set("holder_idle_seconds", &holder, seconds(listed.idle));
            self.set("holder_time_left_seconds", &holder, seconds(listed.time_left()));
        }
    }

    fn flag(&mut self, name: &'static str, labels: &Labels, is_set: bool) {
        self.set(name, labels, Some(u8::from(is_set)));
    }

    fn set(&mut self, name: &'static str, labels: &Labels, value: Option<impl ToString>) {
        let escape = |text: &str| {
            let line = |line| OneLine(line).to_string().replace('\\', "\\\\").replace('"', "\\\"");
            Vec::from_iter(text.split('\n').map(line)).join("\\n")
        };
        let labels = labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escape(text)));
        let labels = Vec::from_iter(labels).join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        if let Some(value) = value {
            self.0.entry(name).or_default().entry(labels).or_insert(value.to_string());
        }
    }

    fn render(&self) -> String {
        let gauge = |(name, help): (&str, &str)| {
            let samples = self.0.get(name).into_iter().flatten();
            let lines = samples.map(|(labels, value)| format!("rungpu_{name}{labels} {value}\n"));
            let lines = String::from_iter(lines);
            format!("# HELP rungpu_{name} {help}\n# TYPE rungpu_{name} gauge\n{lines}")
        };
        GAUGES.map(gauge).concat()
    }
}
