//! AMD's GPUs, alone and beside NVIDIA's. In a container, `gpus` prints their render minors.

mod captures;
mod containers;
mod damage;
mod engines;
mod mixed;
mod scheduler;
mod server;
mod tools;

use serde_json::{Value, json};

use crate::sim::{Bundle, Outcome, assert_has, command, majors, run, sh};

const BOTH_VENDORS: &str = "vendors = ['nvidia', 'amd']\n";

fn rungpuctl(arguments: &str) -> Outcome {
    run(&mut command(&format!("rungpuctl {arguments}")))
}

fn json_of(arguments: &str) -> Value {
    serde_json::from_str(&sh(&format!("rungpuctl {arguments} --json"))).unwrap()
}

/// One field of each item of a list, with blanks between them.
fn column(list: &Value, field: &str) -> String {
    let values = list.as_array().unwrap().iter().map(|item| item[field].to_string());
    Vec::from_iter(values).join(" ").replace('"', "")
}

/// The bundle as an engine leaves it that has applied our CDI spec for these render minors.
pub fn with_cdi(mut bundle: Bundle, minors: &[u32]) -> Bundle {
    let mut nodes = vec![("/dev/kfd".to_owned(), majors::KFD, 0)];
    for &minor in minors {
        nodes.push((format!("/dev/dri/card{}", minor - 127), majors::DRM, minor - 127));
        nodes.push((format!("/dev/dri/renderD{minor}"), majors::DRM, minor));
    }
    for (path, major, minor) in nodes {
        let node = json!({"path": path, "type": "c", "major": major, "minor": minor});
        let rule =
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"});
        bundle =
            bundle.push(&["linux", "devices"], node).push(&["linux", "resources", "devices"], rule);
    }
    let hook =
        json!({"path": "/usr/local/bin/rungpu-hook", "args": ["rungpu-hook", "prestart", "--cdi"]});
    bundle.amd("void").push(&["hooks", "createRuntime"], hook)
}
