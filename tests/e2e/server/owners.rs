//! Whom a lease is charged to, and joining one.

use super::{add_users, by, job, of};
use crate::sim::{Host, Way, as_user, command, run, sh, write};

#[test]
fn the_owner_is_the_user_then_the_login_then_what_is_declared() {
    Host::with_gpus(1).run(|sim| {
        add_users();
        sh("mkdir /run/data; chown bob /run/data");
        let bundle = || sim.bundle().gpus("0");
        let labelled = bundle().edit(|spec| spec["annotations"]["rungpu.owner"] = "Lab 7".into());
        let pod = of(sim, "x").gpus("0").edit(|spec| {
            spec["annotations"] = serde_json::json!({"io.kubernetes.pod.namespace": "ml", "io.kubernetes.pod.name": "p"})
        });
        for (bundle, shown) in [
            (of(sim, "ann").gpus("0").rootless(3003, 0).wrapped(&by("cy")), " cy "),
            (of(sim, "ann").gpus("0").wrapped("env SUDO_USER=bob"), " bob "),
            (of(sim, " 'ann' ").gpus("0"), " ann (declared) "),
            (labelled, " Lab 7 (declared) "),
            (pod, " ml "),
            (bundle().bind("/run/data", "/data"), "is unknown. A hint: has directories of bob."),
        ] {
            let _running = bundle.sleeper(Way::Shim);
            let status = sh("rungpuctl status");
            assert!(status.contains(shown), "{shown}: {status}");
        }
        sim.config("[allocator]\nrequire-owner = true");
        bundle().refused(Way::Shim, &["require-owner", "RUNGPU_OWNER=NAME"]);
        of(sim, "ann").gpus("9").refused(Way::Hook, &["GPU 9"]);
        assert!(sim.column("failures", "owner").ends_with("ann"));
        assert_eq!(sim.bundle().gpus("none").output(Way::Shim, "gpus"), "none");
    });
}

#[test]
fn a_container_joins_with_the_secret_is_one_job_and_asks_anew_once_the_run_has_ended() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        add_users();
        write("/run/job", "echo $RUNGPU_LEASE >/tmp/key; exec sleep 600");
        let mut runner = job(sim, "leases", "ann", "wrapper", "--count 2 sh /run/job");
        crate::sim::wait_until("it has its key", || !sh("cat /tmp/key || true").is_empty());
        let key = sh("cat /tmp/key");
        let (token, secret) = (&key[..32], &key[33..65]);
        sh(&format!("! grep -rq {secret} /run/rungpu"));
        sim.bundle()
            .env(&format!("RUNGPU_LEASE={token}"))
            .refused(Way::Shim, &["lacks the secret"]);

        let bundle = sim.bundle().env(&format!("RUNGPU_LEASE={key}"));
        let container = bundle.sleeper(Way::Shim);
        assert_eq!(
            [
                sim.column("leases", "name"),
                sim.column("leases", "owner"),
                sim.column("leases", "user")
            ],
            [container.id(), "ann", "ann"]
        );
        assert_eq!(sh("rungpuctl status --prometheus | grep -c ^rungpu_holder_age"), "2");
        sh(&format!("kill {}", runner.id()));
        runner.wait().unwrap();
        drop(container);
        assert_eq!(super::endings(), [format!("ann {} exited", bundle.id)]);

        let _other = sim.bundle().gpus("0").sleeper(Way::Shim);
        let again = bundle.sleeper(Way::Shim);
        assert_eq!(
            (again.exec("gpus"), sim.column("owners", "owner").contains("ann")),
            ("1,2".into(), true)
        );
    });
}

#[test]
fn a_lease_of_the_first_release_holds_and_cannot_be_joined_without_a_secret() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let start = sh(&format!("cut -d' ' -f22 /proc/{}/stat", std::process::id()));
        let (boot, namespace) = (sh("cat /proc/sys/kernel/random/boot_id"), sh("stat -Lc %i /proc/self/ns/pid"));
        let record = format!(
            r#"{{"version":1,"label":"old","id":null,"since":1,"devices":["{}"],"units":[{{"minor":1,"mig":null}}],"count":1,
            "wants_all":false,"is_run":true,"life":{{"boot":"{boot}","pid_namespace":{namespace},
            "processes":[{{"pid":{},"start":{start}}}],"cgroup":null}}}}"#,
            sim.uuid(1), std::process::id()
        );
        let token = "5e".repeat(16);
        sim.status();
        write(format!("/run/rungpu/leases/{token}.held-1.exclusive.1"), record);
        of(sim, "ann").count(2).refused(Way::Shim, &["1 is held by old"]);
        sim.bundle().env(&format!("RUNGPU_LEASE={token}")).refused(Way::Shim, &["lacks the secret"]);
    });
}

#[test]
fn a_refusal_advises_a_count_first_and_sums_the_holders_up() {
    Host::with_gpus(3).run(|sim| {
        let _held = [of(sim, "ann").count(1), of(sim, "ann").count(1), of(sim, "bob").count(1)].map(|bundle| bundle.sleeper(Way::Shim));
        let summary = "GPUs 0-1: ann, 2 jobs (c0, c1); GPU 2: bob, 1 job (c2); it asks for all GPUs, as CUDA images do, so set RUNGPU_COUNT=1";
        of(sim, "cy").gpus("all").refused(Way::Shim, &[summary]);
        let outcome = run(&mut command("rungpuctl run --gpus device=2 --wait 1 --conflict-exit-code 75 true"));
        assert!(outcome.code == Some(75) && outcome.stderr.contains("(place 1 in the queue)"), "{outcome:?}");
        assert_eq!(run(&mut command("rungpuctl run --gpus device=9 -E 75 true")).code, Some(1));
    });
}

#[test]
fn people_are_told_what_applies_to_them() {
    Host::with_gpus(2).run(|sim| {
        sim.config("[allocator]\npool = [0]");
        assert!(
            sh("rungpuctl status")
                .contains("Outside the pool, and so only to be had by name: GPU 1.")
        );
        let long = sim.bundle().count(1).env("RUNGPU_WAIT=8h").run(Way::ShimCreate, "true");
        assert!(
            long.stderr.contains("100s at most (max-wait)")
                && long.stderr.contains("rungpuctl run --wait"),
            "{long:?}"
        );
        assert!(sh("rungpu --help").starts_with("rungpu is a container runtime"));

        crate::sim::engines::install(sim);
        sh("rungpuctl register docker; rungpuctl register podman");
        let doctor =
            sh(&format!("{} env HOME=/run/user/1000 rungpuctl doctor", as_user(1000, None)));
        assert!(doctor.contains("your counts, shares and `rungpuctl run` will fail"), "{doctor}");
        assert!(
            !doctor.contains("register docker") && !doctor.contains("register podman"),
            "{doctor}"
        );
    });
}
