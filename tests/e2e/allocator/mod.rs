//! Two containers never take the same GPU.

mod choice;
mod damage;
mod holds;
mod lives;
mod queue;
mod run;
mod status;
mod users;

use std::process::Child;

use crate::sim::{Bundle, Sim, Way, spawn, wait_until};

/// A bundle that asks for `count` GPUs and does not wait for them.
fn at_once(sim: &Sim, count: u32) -> Bundle {
    sim.bundle().count(count).env("RUNGPU_WAIT=0")
}

/// Starts a container that must wait, and returns once it is in the queue.
fn enqueue(sim: &Sim, bundle: Bundle, way: Way, script: &str) -> Child {
    let bundle = bundle.env("RUNGPU_WAIT=forever");
    let child = spawn(&mut bundle.run_command(way, script));
    wait_until("it is in the queue", || sim.column("queue", "name").ends_with(&bundle.id));
    child
}
