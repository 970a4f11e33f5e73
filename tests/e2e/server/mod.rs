//! A server that many people share: owners, quotas, shares, drains, limits and the history.

mod advice;
mod bookings;
mod clock;
mod day;
mod drains;
mod ending;
mod evicting;
mod given_nodes;
mod history;
mod jobs;
mod joining;
mod monitors;
mod notify;
pub mod outside;
mod owners;
mod quotas;
mod shares;
mod surprises;
mod time;
mod top;
mod typing;
mod waiting;
mod warnings;

use std::process::Child;

use serde_json::Value;

use crate::sim::{Bundle, Sim, as_user, command, sh, spawn, wait_until, write};

/// Makes the accounts ann, bob and cy. All may hold GPUs, and ann is also of the staff.
fn add_users() {
    sh("sed -i '/^\\(staff\\|rungpu\\):/d' /etc/group
        printf 'rungpu:x:2999:ann,bob,cy\\nstaff:x:2998:ann\\n' >>/etc/group
        printf '%s::/:/bin/sh\\n' ann:x:3001:3001 bob:x:3002:3002 cy:x:3003:3003 >>/etc/passwd
        rungpuctl status");
}

/// The words that run a command as one of them.
fn by(name: &str) -> String {
    as_user((3001..).zip(["ann", "bob", "cy"]).find(|user| user.1 == name).unwrap().0, Some(2999))
}

/// A container of a declared owner, which does not wait.
fn of(sim: &Sim, owner: &str) -> Bundle {
    sim.bundle().env(&format!("RUNGPU_OWNER={owner}")).env("RUNGPU_WAIT=0")
}

/// Starts `rungpuctl run` as `user`, and returns once it is among the `leases` or in the `queue`.
fn job(sim: &Sim, list: &str, user: &str, name: &str, rest: &str) -> Child {
    let child = spawn(&mut command(&format!(
        "{} rungpuctl run --wait forever --name {name} {rest}",
        by(user)
    )));
    wait_until("it is listed", || sim.column(list, "name").contains(name));
    child
}

fn json_of(line: &str) -> Value {
    serde_json::from_str(&sh(line)).unwrap()
}

/// Each job of the history as `owner holder ended`.
fn endings() -> Vec<String> {
    let jobs = json_of("rungpuctl history --json")["jobs"].as_array().unwrap().clone();
    let mut lines =
        Vec::from_iter(jobs.iter().map(|job| {
            ["owner", "holder", "ended"].map(|key| job[key].as_str().unwrap()).join(" ")
        }));
    lines.sort();
    lines
}

fn set_use(sim: &Sim, gpu: usize, percent: u32, mebibytes: u32) {
    write(format!("/run/sim/use/{}", sim.uuid(gpu)), format!("{percent} {mebibytes}"));
}

/// Starts `rungpuctl run` as root, and returns the value of `RUNGPU_LEASE` that its command got.
fn run_to_join(flags: &str) -> (Child, String) {
    sh("rm -f /run/key");
    let script = "echo $RUNGPU_LEASE >/run/key.new; mv /run/key.new /run/key; exec sleep 600";
    let child = spawn(command(&format!("rungpuctl run {flags} -- sh -c")).arg(script));
    wait_until("it has its key", || std::path::Path::new("/run/key").exists());
    (child, format!("RUNGPU_LEASE={}", sh("cat /run/key")))
}

fn stop(child: Child) {
    sh(&format!("kill {}", child.id()));
    drop(crate::sim::finish(child));
}

/// Runs `enforce` until it says this.
fn enforce_until(said: &str) {
    wait_until(said, || sh("rungpuctl enforce").contains(said));
}
