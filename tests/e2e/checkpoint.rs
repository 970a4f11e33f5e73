//! A container with GPUs is checkpointed, and comes back.

use crate::sim::{
    Bundle, Cgroups, Host, Outcome, Sim, Way, command, engines, run, sh, wait_until, write,
};

/// Has the shim hand over to a runc that saves nothing, and restores by starting anew. That leaves
/// all of rungpu's part to be tested where there is no CRIU. `mishap` runs before each restore.
pub fn without_criu(sim: &Sim, mishap: &str) {
    let script = format!(
        r#"#!/bin/sh
        case " $* " in
        *" checkpoint "*) exec runc $(echo "$@" | sed 's/checkpoint --image-path [^ ]*/delete --force/') ;;
        *" restore "*)
            {mishap}
            exec runc $(echo "$@" | sed 's/restore --image-path [^ ]*/run/') </dev/null >/dev/null 2>&1 ;;
        esac
        exec runc "$@""#
    );
    write("/usr/local/bin/runc-without-criu", script);
    sh("chmod 755 /usr/local/bin/runc-without-criu");
    sim.config("runtimes = ['runc-without-criu']");
}

fn save(bundle: &Bundle) {
    let container = bundle.start(Way::ShimCreate, "exec sleep 600").unwrap();
    run(&mut container.call("checkpoint --image-path /run/image")).success();
}

fn restore(bundle: &Bundle) -> Outcome {
    run(&mut bundle.call(Way::Shim, "restore --image-path /run/image --detach"))
}

#[test]
fn a_share_is_capped_after_a_restore_and_a_limit_after_an_attach() {
    Host::with_minors(&[0]).driver("615.10.01", 13040).cgroups(Cgroups::V2).run(|sim| {
        without_criu(sim, "");
        let limits = || sh("cut -d' ' -f1-3 /run/sim/memory-limits; rm /run/sim/memory-limits");
        let share = sim.bundle().env("RUNGPU_MEMORY=2GiB");
        save(&share);
        assert_eq!(limits(), "0 0 2048");
        restore(&share).success();
        assert_eq!(limits(), "0 0 2048");
        run(&mut share.call(Way::Shim, "delete --force")).success();

        let notebook = sim.bundle().gpus("none").env("NVIDIA_GPU_MEMORY_LIMIT=512");
        let notebook = notebook.sleeper(Way::Shim);
        sh(&format!("rungpuctl attach {}", notebook.id()));
        assert_eq!(limits(), "0 0 512");
    });
}

#[test]
fn nothing_is_saved_or_restored_without_its_lease() {
    Host::with_minors(&[0]).run(|sim| {
        // crun runs no hook at a restore.
        let drop_hooks = "jq 'del(.hooks)' config.json >new; mv new config.json";
        without_criu(
            sim,
            &format!("cd /run/sim/bundles/c0; {drop_hooks}; rm /run/rungpu/leases/*.*"),
        );
        let bundle = sim.bundle().count(1);
        save(&bundle);
        restore(&bundle).refusal(&["the restored container was deleted again"]);
        assert!(!run(&mut bundle.call(Way::Shim, "state")).ok);

        let container = sim.bundle().count(1).sleeper(Way::Shim);
        sh("mv /run/rungpu/leases /run/leases; touch /run/rungpu/leases");
        run(&mut container.call("checkpoint --image-path /run/other"))
            .refusal(&["cannot tell which GPUs the container has"]);
        assert_eq!(container.state()["status"], "running");
    });
}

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
            write("/run/image/rungpu.json", note.to_string());
            restore().refusal(&[reason]);
        }
    });
}
