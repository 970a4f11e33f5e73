//! What it costs to count those who compute without a lease. With `RUNGPU_BENCH_REAL_NVML` set, the
//! host has NVIDIA's real driver on the emulated module.

#[path = "../tests/sim/mod.rs"]
mod sim;

use std::process::{Child, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rungpu_linux::processes;
use sim::{Host, Sim, command, sh, wait_until};

const WATCHED_FOR: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    let mut host = Host::with_gpus(8);
    if std::env::var_os("RUNGPU_BENCH_REAL_NVML").is_some() {
        host = host.real_driver("550");
    }
    host.main(|sim| {
        sh("rungpuctl list");
        starts_at_once(sim);
        (0..8).for_each(|gpu| sim.occupy(gpu, 1));
        sh("rungpuctl enforce");
        let waiters = start(200, "--count 1", "waiting");
        report("200 waiters behind occupied GPUs", &Vec::from_iter(waiters.iter().map(Child::id)));
        top();
        end(waiters);
        true
    })
}

/// Returns once all their records have `phase` in their names.
fn start(count: usize, flags: &str, phase: &str) -> Vec<Child> {
    let line = format!("rungpuctl run {flags} --wait forever sleep 600");
    let jobs =
        Vec::from_iter((0..count).map(|_| command(&line).stderr(Stdio::null()).spawn().unwrap()));
    wait_until(phase, || {
        sh(&format!("ls /run/rungpu/leases | grep -c {phase} || true")) == count.to_string()
    });
    jobs
}

fn end(jobs: Vec<Child>) {
    for mut job in jobs.into_iter().rev() {
        sh(&format!("kill {}", job.id()));
        job.wait().unwrap();
    }
}

fn starts_at_once(sim: &Sim) {
    let (before, began) = (sim.nvml_loads(), Instant::now());
    let jobs = start(32, "--memory 16GiB", "held");
    println!(
        "{:<36}{:.1?}, loading NVML {} times",
        "32 shares at once",
        began.elapsed(),
        sim.nvml_loads() - before
    );
    end(jobs);
}

fn top() {
    let tmux = "tmux -S /run/tmux -f /dev/null";
    let pid = sh(&format!(
        "{tmux} new -d -x 80 -y 24 -P -F '#{{pane_pid}}' 'exec rungpuctl top' 2>/dev/null"
    ));
    wait_until("it is shown", || sh(&format!("{tmux} capture-pane -p")).contains("200 like"));
    report("top, with those waiters", &[pid.parse().unwrap()]);
    sh(&format!("{tmux} kill-server"));
}

/// The driver is asked in child processes, so its time is theirs.
fn report(what: &str, pids: &[u32]) {
    let used = |&pid: &u32| {
        let schedstat = std::fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
        let own = schedstat.split(' ').next().unwrap().parse().unwrap();
        let stat = processes::stat(pid).unwrap();
        [
            Duration::from_nanos(own),
            processes::start_time((stat.cutime + stat.cstime).unsigned_abs()),
        ]
    };
    let total = || {
        pids.iter().map(used).fold([Duration::ZERO; 2], |sum, it| [sum[0] + it[0], sum[1] + it[1]])
    };
    std::thread::sleep(Duration::from_secs(3));
    let (before, began) = (total(), Instant::now());
    std::thread::sleep(WATCHED_FOR);
    let after = total();
    let [own, drivers] =
        [0, 1].map(|part| (after[part] - before[part]).div_duration_f64(began.elapsed()));
    println!("{what:<36}{own:.4} of a core, and {drivers:.4} in the driver");
}
