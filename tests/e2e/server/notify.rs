//! Every owner is told, whatever the `notify` command does.

use super::{of, stop};
use crate::sim::{Host, Sim, Way, command, finish, run, sh, spawn, wait_until, write};

fn configure(sim: &Sim, script: &str) {
    write("/run/notify", format!("notice=$(cat)\n{script}\necho \"$notice\" >>/run/told"));
    sim.config("[allocator]\ngrace = 600\nnotify = ['/bin/sh', '/run/notify']");
    write("/run/told", "");
}

fn told(event: &str) -> usize {
    sh("cat /run/told").lines().filter(|line| line.contains(event)).count()
}

#[test]
fn one_that_hangs_holds_up_no_other_and_a_killed_enforce_loses_nothing() {
    Host::with_gpus(1).run(|sim| {
        configure(sim, "case $notice in *hangs*) [ -e /run/mended ] || exec sleep 600; esac");
        let names = ["hangs".to_owned()].into_iter().chain((1..12).map(|n| format!("job{n}")));
        let start = |name| {
            spawn(&mut command(&format!(
                "rungpuctl run --memory 1GiB --time 10m --name {name} sleep 600"
            )))
        };
        let jobs = Vec::from_iter(names.map(start));
        wait_until("all run", || sim.status()["leases"].as_array().unwrap().len() == 12);
        let mut enforce = spawn(command("rungpuctl enforce").stderr(std::process::Stdio::null()));
        wait_until("the others have been told", || told("warning") == 11);
        wait_until("that is noted", || sh("ls /run/rungpu/notices | wc -l") == "1");
        enforce.kill().unwrap();
        enforce.wait().unwrap();
        assert_eq!(sh("touch /run/mended; rungpuctl enforce; rungpuctl enforce"), "");
        assert_eq!(told("warning"), 12);
        jobs.into_iter().for_each(stop);
    });
}

#[test]
fn one_that_fails_is_tried_again_and_delays_no_end() {
    Host::with_gpus(1).run(|sim| {
        configure(sim, "[ -e /run/mended ] || exit 1");
        let job = spawn(&mut command("rungpuctl run -n 1 --time 1s sleep 600"));
        super::enforce_until("Ending");
        assert_eq!((finish(job).ok, told("ended")), (false, 0));
        sh("touch /run/mended; rungpuctl enforce; rungpuctl enforce");
        assert_eq!((told("ended"), told("warning")), (1, 0));
    });
}

#[test]
fn a_warning_does_not_wait_for_another_jobs_grace() {
    Host::with_gpus(2).run(|sim| {
        configure(sim, "");
        // As the first process of a container, `sleep` takes no notice of SIGTERM.
        let stubborn = of(sim, "ann").count(1).env("RUNGPU_TIME=1s").sleeper(Way::Shim);
        let _near = of(sim, "bob").count(1).env("RUNGPU_TIME=10m").sleeper(Way::Shim);
        sh("sleep 1.1");
        let runs = [(); 2].map(|()| spawn(&mut command("rungpuctl enforce")));
        wait_until("bob has been told", || told("warning") == 1);
        wait_until("ann's is being ended", || sh("ls /run/rungpu/ended").contains("why."));
        assert_eq!(told("ended"), 0);
        stubborn.kill();
        let said = runs.map(|run| finish(run).success()).concat();
        assert_eq!((said.matches("Ending").count(), told("warning"), told("ended")), (1, 1, 1));
    });
}

#[test]
fn evict_under_a_broken_config_leaves_the_notice_for_later() {
    Host::with_gpus(1).run(|sim| {
        let job = spawn(&mut command("rungpuctl run -n 1 --name train sleep 600"));
        wait_until("it runs", || sim.states() == "held");
        sim.config("[allocator]\nnotfy = []");
        let outcome = run(&mut command("rungpuctl evict train"));
        assert!(outcome.ok && outcome.stderr.contains("once that has been mended"), "{outcome:?}");
        drop(finish(job));
        configure(sim, "");
        sh("rungpuctl enforce");
        assert_eq!(told("ended"), 1);
    });
}
