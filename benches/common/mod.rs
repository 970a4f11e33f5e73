//! What the benchmarks share.

#[path = "../../tests/sim/mod.rs"]
pub mod sim;

use std::process::Stdio;
use std::time::{Duration, Instant};

use sim::{Bundle, Way};

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// The time of one call of the runtime, which must succeed.
pub fn time_call(bundle: &Bundle, way: Way, arguments: &str) -> Duration {
    let mut call = bundle.call(way, arguments);
    let start = Instant::now();
    assert!(call.stdout(Stdio::null()).status().unwrap().success(), "{call:?}");
    start.elapsed()
}

/// The time of `create`, `start` and `delete`, as an engine calls them.
pub fn time_life(bundle: &Bundle, way: Way) -> Duration {
    let running = time_call(bundle, way, "create") + time_call(bundle, way, "start");
    // `delete --force` would poll for the end at intervals that are longer than all the rest.
    let stopped = || sim::run(&mut bundle.call(Way::Plain, "state")).stdout.contains("\"stopped\"");
    sim::wait_until("the container has ended", stopped);
    running + time_call(bundle, way, "delete")
}
