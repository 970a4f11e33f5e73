//! What a release has stored means the same to today's programs.
//!
//! The samples in `tests/stored` were written by each release's own programs, in the scenes of
//! `examples/capture.rs`.

mod bundles;
mod history;
mod leases;
mod sample;
mod settings;

use serde_json::Value;

use crate::sim::{Host, Sim, sh};
use sample::Sample;

/// The oldest first.
const RELEASES: [&str; 3] = ["d7a9cc6", "15791fb", "e169e71"];
const HOUR: u64 = 3600;

/// As in the scenes. GPUs 0 to 3 have the minors 2, 3, 0 and 1.
fn host() -> Host {
    Host::with_minors(&[2, 3, 0, 1])
}

/// Runs a part of a test for a scene of each release from `first` on.
fn since(first: &str, scene: &str, part: impl Fn(&Sim, Sample)) {
    since_on(&host(), first, scene, part);
}

fn since_on(host: &Host, first: &str, scene: &str, part: impl Fn(&Sim, Sample)) {
    let first = RELEASES.iter().position(|release| *release == first).unwrap();
    for release in &RELEASES[first..] {
        host.clone().run(|sim| {
            eprintln!("the scene {scene} of {release}");
            part(sim, Sample::of(release, scene));
        });
    }
}

fn json_of(arguments: &str) -> Value {
    serde_json::from_str(&sh(&format!("rungpuctl {arguments} --json"))).unwrap()
}

/// These fields of each item with blanks between them, sorted. GPUs are given by their indexes.
fn rows(sim: &Sim, list: &Value, fields: &str) -> Vec<String> {
    let index = |uuid: &Value| sim.host.gpus.iter().position(|gpu| *uuid == gpu.uuid).unwrap();
    let text = |value: &Value| match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(uuids) => {
            let mut indexes = Vec::from_iter(uuids.iter().map(|uuid| index(uuid).to_string()));
            indexes.sort();
            indexes.join(",")
        }
        other => other.to_string(),
    };
    let row = |item: &Value| {
        let field = |name| text(item.get(name).unwrap_or_else(|| panic!("no {name} in {item}")));
        Vec::from_iter(fields.split(' ').map(field)).join(" ")
    };
    let mut rows = Vec::from_iter(list.as_array().unwrap().iter().map(row));
    rows.sort();
    rows
}

fn leases(sim: &Sim, fields: &str) -> Vec<String> {
    rows(sim, &sim.status()["leases"], fields)
}

/// How many hours are left to the holder of each GPU, to the nearest.
fn hours_left(sim: &Sim) -> String {
    let of_gpu = |gpu: &Value| {
        let holders = gpu["holders"].as_array().unwrap().iter();
        let left = holders.filter_map(|holder| holder["time_left_seconds"].as_u64()).min();
        left.map_or("-".into(), |seconds| ((seconds + HOUR / 2) / HOUR).to_string())
    };
    Vec::from_iter(sim.status()["gpus"].as_array().unwrap().iter().map(of_gpu)).join(" ")
}
