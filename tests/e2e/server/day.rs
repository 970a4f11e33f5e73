//! A day on a lab's server, with the config that we ship for one.

use serde_json::json;

use super::{add_users, by, endings, job, set_use};
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Host, Sim, command, finish, run, sh, wait_until};

/// `start_pair` starts ann's container `pair`, which asks the engine for two GPUs.
fn live_through_a_day(sim: &Sim, start_pair: impl FnOnce()) {
    add_users();
    engines::add_nvidias_names();
    let lab = std::fs::read_to_string("configs/lab.toml").unwrap();
    sim.config(&lab.replace("[allocator]", "[allocator]\ngrace = 0").replace("\"2h\"", "\"2s\""));
    sh("rungpuctl register docker --default");
    let _daemon = engines::dockerd();
    sh("chgrp rungpu /run/docker.sock");
    let docker = |user: &str, rest: &str| {
        format!("{} env HOME=/tmp docker run --network none {rest}", by(user))
    };
    let fails = |line: String, part: &str| {
        let outcome = run(command("sh -c").arg(line));
        assert!(!outcome.ok && outcome.stderr.contains(part), "{outcome:?}");
    };

    // Morning: nobody changes their habits, and nobody gets another's GPU.
    sh(&docker("bob", &format!("-d --name notebook --gpus 1 {IMAGE}")));
    sh(&docker("cy", &format!("-d --name forgot --gpus all -e RUNGPU_OWNER=cy {IMAGE}")));
    start_pair();
    assert_eq!(
        sh("for name in notebook forgot pair; do docker exec $name gpus; done"),
        "0\n1\n2,3"
    );
    assert_eq!(
        sh(&docker("cy", &format!("--rm -e RUNGPU_OWNER=cy --gpus device=4 {IMAGE} gpus"))),
        "4"
    );
    fails(
        docker("bob", &format!("--rm -e RUNGPU_OWNER=bob --gpus 3 {IMAGE}")),
        "the quota of bob is max-gpus = 2",
    );

    // Noon: two shares fill the last GPU, and a job queues outside the engine.
    for name in ["small1", "small2"] {
        sh(&docker(
            "cy",
            &format!("-d --name {name} -e RUNGPU_OWNER=cy -e RUNGPU_MEMORY=40GiB {IMAGE}"),
        ));
    }
    let rest = format!(
        "-n 1 env HOME=/tmp docker run --network none --rm --name queued -e RUNGPU_LEASE {IMAGE} gpus"
    );
    let queued = job(sim, "queue", "ann", "sweep", &rest);
    assert_eq!(
        sim.status()["owners"],
        json!([
            {"owner": "ann", "gpus": 2.0, "max_gpus": 4.0},
            {"owner": "bob", "gpus": 1.0, "max_gpus": 2.0},
            {"owner": "cy", "gpus": 2.0, "max_gpus": 2.0},
        ])
    );

    // Evening: a fan fails, so the waiter gets the GPU of the forgotten notebook instead.
    sh("rungpuctl drain 1 --reason fan; rungpuctl evict forgot");
    set_use(sim, 0, 0, 30_000);
    wait_until("the notebook is ended", || {
        sh("rungpuctl enforce").contains("Ending notebook of bob")
    });
    assert_eq!(finish(queued).success(), "0");
    assert_eq!(sim.states(), "free drained held held held");
    sh("docker rm -f pair small1 small2");
    let endings = endings();
    for line in [
        "ann pair exited",
        "ann queued exited",
        "bob notebook max-idle",
        "cy forgot evicted",
        "cy small2 exited",
    ] {
        assert_eq!(endings.iter().filter(|its| *its == line).count(), 1, "{line}: {endings:?}");
    }
    assert_eq!(
        sh("rungpuctl usage --csv | cut -d, -f1,2 | sort"),
        "ann,2\nbob,1\ncy,4\nowner,jobs"
    );
}

#[test]
fn with_docker() {
    Host::with_minors(&[0, 1, 2, 3, 4]).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        live_through_a_day(sim, || {
            drop(sh(&format!(
                "{} env HOME=/tmp docker run -d --network none --name pair --gpus 2 {IMAGE}",
                by("ann")
            )))
        });
    });
}

#[test]
#[ignore = "needs today's engines: run `make test-engines`"]
fn with_compose() {
    Host::with_minors(&[0, 1, 2, 3, 4]).cgroups(Cgroups::V1).run(|sim| {
        engines::install_todays(sim);
        let devices = json!([{"driver": "nvidia", "count": 2, "capabilities": ["gpu"]}]);
        let pair = json!({"container_name": "pair", "labels": {"rungpu.owner": "ann"}, "deploy": {"resources": {"reservations": {"devices": devices}}}});
        live_through_a_day(sim, || drop(sh(&format!("{} env HOME=/tmp {} up -d", by("ann"), engines::compose("lab", json!({"pair": pair}))))));
    });
}
