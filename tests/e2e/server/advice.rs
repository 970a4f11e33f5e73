//! Advice is for the way in that the user took, and is never what they have just done.

use super::{add_users, by, of};
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Host, Way, command, run, sh};

#[test]
fn for_commands() {
    Host::with_gpus(2).run(|sim| {
        let _full = of(sim, "ann").count(2).sleeper(Way::Shim);
        let _book = sim.bundle().gpus("none").sleeper(Way::Shim);
        for line in ["run -n 1 --wait 10ms true", "attach c1 --wait 10ms"] {
            let said = run(&mut command(&format!("rungpuctl {line}"))).stderr;
            assert!(said.ends_with("give --wait a longer time, or `forever`"), "{said}");
        }
        let said = run(&mut command("rungpuctl run --gpus all --wait 0 true")).stderr;
        assert!(said.contains("give --count 1") && !said.contains("RUNGPU_"), "{said}");
        sim.config("[allocator]\nrequire-owner = true");
        run(&mut command("rungpuctl attach c1")).refusal(&["--owner NAME"]);
    });
}

#[test]
fn for_docker() {
    Host::with_minors(&[0, 1]).cgroups(Cgroups::V1).run(|sim| {
        add_users();
        engines::install(sim);
        engines::add_nvidias_names();
        let config = "[allocator]\nengine-counts = true\ndefault-count = 1\nmax-wait = '10ms'\n";
        sim.config(config);
        sh("rungpuctl register docker --default");
        let _daemon = engines::dockerd();
        sh("chgrp rungpu /run/docker.sock");
        let docker_run = "env HOME=/tmp docker run --network none";
        let said = |line: &str| run(command("sh -c").arg(line)).stderr;
        let says = |line: &str, part: &str| {
            let said = said(line);
            assert!(said.contains(part), "{line}: {said}");
            said
        };

        says(&format!("{docker_run} --rm --gpus all {IMAGE} sh -c :"), "gives 1 GPU for `all`");
        assert_eq!(said(&format!("{docker_run} --name old {IMAGE} sh -c :")), "");
        let privileged =
            says(&format!("{docker_run} --privileged --gpus all {IMAGE}"), "default-count");
        assert!(!privileged.contains("RUNGPU_COUNT") && !privileged.contains("config.json"));
        says(&format!("{docker_run} --privileged --gpus 1 {IMAGE}"), "--gpus device=0");

        let in_run = format!(
            "{} rungpuctl run -n 2 --name mine -- {docker_run} --gpus 1 {IMAGE}",
            by("ann")
        );
        says(&in_run, "add `-e RUNGPU_LEASE` after `docker run`");
        says(&in_run, "if mine is the `rungpuctl run` that starts this container");
        let full = of(sim, "bob").count(2).sleeper(Way::Shim);
        assert!(!says("docker start old", "start it again when").contains("RUNGPU_WAIT"));
        says(&format!("{docker_run} --gpus 1 {IMAGE}"), "queue with `rungpuctl run --wait forever");
        drop(full);

        sim.config(&format!("{config}require-owner = true"));
        says(&in_run, "pass its lease on with `-e RUNGPU_LEASE`");

        sim.config(&format!("{config}image-count = 0"));
        let board = run(command("sh -c").arg(format!("{docker_run} --rm {IMAGE} gpus")));
        assert!(board.stdout == "none" && board.stderr.contains("gets no GPU"), "{board:?}");
        sh(&format!("{docker_run} -d --name board {IMAGE}"));
        assert_eq!(sim.states(), "free free");
        assert_eq!(sh(&format!("{docker_run} --rm --gpus all {IMAGE} gpus")), "0");
        sh("docker rm -f board");
    });
}

#[test]
fn doctor_finds_quotas_that_never_apply_or_that_drop_a_limit() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        let everybody = "[[quota]]\nowners = ['*']\nmax-gpus = 2\nmax-time = '72h'\n";
        let anns = "[[quota]]\nowners = ['ann']\nmax-gpus = 4\n";
        let staffs = "[[quota]]\nowners = ['@staff']\nmax-gpus = 3\nmax-time = '7d'\n";
        for (config, finding) in [
            ([everybody, anns], "the [[quota]] for ann never applies, since the one for *"),
            ([staffs, anns], "the [[quota]] for ann never applies, since the one for @staff"),
            ([anns, everybody], "ann has no time limit (max-time)"),
        ] {
            sim.config(&config.concat());
            assert!(sh("rungpuctl doctor").contains(finding), "{finding}");
        }
        sim.config(&[staffs, everybody].concat());
        assert!(!sh("rungpuctl doctor").contains("[[quota]]"));
    });
}
