//! What a GPU adds to a container's life, beside plain runc in interleaved rounds.
//!
//! `RUNGPU_BENCH_RUNTIME=PATH[:PATH...]` adds a column for each other runtime. An argument
//! selects the rows whose names have it in them. With `RUNGPU_BENCH_REAL_NVML` set, the host has
//! NVIDIA's real driver on the emulated module, and only whole lives are measured.

mod case;
#[path = "../common/mod.rs"]
mod common;
mod rounds;

use std::process::ExitCode;
use std::time::Duration;

use case::{Case, Contender};
use common::sim::{Host, Sim, Way, amd, link, sh, write};
use common::{milliseconds, time_call, time_life};
use rounds::Rounds;

const ROUNDS: usize = 150;
/// The packages install it, so each call has it to read.
const PACKAGED_CONFIG: &str = include_str!("../../configs/config.toml");
const ONE: &[&str] = &["NVIDIA_VISIBLE_DEVICES=0"];
/// Another runtime knows no count, and gives the same GPU.
const ONE_BY_COUNT: &[&str] = &["NVIDIA_VISIBLE_DEVICES=0", "RUNGPU_COUNT=1"];
const ALL: &[&str] = &["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=all"];
/// Each a name, the container's variables, and the number of libraries in its image.
const CASES: [(&str, &[&str], u32); 6] = [
    ("no GPU", &[], 0),
    ("1 GPU by name", ONE, 0),
    ("1 GPU by count", &["RUNGPU_COUNT=1"], 0),
    ("8 GPUs, all capabilities", ALL, 0),
    ("the same, 3,000 libraries", ALL, 3_000),
    ("the same, 30,000 libraries", ALL, 30_000),
];

fn main() -> ExitCode {
    let others = std::env::var("RUNGPU_BENCH_RUNTIME").unwrap_or_default();
    let others = &Vec::from_iter(others.split_terminator(':'));
    if std::env::var_os("RUNGPU_BENCH_REAL_NVML").is_some() {
        return Host::with_gpus(8).real_driver("550").main(|sim| {
            sim.config(PACKAGED_CONFIG);
            real_lives(sim, others);
            true
        });
    }
    // AMD's cards are not served until NVIDIA's have gone.
    Host::with_gpus(8).and_amd(8).main(|sim| {
        sim.config(PACKAGED_CONFIG);
        lives(sim, others);
        calls(sim, others);
        memory(sim);
        slow_nvml(sim);
        amd_lives(sim);
        true
    })
}

fn is_selected(name: &str) -> bool {
    let mut wanted = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).peekable();
    wanted.peek().is_none() || wanted.any(|part| name.contains(&part))
}

fn heading(title: &str, others: &[&str]) {
    let columns = ["shim", "hook alone", "floor"].into_iter().chain(others.iter().map(|_| "other"));
    let columns: String = columns.map(|name| format!("{name:>14}")).collect();
    println!("\n{title:<30}{:>10}{columns}", "runc");
}

fn lives(sim: &Sim, others: &[&str]) {
    heading("Ratio of a whole life", others);
    for (name, variables, libraries) in CASES.into_iter().filter(|case| is_selected(case.0)) {
        // Another runtime knows no count, and may take seconds for the larger images.
        let others = if libraries <= 3_000 && !name.ends_with("count") { others } else { &[] };
        let case = Case::new(sim, variables, libraries, others);
        let life = |one: &Contender| {
            sim.forget_readings();
            one.life()
        };
        Rounds::measure(&case.contenders, ROUNDS, life).print_ratios(name);
    }
    let name = "a count, avoid-busy = false";
    if is_selected(name) {
        sim.config("[allocator]\navoid-busy = false");
        let case = Case::new(sim, ONE_BY_COUNT, 0, others);
        Rounds::measure(&case.contenders, ROUNDS, Contender::life).print_ratios(name);
        sim.config(PACKAGED_CONFIG);
    }
    let name = "1 GPU, 32 starts at once";
    if is_selected(name) {
        let case = Case::new(sim, ONE, 0, others);
        Rounds::measure(&case.contenders, 41, Contender::many_at_once).print_ratios(name);
    }
}

