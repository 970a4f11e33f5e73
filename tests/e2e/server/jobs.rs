//! A job is one thing, whatever was attached to it and whatever waits on its behalf.

use std::process::Child;

use super::{endings, enforce_until, json_of, of, set_use};
use crate::sim::{Cgroups, Host, Sim, Way, command, finish, run, sh, spawn, wait_until};

fn waiting_attach(sim: &Sim, container: &str) -> Child {
    // Whoever runs the tests in the background of a shell has SIGINT ignored.
    let attach = format!("env --default-signal=INT rungpuctl attach {container} --wait forever");
    let child = spawn(&mut command(&attach));
    wait_until("it is in the queue", || sim.column("queue", "name") == container);
    child
}

#[test]
fn a_waiting_attach_leaves_the_queue_when_it_is_interrupted_or_evicted() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let book = sim.bundle().twin("nb").gpus("0").sleeper(Way::Shim);
        let _other = sim.bundle().count(1).sleeper(Way::Shim);
        for signal in ["INT", "KILL"] {
            let attach = waiting_attach(sim, "nb");
            sh(&format!("kill -{signal} {}", attach.id()));
            assert!(!finish(attach).ok);
            assert_eq!(sim.column("queue", "name"), "");
        }
        let attach = waiting_attach(sim, "nb");
        sh("rungpuctl evict nb --reason 'not now'");
        let outcome = finish(attach);
        assert!(outcome.stderr.contains("root has evicted it (not now)"), "{outcome:?}");
        assert_eq!((book.exec("gpus"), sim.column("queue", "name")), ("0".into(), "".into()));
    });
}

#[test]
fn a_job_is_idle_only_if_all_of_its_gpus_are_and_then_ends_whole() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sim.config(
            "[allocator]\ngrace = 0\nwarn-before = 0\n[[quota]]\nowners = ['*']\nmax-idle = '1s'",
        );
        let train = of(sim, "ann").gpus("0").sleeper(Way::Shim);
        set_use(sim, 0, 90, 9000);
        set_use(sim, 1, 0, 0);
        sh("rungpuctl attach c0 1; rungpuctl enforce; sleep 1.1");
        assert_eq!((sh("rungpuctl enforce"), train.exec("gpus")), ("".into(), "0,1".into()));
        let jobs = sim.column("leases", "job");
        assert_eq!(jobs[..32], jobs[33..]);
        assert_eq!(json_of("rungpuctl status c0 --json")["count"], 2);

        set_use(sim, 0, 0, 9000);
        enforce_until("Ending c0 of ann: its GPUs have been idle");
        assert_eq!(endings(), ["ann c0 max-idle"; 2]);
        assert_eq!(json_of("rungpuctl usage --json")["owners"][0]["jobs"], 1);
    });
}

#[test]
fn the_time_limit_of_a_container_without_gpus_holds_once_it_is_given_one() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[allocator]\ngrace = 0");
        let book = of(sim, "ann").gpus("none").env("RUNGPU_TIME=1s").sleeper(Way::Shim);
        sh("rungpuctl attach c0");
        enforce_until("Ending c0 of ann");
        assert_eq!(book.state()["status"], "stopped");
    });
}

#[test]
fn a_gpu_stays_attached_until_the_last_command_that_asked_for_it_has_ended() {
    Host::with_minors(&[0]).run(|sim| {
        let book = sim.bundle().gpus("none").sleeper(Way::Shim);
        let borrow = |name: &str| {
            let script =
                format!("touch /run/{name}; while [ -e /run/{name} ]; do sleep 0.01; done");
            let child = spawn(command("rungpuctl attach c0 0 -- sh -c").arg(script));
            wait_until("it runs", || std::path::Path::new("/run").join(name).exists());
            child
        };
        let give_back = |name: &str, child: Child| {
            sh(&format!("rm /run/{name}"));
            finish(child).success();
            book.exec("gpus")
        };
        let [first, second] = ["first", "second"].map(borrow);
        assert_eq!(give_back("first", first), "0");
        assert_eq!(give_back("second", second), "none");

        let third = borrow("third");
        sh("rungpuctl attach c0 0");
        assert_eq!(give_back("third", third), "0");
    });
}

#[test]
fn an_attached_gpu_is_capped_as_at_a_start() {
    Host::with_minors(&[0]).driver("615.10.01", 13040).cgroups(Cgroups::V2).run(|sim| {
        let bundle = sim.bundle().gpus("none").env("NVIDIA_GPU_MEMORY_LIMIT=512");
        let _book = bundle.sleeper(Way::Shim);
        sh("rungpuctl attach c0 0");
        assert_eq!(sh("cut -d' ' -f1,3 /run/sim/memory-limits"), "0 512");
    });
}

#[test]
fn a_notebook_loses_its_gpus_at_a_limit_and_goes_on() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sim.config("[allocator]\nwarn-before = 0\n[[quota]]\nowners = ['*']\nmax-idle = '1s'");
        let bundle = of(sim, "ann").gpus("none");
        let book = bundle.sleeper(Way::Shim);
        set_use(sim, 0, 0, 0);
        sh("rungpuctl attach c0 0");
        enforce_until("Detaching GPUs from c0 of ann: its GPUs have been idle");
        assert_eq!((book.exec("gpus"), sim.states()), ("none".into(), "free free".into()));
        run(&mut command("rungpuctl status c0")).refusal(&["lost its GPUs", "max-idle is 1s"]);

        sim.config("");
        sh("rungpuctl attach c0 0; rungpuctl attach c0 1 --time 1s");
        enforce_until("Detaching GPUs from c0 of ann: it has had its GPUs for");
        assert_eq!(book.exec("gpus"), "0");
    });
}

#[test]
fn a_gpu_that_two_containers_of_one_run_have_attached_is_taken_from_each_at_its_own_time() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let (_run, lease) = super::run_to_join("--gpus 0");
        let [brief, long] = [0; 2].map(|_| sim.bundle().env(&lease).sleeper(Way::Shim));
        sh("rungpuctl attach c1 1 --time 1h; rungpuctl attach c0 1 --time 1s");
        enforce_until("Detaching GPUs");
        assert_eq!([brief.exec("gpus"), long.exec("gpus")], ["0", "0,1"]);
    });
}

#[test]
fn evict_takes_all_jobs_of_a_name_or_of_an_owner_and_the_waiters_first() {
    Host::with_gpus(3).run(|sim| {
        super::add_users();
        sim.config("[allocator]\ngrace = 0");
        let start = |list, user, name| super::job(sim, list, user, name, "-n 1 sleep 600");
        let _running = [start("leases", "ann", "sweep"), start("leases", "bob", "other")];
        let _container = of(sim, "Ann").count(1).sleeper(Way::Shim);
        let waiter = super::job(sim, "queue", "ann", "sweep", "-n 1 touch /tmp/started");
        run(&mut command("rungpuctl evict sweep")).refusal(&["2 jobs", "--all"]);
        run(&mut command("rungpuctl evict --owner cy")).refusal(&["\"cy\" has no job"]);
        run(&mut command(&format!("{} rungpuctl evict --owner ann", super::by("ann"))))
            .refusal(&["only root can evict it"]);
        assert_eq!(sim.states(), "held held held");

        sh(&format!("{} rungpuctl evict sweep --all; test ! -e /tmp/started", super::by("ann")));
        assert!(finish(waiter).stderr.contains("ann has evicted it"));
        sh("rungpuctl evict --owner ann");
        assert_eq!(sim.column("leases", "name"), "other");
    });
}
