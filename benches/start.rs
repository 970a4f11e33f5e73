//! What a GPU adds to a container's life, as ratios to plain runc in interleaved rounds.
//!
//! `RUNGPU_BENCH_RUNTIME=/path/to/runtime` adds a column for any other runtime.

mod common;

use std::fs;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use common::sim::{Bundle, Host, LIBDIR, Library, Sim, Way, sh};
use common::{median, milliseconds, time_call, time_life};

const ROUNDS: usize = 40;

fn main() -> ExitCode {
    Host::with_gpus(8).main(|sim| {
        let other = std::env::var("RUNGPU_BENCH_RUNTIME").ok();
        let other_heading = other.as_ref().map_or("", |_| "other");
        println!("{:<44}{:>10}{:>8}{:>8}{other_heading:>8}", "", "runc", "shim", "hook");
        let all = ["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=all"];
        let cases = [
            ("no GPU", &[][..], 0),
            ("1 GPU by name", &["NVIDIA_VISIBLE_DEVICES=0"], 0),
            ("1 GPU by count", &["RUNGPU_COUNT=1"], 0),
            ("8 GPUs, all capabilities, 3,000 libraries", &all, 3_000),
            ("8 GPUs, all capabilities, 30,000 libraries", &all, 30_000),
        ];
        for (name, variables, libraries) in cases {
            // Another runtime knows no count, and may take seconds for the largest image.
            let other = other.as_deref().filter(|_| libraries < 30_000 && !name.ends_with("count"));
            let case = Case::new(sim, variables, libraries, other);
            case.report(name, ROUNDS, |contender| {
                let fresh = contender.fresh("once");
                time_life(&fresh.0, contender.way)
            });
        }
        let case = Case::new(sim, &["NVIDIA_VISIBLE_DEVICES=0"], 0, other.as_deref());
        case.report("1 GPU by name, 32 starts at once", 7, Contender::many_at_once);
        println!();
        for (name, variables, libraries) in &cases[1..] {
            let case = Case::new(sim, variables, *libraries, None);
            println!("{name:<44}{:>6.1} MiB at most in one of our processes", case.peak_memory());
        }
        println!();
        let running = sim.bundle().sleeper(Way::Plain);
        let state = |contender: &Contender| {
            let mut bundle = contender.image.clone();
            bundle.id = running.id().into();
            time_call(&bundle, contender.way, "state")
        };
        case.report("state", ROUNDS * 10, state);
        // No shim can cost less than a program that does nothing but execute the runtime.
        Case::new(sim, &[], 0, Some("env runc")).report(
            "state, with `env` as the other",
            ROUNDS * 10,
            state,
        );

        sim.change(|host| host.nvml_delay = Duration::from_secs(2));
        sh("rm /run/rungpu/host.json");
        println!("\nWith an NVML that takes 2 s, 32 starts at once through the shim:");
        for cache in ["cold", "warm"] {
            let loads = sim.nvml_loads();
            let time = case.0[1].many_at_once();
            println!(
                "{cache:<44}{:>7.0} ms, loading it {} times",
                milliseconds(time),
                sim.nvml_loads() - loads
            );
        }
        true
    })
}

struct Case(Vec<Contender>);

struct Contender {
    image: Bundle,
    way: Way,
}

/// A container's own overlay on the image, as an engine makes one for each.
struct Fresh(Bundle);

impl Case {
    fn new(sim: &Sim, variables: &[&str], libraries: u32, other: Option<&str>) -> Self {
        let image = variables.iter().fold(sim.bundle(), |bundle, variable| bundle.env(variable));
        Library::new("lib0000000.so.1", "").install("/run/template");
        let template = fs::read("/run/template").unwrap();
        let at = template.windows(10).position(|name| name == b"lib0000000").unwrap();
        for number in 0..libraries {
            let (name, mut bytes) = (format!("lib{number:07}"), template.clone());
            bytes[at..at + 10].copy_from_slice(name.as_bytes());
            fs::write(image.path(&format!("{LIBDIR}/{name}.so.1.0")), bytes).unwrap();
        }
        image.build_step("ldconfig");
        let ways =
            [Way::Plain, Way::Shim, Way::Hook].map(|way| Contender { image: image.clone(), way });
        let other =
            other.map(|path| Contender { image: image.clone().runtime(path), way: Way::Plain });
        Self(ways.into_iter().chain(other).collect())
    }

    /// The hook does the most, and the kernel counts its child in with it.
    fn peak_memory(&self) -> f64 {
        let fresh = self.0[0].fresh("measured");
        let container = fresh.0.create(Way::ByHand, "true").unwrap();
        fs::write("/run/state", container.state().to_string()).unwrap();
        sh("/usr/bin/time -f %M rungpu-hook prestart </run/state 2>&1").parse::<f64>().unwrap()
            / 1024.0
    }

    fn report(&self, name: &str, rounds: usize, measure: impl Fn(&Contender) -> Duration) {
        let mut samples = vec![Vec::new(); self.0.len()];
        for round in 0..rounds {
            // Each takes its turn at coming first.
            for turn in (0..self.0.len()).map(|turn| (turn + round) % self.0.len()) {
                samples[turn].push(measure(&self.0[turn]));
            }
        }
        let medians: Vec<f64> = samples.into_iter().map(median).map(milliseconds).collect();
        let ratios: String =
            medians[1..].iter().map(|time| format!("{:>8.2}", time / medians[0])).collect();
        println!("{name:<44}{:>7.1} ms{ratios}", medians[0]);
    }
}

impl Contender {
    fn many_at_once(&self) -> Duration {
        let fresh: Vec<Fresh> = (0..32).map(|n| self.fresh(&format!("many{n}"))).collect();
        let start = Instant::now();
        std::thread::scope(|scope| {
            fresh.iter().for_each(|one| {
                drop(scope.spawn(|| {
                    ["create", "start", "delete --force"]
                        .map(|call| time_call(&one.0, self.way, call))
                }))
            });
        });
        start.elapsed()
    }

    fn fresh(&self, id: &str) -> Fresh {
        let bundle = self.image.twin(id).edit(|spec| spec["root"]["path"] = "rootfs".into());
        let (lower, dir) = (self.image.rootfs.display(), bundle.dir.display());
        sh(&format!(
            "cd {dir}; mkdir rootfs upper work
             mount -t overlay -o lowerdir={lower},upperdir=upper,workdir=work image rootfs"
        ));
        bundle.run_command(self.way, "true");
        Fresh(bundle)
    }
}

impl Drop for Fresh {
    fn drop(&mut self) {
        sh(&format!("umount {0}/rootfs; rm -r {0}", self.0.dir.display()));
    }
}
