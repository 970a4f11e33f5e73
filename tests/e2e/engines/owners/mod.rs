//! `find-owner`: who typed `docker run` or `docker compose up`.

mod crowd;

use std::process::Child;

use serde_json::json;

use super::fails_with;
use crate::sim::engines::{self, Daemon, IMAGE};
use crate::sim::people::{self, by};
use crate::sim::{Host, Sim, command, finish, run, sh, spawn, wait_until, write};

const FIND: &str = "[allocator]\nfind-owner = true\n";
const RUN: &str = "docker run --network none --gpus 1";

/// Docker on a server with users. `install` chooses its release.
fn start_docker(sim: &Sim, install: fn(&Sim)) -> Daemon {
    install(sim);
    engines::add_nvidias_names();
    people::add();
    sim.config(FIND);
    engines::dockerd()
}

/// The owners of the running containers, sorted.
fn owners(sim: &Sim) -> String {
    let column = sim.column("leases", "owner");
    let mut owners = Vec::from_iter(column.split(' '));
    owners.sort();
    owners.join(" ")
}

fn owner_of(sim: &Sim, container: &str) -> String {
    let status = sim.status();
    let is_it = |lease: &&serde_json::Value| {
        lease["name"] == container || lease["container_id"] == container
    };
    let lease = status["leases"].as_array().unwrap().iter().find(is_it);
    lease.expect("it has no lease")["owner"].as_str().unwrap().to_owned()
}

fn running() -> usize {
    sh("docker ps --quiet").lines().count()
}

/// Returns once its container runs.
fn attached(line: &str) -> Child {
    let before = running();
    let client = spawn(&mut command(line));
    wait_until("its container runs", || running() > before);
    client
}

fn remove_all(clients: impl IntoIterator<Item = Child>) {
    sh("docker ps --all --quiet | xargs -r docker rm --force");
    for client in clients {
        let _ = finish(client);
    }
}

/// Starts what `RUN -d` would, through the API as a program does, and returns its id.
fn start_by_api() -> String {
    let request = json!({"Count": 1, "Capabilities": [["gpu"]]});
    let body =
        json!({"Image": IMAGE, "HostConfig": {"NetworkMode": "none", "DeviceRequests": [request]}});
    let post = "curl -sSf --unix-socket /run/docker.sock -H Content-Type:application/json -X POST \
                http://localhost/containers";
    let answer = sh(&format!("{post}/create -d '{body}'"));
    let answer: serde_json::Value = serde_json::from_str(&answer).unwrap();
    let id = answer["Id"].as_str().unwrap();
    sh(&format!("{post}/{id}/start"));
    id.to_owned()
}

#[test]
fn a_container_is_charged_to_whoever_typed_docker_run() {
    Host::with_gpus(1).run(|sim| {
        let daemon = start_docker(sim, engines::install);
        // Ann's is from before the key was set, and its client stays attached like the others.
        sim.config("");
        let mut clients = vec![attached(&format!("{} {RUN} {IMAGE}", by("ann")))];
        sim.config(FIND);
        clients.push(attached(&format!("{} {RUN} {IMAGE}", by("bob"))));
        clients.push(attached(&format!("{} sudo {RUN} {IMAGE}", by("cy"))));
        sh(&format!("{} {RUN} -d --name train -e RUNGPU_OWNER=ann {IMAGE}", by("dee")));
        assert_eq!(owners(sim), "bob cy dee unknown");
        assert_eq!(owner_of(sim, &start_by_api()), "unknown");

        // It gives no rights.
        let evicted = run(&mut command(&format!("{} rungpuctl evict train", by("dee"))));
        assert!(!evicted.ok && owner_of(sim, "train") == "dee", "{evicted:?}");

        sh("docker ps --quiet | xargs docker kill");
        drop(daemon);
        let _daemon = engines::dockerd();
        sh(&format!("{} docker start train", by("bob")));
        assert_eq!(owners(sim), "dee");

        sim.config(&format!(
            "{FIND}require-owner = true\n[[quota]]\nowners = ['bob']\nmax-gpus = 0"
        ));
        fails_with(&format!("{} {RUN} --rm {IMAGE}", by("bob")), "quota of bob");
        assert_eq!(sim.column("failures", "owner"), "bob");
        assert_eq!(sh(&format!("{} {RUN} --rm {IMAGE} gpus", by("ann"))), "0");
        let two_steps = format!("docker start $(docker create --network none --gpus 1 {IMAGE})");
        fails_with(&two_steps, "could not tell who made it");
        remove_all(clients);
    });
}

