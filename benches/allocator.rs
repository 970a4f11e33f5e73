//! What the allocator costs: a grant, a hand-over, and waiting.

mod common;

use std::io::{BufRead, BufReader};
use std::process::{Child, ExitCode, Stdio};
use std::time::{Duration, Instant};

use common::sim::{Host, Sim, Way, command, run, sh, spawn, wait_until, write};
use common::{milliseconds, time_call, time_life};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

const ROUNDS: usize = 40;
/// The benchmark `outside` has the cost of asking the driver.
const UNASKED: &str = "[allocator]\navoid-busy = false\n";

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

        sim.config(UNASKED);
        report("grant of a count, no other lease", grant(sim, "RUNGPU_COUNT=1"));
        let sharing = |n| {
            sim.bundle()
                .gpus(&format!("{}", n % 4))
                .env(&format!("RUNGPU_OWNER=u{}", n % 15))
                .sleeper(Way::Shim)
        };
        let sharers: Vec<_> = (0..100).map(sharing).collect();
        report("grant of a count, 100 live leases", grant(sim, "RUNGPU_COUNT=2"));
        report("grant of a shared GPU, 100 live leases", grant(sim, "NVIDIA_VISIBLE_DEVICES=0"));
        sim.config(&format!("{UNASKED}[[quota]]\nowners = ['*']\nmax-gpus = 8"));
        report("grant of a count, 100 live leases, quotas", grant(sim, "RUNGPU_COUNT=2"));
        sim.config(UNASKED);
        drop(sharers);
        report("attach of a GPU to a running container", attach(sim));

        let hand_overs: Vec<_> = (0..ROUNDS).map(|round| hand_over(sim, round)).collect();
        report(
            "from a release to the waiter's command, longest",
            *hand_overs.iter().max().unwrap(),
        );
        report("from a release to the waiter's command, median", median(hand_overs));
        crowds(sim);
        long_fair_queue(sim);
        full_history();
        true
    })
}

fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() / 2]
}

/// From opening the ledger to having the lease, as a freshly started shim logs it.
fn grant(sim: &Sim, variable: &str) -> Duration {
    let bundle = sim.bundle().env(variable).env("RUNGPU_OWNER=u0");
    bundle.run_command(Way::Shim, "true");
    sh("rm -f /run/log");
    for _ in 0..ROUNDS {
        time_call(&bundle, Way::Shim, "--debug --log /run/log run");
    }
    let times = sh("sed -n 's/.*granted in \\([0-9]*\\) us.*/\\1/p' /run/log");
    median(times.lines().map(|time| Duration::from_micros(time.parse().unwrap())).collect())
}

fn attach(sim: &Sim) -> Duration {
    let container = sim.bundle().gpus("none").sleeper(Way::Shim);
    let round = |_| {
        let start = Instant::now();
        run(command("rungpuctl attach").arg(container.id())).success();
        let time = start.elapsed();
        run(command("rungpuctl detach").arg(container.id())).success();
        time
    };
    median((0..ROUNDS).map(round).collect())
}

fn waiter(sim: &Sim) -> Child {
    let waiter = spawn(&mut command("rungpuctl run --count 8 --wait forever echo"));
    wait_until("it waits", || !sim.column("queue", "name").is_empty());
    waiter
}

/// Queues of several lengths for a host that is full, but for one GPU outside the pool.
fn crowds(sim: &Sim) {
    sim.config("[allocator]\npool = [0, 1, 2, 3, 4, 5, 6]");
    let _holder = sim.bundle().count(7).sleeper(Way::Shim);
    let (plain, ours) = (sim.bundle(), sim.bundle().gpus("7"));
    let ratio = || {
        let lives = [(&plain, Way::Plain), (&ours, Way::Shim)];
        lives.iter().for_each(|(bundle, way)| drop(bundle.run_command(*way, "true")));
        let rounds = Vec::from_iter(
            (0..ROUNDS * 2).map(|_| lives.map(|(bundle, way)| time_life(bundle, way))),
        );
        let [plain, ours] =
            [0, 1].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
        (milliseconds(ours), ours.as_secs_f64() / plain.as_secs_f64())
    };
    let (alone, mut waiters) = (ratio(), Vec::new());
    for count in [100, 200, 1000] {
        while waiters.len() < count {
            let mut waiter = command("rungpuctl run --count 1 --wait forever true");
            waiters.push(waiter.stderr(Stdio::null()).spawn().unwrap());
        }
        wait_until("all wait", || {
            sh("ls /run/rungpu/leases | grep -c waiting") == count.to_string()
        });
        std::thread::sleep(Duration::from_secs(3));
        let sum = |file: &str, start: &str| -> f64 {
            let number = |waiter: &Child| {
                let text =
                    std::fs::read_to_string(format!("/proc/{}/{file}", waiter.id())).unwrap();
                text.lines().find_map(|line| {
                    line.strip_prefix(start)?.split_whitespace().next()?.parse::<f64>().ok()
                })
            };
            waiters.iter().filter_map(number).sum()
        };
        let (before, start) = (sum("schedstat", ""), Instant::now());
        std::thread::sleep(Duration::from_secs(30));
        let cores = (sum("schedstat", "") - before) / 1e9 / start.elapsed().as_secs_f64();
        println!(
            "{:<52}{cores:>8.4} of a core, {:.0} MiB",
            format!("{count} waiters"),
            sum("smaps_rollup", "Pss:") / 1024.0
        );
        if count == 200 {
            let (time, to_plain) = ratio();
            println!(
                "{:<52}{:>8.2} ({:.2} by ratios to plain runc)",
                "a start beside them, over one beside none",
                time / alone.0,
                to_plain / alone.1
            );
        }
    }
    waiters.iter_mut().rev().for_each(|waiter| drop(waiter.kill().and_then(|()| waiter.wait())));
}

