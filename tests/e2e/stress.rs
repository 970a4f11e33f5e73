//! Many containers at once, killed at random. `make stress` runs a long round of this.
//!
//! The containers are the witnesses: each takes a `flock` for every GPU that it can open, in
//! the mode of its hold, and leaves a file if it finds one taken.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::sim::{Bundle, Cgroups, Host, Way, finish, run, sh, spawn, wait_until};

const GPUS: u32 = 8;
const AT_A_TIME: usize = 32;

#[derive(Default)]
struct Tally {
    finished: AtomicU32,
    killed: AtomicU32,
}

#[test]
fn no_gpu_is_granted_twice_or_leaked_and_nobody_is_refused() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (total, seed) =
        (setting("RUNGPU_STRESS_CONTAINERS", 160u32), setting("RUNGPU_STRESS_SEED", 1));
    for (round, cgroups) in (0..).zip([Cgroups::V1, Cgroups::V2]) {
        Host::with_gpus(GPUS).cgroups(cgroups).run(|sim| {
            sim.config("[allocator]\nmax-wait = '1h'");
            sh("mkdir /run/locks");
            let image = sim.bundle().bind("/run/locks", "/locks").env("RUNGPU_WAIT=forever");
            let (next, tally) = (AtomicU32::new(0), Tally::default());
            std::thread::scope(|scope| {
                for _ in 0..AT_A_TIME {
                    scope.spawn(|| {
                        while let number = next.fetch_add(1, Ordering::Relaxed)
                            && number < total / 2
                        {
                            let seed =
                                [seed, round, number, 0, 0, 0, 0, 0].map(u32::to_le_bytes).concat();
                            let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
                            one_container(image.twin(&format!("s{number}")), random, &tally);
                        }
                    });
                }
            });
            assert_eq!(
                sh("ls /run/locks | grep shared || true"),
                "",
                "containers found their GPU in use"
            );
            wait_until("no lease is left", || sim.column("leases", "name").is_empty());
            assert_eq!(sh("ls -A /run/rungpu/leases"), "lock");
            assert_eq!(
                sim.bundle().count(GPUS).env("RUNGPU_WAIT=0").output(Way::Shim, "gpus"),
                "0,1,2,3,4,5,6,7"
            );
            let [finished, killed] = [tally.finished, tally.killed].map(AtomicU32::into_inner);
            assert!(finished > 0 && killed > 0);
            eprintln!("cgroup {cgroups:?}: {finished} containers finished, {killed} were killed");
        });
    }
}

#[test]
fn the_containers_would_notice_a_shared_gpu() {
    Host::with_gpus(1).run(|sim| {
        sh("mkdir /run/locks");
        let sharing = || sim.bundle().gpus("0").bind("/run/locks", "/locks");
        let _first = sharing().start(Way::Shim, "exec probe hold exclusive 600000").unwrap();
        wait_until("it is noticed", || {
            sharing().output(Way::Shim, "probe hold shared 0");
            sh("ls /run/locks").contains("shared-0")
        });
    });
}

fn one_container(bundle: Bundle, mut random: TestRng, tally: &Tally) {
    let mut below = |limit: u32| random.next_u32() % limit;
    let (mut bundle, hold, count) =
        match (below(10), [1, 1, 1, 2, 2, 3, 4, GPUS][below(8) as usize]) {
            (0..6, count) => (bundle.count(count), "exclusive", count),
            (6, _) => (bundle.gpus(&below(GPUS).to_string()), "exclusive", 1),
            (7, _) => (bundle.gpus(&format!("{},{}", below(4), 4 + below(4))), "shared", 2),
            (8, count) => (bundle.count(count), "shared", count),
            _ => (bundle.gpus("all"), "monitor", GPUS),
        };
    bundle = bundle.env(&format!("RUNGPU_HOLD={hold}"));
    if below(4) == 0 {
        bundle = bundle.sharing_pids();
    }
    let way = Way::BOTH[below(2) as usize];
    let mut child =
        spawn(&mut bundle.run_command(way, &format!("exec probe hold {hold} {}", below(40))));

    let kill = below(3) == 0;
    if kill {
        // Anywhere from the shim's first instruction, through the queue, to the container's end.
        let longest = [20, 200, 2000][below(3) as usize];
        std::thread::sleep(Duration::from_millis(below(longest).into()));
        match below(2) {
            0 => child.kill().unwrap(),
            _ => drop(run(bundle.call(way, "kill").arg("KILL"))),
        }
    }
    let status = child.wait().unwrap();
    // As an engine would. A runtime that was killed leaves its container behind.
    drop(run(&mut bundle.call(way, "delete --force")));
    if kill && !status.success() {
        tally.killed.fetch_add(1, Ordering::Relaxed);
    } else {
        assert_eq!(finish(child).success(), count.to_string(), "{}", bundle.id);
        tally.finished.fetch_add(1, Ordering::Relaxed);
    }
}