#[test]
fn a_declared_name_that_nobody_has_gets_a_warning() {
    Host::with_gpus(1).run(|sim| {
        people::add();
        let warning = |name: &str| {
            let bundle = sim.bundle().gpus("0").env(&format!("RUNGPU_OWNER={name}"));
            let outcome = bundle.run(crate::sim::Way::Shim, "true");
            assert!(outcome.ok, "{outcome:?}");
            Vec::from_iter(outcome.stderr.lines().filter(|line| line.contains("rungpu"))).join("\n")
        };
        assert_eq!(warning("anne"), "");
        sim.config(&format!("{FIND}[[quota]]\nowners = ['Vision', '*']"));
        assert_eq!(
            warning("anne"),
            "rungpu: the owner \"anne\" is no user of this host and is in no quota; did \
             you mean \"ann\"?"
        );
        assert!(warning("visoin").ends_with("\"Vision\"?"));
        assert_eq!(["Ann", "vision"].map(warning), ["", ""]);
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn root_a_login_and_a_client_in_a_container() {
    Host::with_gpus(1).run(|sim| {
        let _daemon = start_docker(sim, engines::install_todays);
        let owner = |prefix: &str, flags: &str| {
            owner_of(sim, &sh(&format!("{prefix} {RUN} -d {flags} {IMAGE}")))
        };
        assert_eq!(owner("", ""), "root");
        assert_eq!(owner("", "-e RUNGPU_OWNER=bob"), "bob");
        assert_eq!(owner("echo 3003 >/proc/self/loginuid;", ""), "cy");
        assert_eq!(owner(&format!("unshare --pid --fork {}", by("ann")), ""), "unknown");

        // Only Ann's fits both her container and her directory.
        let start = |name| {
            let line = format!("{} {RUN} -dit -v /run/home/{name}:/work {IMAGE}", by(name));
            spawn(&mut command(&line))
        };
        let ids = people::NAMES.map(start).map(|client| finish(client).success());
        assert_eq!(ids.map(|id| owner_of(sim, &id)), people::NAMES);

        let created = sh(&format!("{} docker create --network none --gpus 1 {IMAGE}", by("ann")));
        sh(&format!("{} docker start {created}", by("bob")));
        assert_eq!(owner_of(sim, &created), "unknown");

        // A search that fails stops nothing.
        write("/run/docker.pid", "1");
        assert_eq!(owner(&by("ann"), ""), "unknown");
        remove_all([]);
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn who_typed_docker_compose() {
    Host::with_gpus(1).run(|sim| {
        let _daemon = start_docker(sim, engines::install_todays);
        let shared = engines::compose("shared", json!({"train": {"gpus": "all"}}));
        for name in people::NAMES {
            sh(&format!(
                "cd /run/home/{name}; mkdir -p {name}-lab/src; ln -s {name}-lab {name}-link
                 cp /run/sim/compose/shared/compose.yaml {name}-lab"
            ));
        }
        let at_once = [
            ("ann", "cd ann-lab; exec docker compose up", "ann-lab-train-1"),
            ("bob", "cd bob-lab/src; sudo docker compose up -d --scale train=2", "bob-lab-train-2"),
            ("cy", "cd cy-link; docker-compose up -d", "cy-link-train-1"),
            ("dee", "docker compose -f ../dee/dee-lab/compose.yaml up -d", "dee-lab-train-1"),
        ];
        let start = |(name, line, _)| spawn(command(&format!("{} sh -c", by(name))).arg(line));
        let mut clients = Vec::from(at_once.map(start));
        wait_until("all of them run", || running() == 5);
        assert_eq!(at_once.map(|(_, _, container)| owner_of(sim, container)), people::NAMES);

        // In one directory, while the earlier ones stay attached.
        for name in ["ann", "bob"] {
            clients.push(attached(&format!("{} {shared} -p {name} up", by(name))));
            assert_eq!(owner_of(sim, &format!("{name}-train-1")), name);
        }
        for name in ["cy", "dee"] {
            clients.push(attached(&format!("{} {shared} run -T --name {name} train", by(name))));
            assert_eq!(owner_of(sim, name), name);
        }
        // Either of two who have the same project up may have made its next replica.
        sh(&format!("{} {shared} -p ann up -d --scale train=2", by("cy")));
        assert_eq!(owner_of(sim, "ann-train-2"), "unknown");
        remove_all(clients);
    });
}

#[test]
fn a_run_and_its_container_hold_the_same_gpus_and_an_image_joins_nobody() {
    Host::with_gpus(2).run(|sim| {
        let _daemon = start_docker(sim, engines::install);
        let anns_run = format!("{} rungpuctl run -n 1 --", by("ann"));
        fails_with(&format!("{anns_run} {RUN} --rm {IMAGE} true"), "add `-e RUNGPU_LEASE`");

        let client = attached(&format!("{anns_run} {RUN} --name anns -e RUNGPU_LEASE {IMAGE}"));
        sh("docker commit anns committed");
        fails_with(&format!("{} {RUN} --rm committed gpus", by("bob")), "is a lease of ann");
        sh(&format!(
            "{} {RUN} --rm -e RUNGPU_LEASE= -e RUNGPU_HOLD=monitor committed gpus",
            by("bob")
        ));
        let two_counts =
            format!("docker run --network none --rm --gpus 2 -e RUNGPU_COUNT=1 {IMAGE} true");
        fails_with(&two_counts, "`--gpus 2` disagrees with RUNGPU_COUNT=1");
        remove_all([client]);
        assert_eq!(
            sh(&format!("{} docker run --network none --rm --gpus 2 committed gpus", by("bob"))),
            "0,1"
        );
    });
}

#[test]
fn a_client_whose_output_nobody_reads_is_nobodys_maker() {
    Host::with_gpus(1).run(|sim| {
        let _daemon = start_docker(sim, engines::install);
        // More than a pipe takes, and less than Docker keeps for a slow reader.
        let line = format!("{RUN} {IMAGE} sh -c 'head -c 200000 /dev/zero; sleep 2'");
        write("/run/line", &line);
        let anns = attached(&format!("{} sh /run/line", by("ann")));
        wait_until("its container has ended", || running() == 0);
        sh(&format!("{} sh /run/line >/dev/null", by("bob")));
        assert_eq!(sh("rungpuctl history --csv | cut -d, -f1 | xargs"), "owner ann bob");
        remove_all([anns]);
    });
}
