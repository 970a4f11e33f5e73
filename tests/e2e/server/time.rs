//! `extend`, and when a waiter will be served.

use super::{add_users, by, enforce_until, job, of, set_use, stop};
use crate::sim::{Host, Sim, Way, command, finish, run, sh, wait_until, write};

const HOUR: u64 = 3600;

/// The hours that a job has left, to the nearest one.
fn hours_left(name: &str) -> u64 {
    let status = super::json_of(&format!("rungpuctl status {name} --json"));
    (status["time_left_seconds"].as_u64().unwrap() + HOUR / 2) / HOUR
}

fn extend(user: &str, rest: &str) -> crate::sim::Outcome {
    run(&mut command(&format!("{} rungpuctl extend {rest}", by(user))))
}

#[test]
fn a_user_extends_their_own_job_up_to_the_quota_and_root_any_beyond_it() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        sim.config("[allocator]\ngrace = 0\n[[quota]]\nowners = ['*']\nmax-time = '10h'");
        let train = job(sim, "leases", "ann", "train", "-n 1 --time 1h sleep 600");
        let _declared = of(sim, "ann").count(1).sleeper(Way::Shim);
        assert!(extend("ann", "train --time 8h").success().contains("which is in 8h"));
        extend("ann", "train --time 11h").refusal(&["max-time = 10h", "ask your admin"]);
        extend("bob", "train --time 9h").refusal(&["only root can extend it"]);
        extend("ann", "train --time 1h --shorten").refusal(&["only root can shorten"]);
        extend("ann", "c0 --time 1h").refusal(&["only root can extend it"]);
        extend("ann", "nothing --time 1h").refusal(&["no job has the name"]);
        assert_eq!(extend("ann", "train --time soon").code, Some(2));
        assert_eq!(hours_left("train"), 8);

        sh("rungpuctl extend train --time 3d; rungpuctl extend c0 --time 2d");
        assert_eq!([hours_left("train"), hours_left("c0")], [72, 48]);
        sh("rungpuctl extend train --time 2h --shorten");
        extend("ann", "train --time 3h").refusal(&["only root can change it"]);
        sh("rungpuctl extend train --time 1s --shorten");
        enforce_until("the time that root gave it is over");
        assert!(!finish(train).ok);
        assert_eq!(sh("rungpuctl enforce; ls /run/rungpu/extensions | wc -l"), "1");
    });
}

#[test]
fn an_attach_neither_undoes_an_extension_nor_shortens_what_the_container_has() {
    Host::with_gpus(2).run(|sim| {
        let _job = of(sim, "ann").gpus("0").env("RUNGPU_TIME=1h").sleeper(Way::Shim);
        sh("rungpuctl extend c0 --time 2d; rungpuctl attach c0 1");
        let again = run(&mut command("rungpuctl attach c0 0 --time 1h"));
        assert!(again.ok && again.stderr.contains("--time is only for new GPUs"), "{again:?}");
        assert_eq!(hours_left("c0"), 48);
    });
}

#[test]
fn a_forged_extension_neither_passes_the_quota_nor_shortens_anything() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sim.config("[[quota]]\nowners = ['*']\nmax-time = '10h'");
        let running = job(sim, "leases", "ann", "c0", "-n 1 --time 2h sleep 600");
        let forge = |user: &str, until: u64| {
            let json = format!(
                r#"{{"version":1,"granted":{{"secs":{},"nanos":0}},"until":{{"secs":{until},"nanos":0}}}}"#,
                sh("sleep 1; cut -d. -f1 /proc/uptime")
            );
            write("/run/forged", json);
            let path = format!("/run/rungpu/leases/extended.{}.0", sim.column("leases", "job"));
            sh(&format!("rm -f {path}; {} ln -s \"$(cat /run/forged)\" {path}", by(user)));
            hours_left("c0")
        };
        assert_eq!([forge("bob", 1 << 40), forge("ann", 0), forge("ann", 1 << 40)], [2, 2, 10]);
        stop(running);
    });
}

#[test]
fn roots_extension_restarts_the_idle_time() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[[quota]]\nowners = ['*']\nmax-idle = '1h'");
        let _job = of(sim, "ann").count(1).sleeper(Way::Shim);
        set_use(sim, 0, 0, 100);
        let idle = |sim: &Sim| sim.status()["leases"][0]["idle_seconds"].as_u64().unwrap();
        wait_until("it has been idle", || idle(sim) >= 2);
        let began = std::time::Instant::now();
        sh("rungpuctl extend c0 --time 1h");
        assert!(idle(sim) <= began.elapsed().as_secs());
    });
}

#[test]
fn a_waiter_is_told_by_when_it_is_served_where_the_limits_say_so() {
    Host::with_gpus(2).run(|sim| {
        add_users();
        let _holders = ["2h", "5h"].map(|time| {
            of(sim, "cy").count(1).env(&format!("RUNGPU_TIME={time}")).sleeper(Way::Shim)
        });
        let waiters = [
            job(sim, "queue", "ann", "one", "-n 1 --time 1h true"),
            job(sim, "queue", "bob", "two", "-n 2 true"),
            job(sim, "queue", "ann", "three", "-n 1 true"),
        ];
        let queue = sim.status()["queue"].clone();
        let hours = |place: usize| {
            Some((queue[place]["served_within_seconds"].as_u64()? + HOUR / 2) / HOUR)
        };
        assert_eq!([hours(0), hours(1), hours(2)], [Some(2), Some(5), None]);
        let [one, two, three] = waiters;
        stop(three);
        stop(two);
        sh("rungpuctl evict one");
        let said = finish(one).stderr;
        assert!(said.contains("the time limits of those ahead free them within 2h"), "{said}");
    });
}