/// The processor time that it takes to serve waiters of 15 owners in fair order, under a quota.
fn long_fair_queue(sim: &Sim) {
    sim.config("[allocator]\norder = 'fair'\n[[quota]]\nowners = ['*']\nmax-gpus = 2");
    let rounds = [0; 5].map(|_| [60, 600].map(|count| time_to_empty(sim, count)));
    let [short, long] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
    let ratio = long.as_secs_f64() / short.as_secs_f64();
    let what = "serving 600 waiters in fair order, over 60";
    println!("{what:<52}{ratio:>8.1} ({long:.2?} and {short:.2?} of processor time)");
    sim.config("");
}

fn time_to_empty(sim: &Sim, count: usize) -> Duration {
    // `status` removes the records of the waiters that were killed before.
    sh("rungpuctl status; rungpuctl drain all");
    let waiter = |n: usize| {
        let mut waiter = command("rungpuctl run --count 1 --wait forever true");
        waiter.env("RUNGPU_OWNER", format!("u{}", n % 15)).stderr(Stdio::null()).spawn().unwrap()
    };
    let mut waiters = Vec::from_iter((0..count).map(waiter));
    wait_until("all wait", || sh("ls /run/rungpu/leases | grep -c waiting") == count.to_string());
    let used_so_far = |waiter: &Child| {
        let text = std::fs::read_to_string(format!("/proc/{}/schedstat", waiter.id())).unwrap();
        Duration::from_nanos(text.split_whitespace().next().unwrap().parse().unwrap())
    };
    let before: Duration = waiters.iter().map(used_so_far).sum();
    sh("rungpuctl resume all");
    // Until it is reaped, a process that has ended still tells what it has used.
    for waiter in &waiters {
        let pid = WaitId::Pid(Pid::from_child(waiter));
        waitid(pid, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    }
    let after: Duration = waiters.iter().map(used_so_far).sum();
    assert!(waiters.iter_mut().all(|waiter| waiter.wait().unwrap().success()));
    assert!(!sim.states().contains("held"));
    after - before
}

/// Both of its files are full.
fn full_history() {
    let line = |n: u32| {
        let line = serde_json::json!({
            "version": 1, "lease": format!("{n:032}"), "owner": format!("u{}", n % 15),
            "holder": "train", "id": format!("{n:064}"), "gpus": [format!("GPU-{n:036}")],
            "weight": 1_000_000, "wait": 0, "start": n, "end": n + 60, "ended": "exited",
        });
        format!("{line}\n")
    };
    sh("rungpuctl enforce");
    write("/var/lib/rungpu/history.1", String::from_iter((0..110_000).map(line)));
    write("/var/lib/rungpu/history", String::from_iter((110_000..220_000).map(line)));
    for report in ["usage", "history", "history --csv", "history --json"] {
        let cost =
            sh(&format!("/usr/bin/time -f '%e s, %M KiB' rungpuctl {report} 2>&1 >/dev/null"));
        println!("{:<52}{cost:>18}", format!("{report} over 220000 jobs"));
    }
}

fn hand_over(sim: &Sim, round: usize) -> Duration {
    let mut holder = spawn(&mut command("rungpuctl run --count 8 sleep 600"));
    wait_until("it holds", || sim.states().starts_with("held"));
    let mut waiter = waiter(sim);
    // So that the release falls anywhere between two of the waiter's looks.
    std::thread::sleep(Duration::from_millis(round as u64 * 3));
    let start = Instant::now();
    let pid = Pid::from_child(&holder);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    BufReader::new(waiter.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let time = start.elapsed();
    holder.wait().and_then(|_| waiter.wait()).unwrap();
    time
}
