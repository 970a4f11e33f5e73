//! What it costs to confine a `rungpuctl run`, and what the filters cost everybody else.

#[path = "../tests/sim/mod.rs"]
mod sim;

use std::fs::{self, File};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use sim::fence::{self, login};
use sim::{Cgroups, Host, command, finish, run, sh, spawn, wait_until};

const SOCKET: &str = "/run/rungpu-fence.socket";
const ROUNDS: usize = 101;

fn main() -> ExitCode {
    Host::with_gpus(8).cgroups(Cgroups::Systemd).main(|sim| {
        fence::install(sim);
        sim.config("[allocator]\navoid-busy = false");
        one_run("a run, confined");
        sim.config("[allocator]\navoid-busy = false\nfence = true");
        sh("rungpuctl warm");
        one_run("the same, with the fence up");
        other_devices();
        many_at_once(200)
    })
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Without the socket a run is not confined. The two take turns.
fn one_run(name: &str) {
    let time = || {
        // The step of the last run may still be at work.
        std::thread::sleep(Duration::from_millis(60));
        let began = Instant::now();
        run(&mut command("rungpuctl run --count 1 true")).success();
        began.elapsed()
    };
    let mut confined = Vec::new();
    let mut plain = Vec::new();
    for _ in 0..ROUNDS {
        confined.push(time());
        fs::rename(SOCKET, "/run/hidden").unwrap();
        plain.push(time());
        fs::rename("/run/hidden", SOCKET).unwrap();
    }
    let [confined, plain] = [confined, plain].map(median);
    println!(
        "{name:<36}{confined:.1?}, beside {plain:.1?}: {:.1?} more",
        confined.saturating_sub(plain)
    );
}

/// This process takes turns between a job's cgroup behind the fence, and its own.
fn other_devices() {
    let mut job =
        spawn(&mut command(&format!("{} rungpuctl run --count 1 sleep 600", login("ann"))));
    let cgroup_of =
        |pid: u32| sh(&format!("echo /sys/fs/cgroup$(sed -n s/^0:://p /proc/{pid}/cgroup)"));
    wait_until("it is confined", || cgroup_of(job.id()).contains("rungpu-job-"));
    let [inside, outside] = [job.id(), std::process::id()].map(cgroup_of);
    let time = |cgroup: &str| {
        const OPENS: u32 = 20_000;
        fs::write(format!("{cgroup}/cgroup.procs"), "0").unwrap();
        let began = Instant::now();
        (0..OPENS).for_each(|_| drop(File::open("/dev/null").unwrap()));
        began.elapsed() / OPENS
    };
    let (filtered, plain) = (0..ROUNDS).map(|_| (time(&inside), time(&outside))).unzip();
    let [filtered, plain] = [filtered, plain].map(median);
    let ratio = filtered.div_duration_f64(plain);
    println!(
        "{:<36}{filtered:.0?}, beside {plain:.0?}: {ratio:.2} times",
        "opening /dev/null behind both"
    );
    sh(&format!("kill {}", job.id()));
    job.wait().unwrap();
}

/// Each job stays until all have started.
fn many_at_once(count: usize) -> bool {
    sh("mkdir -m 777 /run/started; touch /run/gate");
    let gate = File::open("/run/gate").unwrap();
    gate.lock().unwrap();
    let script = "open-gpus; : >/run/started/$$; exec flock --shared /run/gate true";
    let line = format!("{} rungpuctl run --memory 1GiB --wait 5m sh -c", login("ann"));
    let began = Instant::now();
    let jobs = Vec::from_iter((0..count).map(|_| spawn(command(&line).arg(script))));
    wait_until("all have started", || fs::read_dir("/run/started").unwrap().count() == count);
    let took = began.elapsed();
    drop(gate);
    let confined = jobs.into_iter().map(finish).filter(|it| it.ok && it.stdout.len() == 1).count();
    println!("{:<36}{confined} confined after {took:.1?}", format!("{count} runs at once"));
    confined == count
}
