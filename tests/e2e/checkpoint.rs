//! A container with GPUs is checkpointed, and comes back.

use crate::sim::{Cgroups, Host, Way, command, engines, run, sh, wait_until};

#[test]
#[ignore = "needs CRIU: run `make test-engines`"]
fn with_criu_it_gets_the_same_gpus_again_or_a_refusal() {
    Host::with_minors(&[0, 1]).cgroups(Cgroups::V1).run(|sim| {
        engines::install_todays(sim);
        for runtime in ["runc", "crun"] {
            sim.config(&format!("runtimes = ['{runtime}']"));
            let first = sim.bundle().gpus("0").sleeper(Way::Shim);
            let bundle = sim.bundle().count(1).env("RUNGPU_WAIT=0").edit(|spec| {
                spec["linux"]["namespaces"].as_array_mut().unwrap().retain(|ns| ns["type"] != "network");
            });
            let script = "exec </dev/null >/dev/null 2>&1; n=0; while :; do echo $((n += 1)) >/dev/n; sleep 0.1; done";
            let container = bundle.start(Way::ShimCreate, script).unwrap();
            wait_until("it has counted", || container.exec("cat /dev/n || true").len() > 1);
            let image = format!("--image-path /run/{runtime}-image --work-path /run/{runtime}-work");
            let log = |outcome: &crate::sim::Outcome| format!("{outcome:?}\n{}", sh(&format!("grep -h -B3 Error /run/{runtime}-work/*.log || true")));
            let outcome = run(&mut container.call(&format!("checkpoint {image}")));
            assert!(outcome.ok, "{}", log(&outcome));
            drop((first, container));
            assert_eq!(sim.states(), "free free");

            let restore = format!("rungpu restore --detach {image} --bundle {} {}", bundle.dir.display(), bundle.id);
            let rival = sim.bundle().gpus("1").sleeper(Way::Shim);
            run(&mut command(&restore)).refusal(&["1 is held by"]);
            drop(rival);
            let outcome = run(command("sh -c").arg(format!("{restore} >/run/said 2>&1 || ! cat /run/said")));
            assert!(outcome.ok, "{}", log(&outcome));
            assert_eq!((sim.states(), sim.column("leases", "state")), ("free held".into(), "running".into()));
            let look = "gpus; probe load libcuda.so.1; ls /proc/driver/nvidia/gpus | wc -l; sleep 0.3; test $(cat /dev/n) -ge 10";
            assert_eq!(run(bundle.call(Way::Shim, "exec").args(["sh", "-ec", look])).success(), "1\nlibcuda 550.54.14\n1");
            run(&mut bundle.call(Way::Shim, "delete --force")).success();
        }
    });
}

#[test]
fn a_checkpoint_of_other_gpus_or_another_driver_is_refused() {
    Host::with_minors(&[0, 1]).run(|sim| {
        let bundle = sim.bundle().count(1);
        let restore = || run(&mut bundle.call(Way::Shim, "restore --image-path /run/image"));
        restore().refusal(&["was not made through rungpu"]);
        for (driver, minor, reason) in [("535.1", 0, "with the driver 535.1"), ("550.54.14", 1, "as /dev/nvidia1, and this host does not")] {
            let note = serde_json::json!({"version": 1, "driver": driver, "devices": [[sim.uuid(0), minor]]});
            crate::sim::write("/run/image/rungpu.json", note.to_string());
            restore().refusal(&[reason]);
        }
    });
}