/// A cold start finds no cache, as the first one after a boot or a change of the driver does.
fn real_lives(sim: &Sim, others: &[&str]) {
    heading("Ratio of a life, real NVML", others);
    for (name, variables, is_cold) in [
        ("1 GPU by name", ONE, false),
        ("the same, cold", ONE, true),
        ("1 GPU by count", ONE_BY_COUNT, false),
        ("8 GPUs, all capabilities", ALL, false),
    ] {
        if !is_selected(name) {
            continue;
        }
        let case = Case::new(sim, variables, 0, others);
        let life = |one: &Contender| {
            if is_cold {
                sh("rm -f /run/rungpu/host");
            }
            sim.forget_readings();
            time_life(&one.fresh("once").0, one.way)
        };
        Rounds::measure(&case.contenders, 41, life).print_ratios(name);
    }
}

fn calls(sim: &Sim, others: &[&str]) {
    heading("Milliseconds added to a call", others);
    let case = Case::new(sim, &[], 0, others);
    let name = "state";
    if is_selected(name) {
        let running = sim.bundle().sleeper(Way::Plain);
        let state = |one: &Contender| time_call(&one.as_for(running.id()), one.way, "state");
        Rounds::measure(&case.contenders, ROUNDS * 5, state).print_differences(name);
    }
    let name = "create, no GPU, runc stubbed";
    if is_selected(name) {
        // The time of runc's own `create` varies by several times what is to be measured.
        link("/usr/local/sbin/runc", "/bin/true");
        let create = |one: &Contender| time_call(&one.as_for("none"), one.way, "create");
        Rounds::measure(&case.contenders, ROUNDS * 5, create).print_differences(name);
        sh("rm /usr/local/sbin/runc");
    }
}

fn memory(sim: &Sim) {
    if !is_selected("memory") {
        return;
    }
    println!("\n{:<30}{:>10}{:>14}{:>14}", "MiB resident at most", "cache", "shim", "hook alone");
    // The kernel counts a child, and what ran before an `exec`, in with the process.
    let peak = |command: &str| {
        sh(&format!("/usr/bin/time -f %M {command} 2>&1")).parse::<f64>().unwrap() / 1024.0
    };
    write("/run/no-runtime.toml", "runtimes = ['true']");
    for (name, variables, libraries) in CASES {
        let case = Case::new(sim, variables, libraries, &[]);
        let fresh = case.plain().fresh("measured");
        let container = fresh.0.create(Way::ByHand, "true").unwrap();
        write("/run/state", container.state().to_string());
        let hook = peak("rungpu-hook prestart </run/state");
        let cache = std::fs::metadata(fresh.0.dir.join("rootfs/etc/ld.so.cache")).unwrap().len();
        drop(container);
        // Discovery is the most that the shim does.
        sh("rm -f /run/rungpu/host");
        let dir = fresh.0.dir.display();
        let shim =
            peak(&format!("env RUNGPU_CONFIG=/run/no-runtime.toml rungpu create -b {dir} x"));
        println!("{name:<30}{:>6} KiB{shim:>14.1}{hook:>14.1}", cache >> 10);
    }
}

fn slow_nvml(sim: &mut Sim) {
    if !is_selected("NVML") {
        return;
    }
    let case = Case::new(sim, ONE, 0, &[]);
    sim.change(|host| host.nvml_delay = Duration::from_secs(2));
    sh("rm /run/rungpu/host");
    println!("\nWith an NVML that takes 2 s, 32 starts at once through the shim");
    for cache in ["cold", "warm"] {
        let before = sim.nvml_loads();
        let time = milliseconds(case.shim().many_at_once());
        println!("{cache:<30}{time:>7.0} ms, loading it {} times", sim.nvml_loads() - before);
    }
}

/// On a host that has only AMD's GPUs, with the same config.
fn amd_lives(sim: &mut Sim) {
    heading("Ratio of a whole life", &[]);
    let measure = |sim: &Sim, name, variable| {
        if is_selected(name) {
            let case = Case::new(sim, &[variable], 0, &[]);
            Rounds::measure(&case.contenders, ROUNDS, Contender::life).print_ratios(name);
        }
    };
    sim.change(|host| *host = Host { amd: host.amd.clone(), ..Host::without_driver() });
    measure(sim, "AMD, 1 GPU by name", "AMD_VISIBLE_DEVICES=0");
    measure(sim, "AMD, 1 GPU by count", "RUNGPU_COUNT=1");
    measure(sim, "AMD, 8 GPUs", "AMD_VISIBLE_DEVICES=all");

    sim.change(|host| host.amd = (0..8).map(amd::Card::mi300).collect());
    sh("rm -r /dev/kfd /dev/dri");
    amd::make_nodes(&sim.host.amd);
    measure(sim, "AMD, 1 of 64 partitions", "RUNGPU_COUNT=1");
}
