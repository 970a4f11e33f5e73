//! What the allocator costs: a grant, a hand-over, and waiting.

mod common;

use std::io::{BufRead, BufReader};
use std::process::{Child, ExitCode};
use std::time::{Duration, Instant};

use common::sim::{Host, Sim, Way, command, sh, spawn, wait_until};
use common::{milliseconds, time_call, time_life};

const ROUNDS: usize = 40;

fn main() -> ExitCode {
    Host::with_gpus(8).main(|sim| {
        let plain = sim.bundle();
        plain.run_command(Way::Plain, "true");
        let start = median((0..ROUNDS).map(|_| time_life(&plain, Way::Plain)).collect());
        let report = |what: &str, time: Duration| {
            let ratio = time.as_secs_f64() / start.as_secs_f64();
            println!("{what:<52}{:>8.2} ms {ratio:>6.3} of a plain start", milliseconds(time));
        };
        report("create, start and delete under plain runc", start);

        report("grant of a count, no other lease", grant(sim, "RUNGPU_COUNT=1"));
        let sharing = |n| sim.bundle().gpus(&format!("{}", n % 4)).sleeper(Way::Shim);
        let sharers: Vec<_> = (0..100).map(sharing).collect();
        report("grant of a count, 100 live leases", grant(sim, "RUNGPU_COUNT=2"));
        report("grant of a shared GPU, 100 live leases", grant(sim, "NVIDIA_VISIBLE_DEVICES=0"));
        println!("{:<52}{:>8.2} % of a core", "waiting behind 100 live leases", waiting(sim));
        drop(sharers);

        let hand_overs: Vec<_> = (0..ROUNDS).map(|round| hand_over(sim, round)).collect();
        report(
            "from a release to the waiter's command, longest",
            *hand_overs.iter().max().unwrap(),
        );
        report("from a release to the waiter's command, median", median(hand_overs));
        true
    })
}

fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() / 2]
}

/// From opening the ledger to having the lease, as a freshly started shim logs it.
fn grant(sim: &Sim, variable: &str) -> Duration {
    let bundle = sim.bundle().env(variable);
    bundle.run_command(Way::Shim, "true");
    sh("rm -f /run/log");
    for _ in 0..ROUNDS {
        time_call(&bundle, Way::Shim, "--debug --log /run/log run");
    }
    let times = sh("sed -n 's/.*granted in \\([0-9]*\\) us.*/\\1/p' /run/log");
    median(times.lines().map(|time| Duration::from_micros(time.parse().unwrap())).collect())
}

fn waiter(sim: &Sim) -> Child {
    let waiter = spawn(&mut command("rungpuctl run --count 8 --wait forever echo"));
    wait_until("it waits", || !sim.column("queue", "name").is_empty());
    waiter
}

fn waiting(sim: &Sim) -> f64 {
    let mut waiter = waiter(sim);
    let on_cpu =
        || sh(&format!("cut -d' ' -f1 /proc/{}/schedstat", waiter.id())).parse::<f64>().unwrap();
    let (before, start) = (on_cpu(), Instant::now());
    std::thread::sleep(Duration::from_secs(10));
    let share = (on_cpu() - before) / 1e9 / start.elapsed().as_secs_f64();
    waiter.kill().and_then(|()| waiter.wait()).unwrap();
    share * 100.0
}

fn hand_over(sim: &Sim, round: usize) -> Duration {
    let mut holder = spawn(&mut command("rungpuctl run --count 8 sleep 600"));
    wait_until("it holds", || sim.states().starts_with("held"));
    let mut waiter = waiter(sim);
    // So that the release falls anywhere between two of the waiter's looks.
    std::thread::sleep(Duration::from_millis(round as u64 * 3));
    let start = Instant::now();
    let pid = rustix::process::Pid::from_child(&holder);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    BufReader::new(waiter.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let time = start.elapsed();
    holder.wait().and_then(|_| waiter.wait()).unwrap();
    time
}
