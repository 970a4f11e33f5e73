//! Many containers at once, killed at random. `make stress` runs a long round of this.
//!
//! The containers are the witnesses: each takes a `flock` for every GPU that it can open, in
//! the mode of its hold, and leaves a file if it finds one taken.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::sim::{
    Bundle, Cgroups, Host, Way, as_user, command, finish, run, sh, spawn, wait_until,
};

const GPUS: u32 = 8;
const AT_A_TIME: usize = 32;

#[derive(Default)]
struct Tally {
    finished: AtomicU32,
    killed: AtomicU32,
}

#[test]
fn no_gpu_is_granted_twice_or_leaked_and_nobody_is_refused() {
    let (total, seed) =
        (setting("RUNGPU_STRESS_CONTAINERS", 160u32), setting("RUNGPU_STRESS_SEED", 1));
    let rounds = [
        (Host::with_gpus(GPUS), Cgroups::V1),
        (Host::with_gpus(GPUS), Cgroups::V2),
        (Host::with_amd(GPUS), Cgroups::V1),
        (Host::with_gpus(GPUS).and_amd(GPUS), Cgroups::V2),
    ];
    let per_round = total / u32::try_from(rounds.len()).unwrap();
    for (round, (host, cgroups)) in (0..).zip(rounds) {
        host.cgroups(cgroups).run(|sim| {
            let vendors = &vendors_of(&sim.host);
            sim.config(&format!("vendors = {vendors:?}\n[allocator]\nmax-wait = '1h'"));
            sh("mkdir /run/locks");
            let image = sim.bundle().bind("/run/locks", "/locks").env("RUNGPU_WAIT=forever");
            let (next, tally) = (AtomicU32::new(0), Tally::default());
            std::thread::scope(|scope| {
                for _ in 0..AT_A_TIME {
                    scope.spawn(|| {
                        while let number = next.fetch_add(1, Ordering::Relaxed)
                            && number < per_round
                        {
                            let seed =
                                [seed, round, number, 0, 0, 0, 0, 0].map(u32::to_le_bytes).concat();
                            let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
                            one_container(image.twin(&format!("s{number}")), vendors, random, &tally);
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
            for vendor in vendors {
                let all = with_list(sim.bundle(), vendor, "all").count(GPUS).env("RUNGPU_WAIT=0");
                assert_eq!(all.output(Way::Shim, "gpus").split(',').count(), GPUS as usize);
            }
            let [finished, killed] = [tally.finished, tally.killed].map(AtomicU32::into_inner);
            assert!(finished > 0 && killed > 0);
            eprintln!("{vendors:?}, cgroup {cgroups:?}: {finished} containers finished, {killed} were killed");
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

fn vendors_of(host: &Host) -> Vec<&'static str> {
    let present = [("nvidia", !host.gpus.is_empty()), ("amd", !host.amd.is_empty())];
    present.into_iter().filter(|(_, has_gpus)| *has_gpus).map(|(name, _)| name).collect()
}

fn with_list(bundle: Bundle, vendor: &str, list: &str) -> Bundle {
    bundle.env(&format!("{}_VISIBLE_DEVICES={list}", vendor.to_uppercase()))
}

/// Gives it the nodes of these GPUs, which are counted in the order of their minors.
fn with_nodes(bundle: &Bundle, vendor: &str, gpus: impl IntoIterator<Item = u32>) -> Bundle {
    let (common, own) = match vendor {
        "amd" => ("/dev/kfd", sh(&format!("ls /dev/dri/renderD* | tail -n {GPUS}"))),
        _ => ("/dev/nvidiactl", sh("ls /dev/nvidia[0-9]*")),
    };
    let own = Vec::from_iter(own.lines());
    let with_common = bundle.clone().device(common);
    gpus.into_iter().fold(with_common, |bundle, gpu| bundle.device(own[gpu as usize]))
}

fn one_container(bundle: Bundle, vendors: &[&str], mut random: TestRng, tally: &Tally) {
    let mut below = |limit: u32| random.next_u32() % limit;
    let vendor = vendors[below(2) as usize % vendors.len()];
    let listing = |list: &str| with_list(bundle.clone(), vendor, list);
    let (mut bundle, hold, count) =
        match (below(12), [1, 1, 1, 2, 2, 3, 4, GPUS][below(8) as usize]) {
            (0..6, count) => (listing("all").count(count), "exclusive", count),
            (6, _) => (listing(&below(GPUS).to_string()), "exclusive", 1),
            (7, _) => (listing(&format!("{},{}", below(4), 4 + below(4))), "shared", 2),
            (8, count) => (listing("all").count(count), "shared", count),
            (9, count) => (with_nodes(&bundle, vendor, 0..GPUS).count(count), "exclusive", count),
            (10, _) => (with_nodes(&bundle, vendor, [below(4), 4 + below(4)]), "exclusive", 2),
            // The probe counts the GPUs that it could compute on, which on AMD takes /dev/kfd.
            _ => (listing("all"), "monitor", if vendor == "amd" { 0 } else { GPUS }),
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

/// Calls `work` for each of a share of the containers, from `threads` threads.
fn in_parallel(
    threads: usize,
    divisor: u32,
    work: impl Fn(usize, u32, &mut dyn FnMut(u32) -> u32) + Sync,
) {
    let (total, next) = (setting("RUNGPU_STRESS_CONTAINERS", 160) / divisor, &AtomicU32::new(0));
    let one_thread = |thread| {
        while let number = next.fetch_add(1, Ordering::Relaxed)
            && number < total
        {
            let seed = [setting("RUNGPU_STRESS_SEED", 1), number, 0, 0, 0, 0, 0, 0]
                .map(u32::to_le_bytes)
                .concat();
            let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
            work(thread, number, &mut |limit| random.next_u32() % limit);
        }
    };
    std::thread::scope(|scope| {
        (0..threads).for_each(|thread| drop(scope.spawn(move || one_thread(thread))))
    });
}

/// Runs a command, and kills it after this many microseconds unless it has ended.
fn killed_after(line: &str, microseconds: u32) {
    let mut child = spawn(&mut command(line));
    std::thread::sleep(Duration::from_micros(microseconds.into()));
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// Each outside process stays on its GPU from before the first start, and is past its quota's time.
#[test]
fn no_count_gets_an_occupied_gpu_and_its_process_is_recorded_once_and_never_ended() {
    for host in [Host::with_gpus(GPUS), Host::with_amd(GPUS)] {
        host.run(|sim| {
            let vendor = vendors_of(&sim.host)[0];
            sim.config(
                "[allocator]\nmax-wait = '1h'\ngrace = 0\nwarn-before = 0\n\
                 [[quota]]\nowners = ['3001', '3004']\nmax-time = '1s'",
            );
            let mut occupied = Vec::new();
            let mut outsiders = [1, 4].map(|gpu| {
                let user = as_user(3000 + gpu, None);
                let process = spawn(&mut command(&format!("{user} sleep 6000")));
                let name = format!("cat /proc/{}/comm", process.id());
                wait_until("it is its user's", || sh(&name) == "sleep");
                if let Some(amds) = sim.amd_gpus().get(gpu as usize) {
                    amds.list_process(process.id(), 20480);
                    occupied.push(amds.minor.to_string());
                } else {
                    sim.occupy(gpu as usize, process.id());
                    occupied.push(gpu.to_string());
                }
                process
            });
            let image = sim.bundle().env("RUNGPU_WAIT=forever");
            in_parallel(16, 4, |_, number, below| {
                let mut bundle = image.twin(&format!("s{number}-")).count(1 + below(4));
                if below(2) == 0 {
                    bundle = with_nodes(&bundle, vendor, 0..GPUS);
                }
                match below(4) {
                    0 => killed_after("rungpuctl enforce", below(100_000)),
                    1 => drop(sh("rungpuctl enforce")),
                    _ => {}
                }
                let gpus = bundle.output(Way::BOTH[below(2) as usize], "gpus");
                let is_free = |gpu: &str| gpu != "none" && occupied.iter().all(|it| it != gpu);
                assert!(gpus.split(',').all(is_free), "{} got {gpus}", bundle.id);
            });
            assert_eq!(sh("rungpuctl enforce; sleep 1.1; rungpuctl enforce"), "");
            for process in &mut outsiders {
                assert!(process.try_wait().unwrap().is_none());
                process.kill().and_then(|()| process.wait()).unwrap();
            }
            let owners = "jq -r '.jobs[] | select(.outside) | .owner' | sort";
            let owners = sh(&format!("rungpuctl enforce; rungpuctl history --json | {owners}"));
            assert_eq!(owners, "3001\n3004");
        });
    }
}

#[test]
fn no_gpu_is_overbooked_and_no_quota_exceeded_among_evictions_and_drains() {
    Host::with_gpus(4).and_amd(2).run(|sim| {
        sim.config("vendors = ['nvidia', 'amd']\n[allocator]\nmax-wait = '1h'\norder = 'fair'\ngrace = 0\n[[quota]]\nowners = ['*']\nmax-gpus = 2");
        sh("mkdir /run/locks");
        let (image, finished) = (sim.bundle().bind("/run/locks", "/locks").env("RUNGPU_WAIT=forever"), AtomicU32::new(0));
        in_parallel(16, 2, |_, number, below| {
            let (owner, halves, way) = (below(3), 1 + below(2), Way::BOTH[below(2) as usize]);
            let bundle = image.twin(&format!("s{number}-")).env(&format!("RUNGPU_OWNER=u{owner}"));
            let (bundle, half) = if below(3) == 0 { (bundle.amd("all"), 32) } else { (bundle, 40) };
            let share = format!("RUNGPU_MEMORY={half}GiB");
            let bundle = if halves == 1 { bundle.env(&share) } else { bundle.count(1) };
            let mut child = spawn(&mut bundle.run_command(way, &format!("exec probe halves u{owner} {halves}")));
            let (fate, gpu) = (below(8), ["1", "2", "3", "amd:1"][below(4) as usize]);
            std::thread::sleep(Duration::from_millis(below(300).into()));
            match fate {
                0 => child.kill().unwrap(),
                1 => killed_after(&format!("rungpuctl evict {}", bundle.id), below(100_000)),
                2 => killed_after(&format!("rungpuctl drain {gpu}"), below(100_000)),
                3 => killed_after(&format!("rungpuctl resume {gpu}"), below(100_000)),
                4 => killed_after("rungpuctl enforce", below(100_000)),
                _ => {}
            }
            let has_succeeded = child.wait().unwrap().success();
            drop(run(&mut bundle.call(way, "delete --force")));
            assert!(has_succeeded || fate < 2, "{}: {:?}", bundle.id, finish(child));
            finished.fetch_add(has_succeeded.into(), Ordering::Relaxed);
        });
        assert_eq!(sh("ls /run/locks | grep shared || true"), "", "containers found no room");
        wait_until("no lease is left", || sim.column("leases", "name").is_empty());
        assert_eq!(sh("rungpuctl resume all >/dev/null; ls -A /run/rungpu/leases"), "lock");
        let recorded = sh("rungpuctl history --csv | grep -v failed-to-start | cut -d, -f2 | sort | uniq -c | awk '$1 == 1' | wc -l");
        assert!(recorded.parse::<u32>().unwrap() > finished.into_inner(), "the history has {recorded} jobs once");
    });
}

#[test]
fn no_gpu_is_reachable_without_a_lease_when_attach_and_detach_are_killed() {
    for (host, cgroups) in [
        (Host::with_gpus(4), Cgroups::V1),
        (Host::with_gpus(4), Cgroups::V2),
        (Host::with_amd(4), Cgroups::V2),
    ] {
        host.cgroups(cgroups).run(|sim| {
            let vendor = vendors_of(&sim.host)[0];
            let containers =
                [(); 3].map(|()| with_list(sim.bundle(), vendor, "none").sleeper(Way::Shim));
            let nvidias = sim.host.gpus.iter().map(|gpu| gpu.minor);
            let minors = Vec::from_iter(nvidias.chain(sim.amd_gpus().iter().map(|gpu| gpu.minor)));
            let seen = AtomicU32::new(0);
            in_parallel(containers.len(), 5, |thread, _, below| {
                let (container, verb) =
                    (&containers[thread], ["attach --wait 0", "detach"][below(2) as usize]);
                let longest = [10_000, 40_000, 400_000][below(3) as usize];
                killed_after(&format!("rungpuctl {verb} {}", container.id()), below(longest));
                let reachable = container.exec("gpus");
                let status: serde_json::Value =
                    serde_json::from_str(&sh("rungpuctl status --json")).unwrap();
                for minor in reachable.split(',').filter_map(|minor| minor.parse::<u32>().ok()) {
                    let gpu = minors.iter().position(|its| *its == minor).unwrap();
                    let holders = status["gpus"][gpu]["holders"].as_array().unwrap();
                    assert!(
                        !holders.is_empty()
                            && holders.iter().all(|holder| holder["name"] == container.id()),
                        "{gpu}: {holders:?}"
                    );
                    seen.fetch_add(1, Ordering::Relaxed);
                }
            });
            assert!(seen.into_inner() > 0, "no attach got far enough");
            for container in &containers {
                sh(&format!("rungpuctl detach {}", container.id()));
                assert_eq!(container.exec("gpus"), "none");
            }
            assert_eq!(sim.states(), "free free free free");
        });
    }
}

pub fn setting(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
