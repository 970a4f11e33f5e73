//! Podman on a server that is set up as a lab's: its users get their GPUs, or are told why not.

use super::fails_with;
use crate::sim::engines::{self, IMAGE, IMAGE_FILE};
use crate::sim::people::{self, by};
use crate::sim::{Cgroups, Host, Sim, Way, sh};

/// Root, after Ann has logged in and used `sudo`.
const ROOT: &str = "echo 3001 >/proc/self/loginuid;";
const WITH_GPU_2: &str = "rungpuctl run --gpus device=2 --";

fn doctor() -> String {
    sh("rungpuctl doctor")
}

/// Returns what `doctor` said of the host before Podman was set up.
fn set_up_lab(sim: &Sim) -> String {
    engines::configure_podman();
    people::add();
    sim.config(include_str!("../../../configs/lab.toml"));
    let before = doctor();
    assert!(before.contains("fix: rungpuctl register podman --default"), "{before}");
    sh("rungpuctl register podman --default; rungpuctl cdi --output /etc/cdi/rungpu.json");
    before
}

/// Gives a user the image that asks for all GPUs, and `plain`, which asks for none.
fn add_images(user: &str) {
    sh(&format!(
        "{user} podman load -qi {IMAGE_FILE}
         {user} podman import -q -c 'ENV PATH=/bin' /run/sim/layer.tar plain"
    ));
}

/// A command that prints the GPUs' nodes, since a rootless container has no device filter to ask.
fn podman(prefix: &str, flags_and_image: &str) -> String {
    format!(
        "{prefix} podman run --rm --pull never -e RUNGPU_WAIT=0 {flags_and_image} \
         sh -c 'echo /dev/nvidia[0-9]'"
    )
}

/// What works in every release, while GPU 0 is taken.
fn assert_counts_and_leases(user: &str) {
    assert_eq!(sh(&podman(user, "-e RUNGPU_COUNT=1 plain")), "/dev/nvidia1");
    let under_run = format!("{user} {WITH_GPU_2}");
    assert_eq!(sh(&podman(&under_run, "-e RUNGPU_LEASE plain")), "/dev/nvidia2");
    assert_eq!(sh(&podman(&under_run, "-e RUNGPU_LEASE --gpus all plain")), "/dev/nvidia2");
}

#[test]
fn podman_4_gets_counts_and_leases_and_doctor_warns_of_its_gpus_flag() {
    Host::with_gpus(3).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        set_up_lab(sim);
        // Without ranges of ids, a rootless Podman needs no `newuidmap`.
        sh(": >/etc/subuid; : >/etc/subgid");
        let after = doctor();
        assert!(!after.contains("register podman"), "{after}");
        let is_old = sh("podman --version").contains("version 4.");
        assert_eq!(after.contains("ignores --gpus"), is_old, "{after}");

        let _taken = sim.bundle().gpus("0").env("RUNGPU_OWNER=bob").sleeper(Way::Shim);
        for user in [ROOT, &by("ann")] {
            add_images(user);
            assert_counts_and_leases(user);
            // It ignores the flag, so only the image asks, and the shell finds no node.
            assert_eq!(sh(&podman(user, &format!("--gpus 1 {IMAGE}"))), "/dev/nvidia[0-9]");
        }
    });
}

#[test]
#[ignore = "downloads the engines: run `make test-engines`"]
fn podman_5_gets_its_gpus_or_an_error() {
    Host::with_gpus(3).run(|sim| {
        engines::install_todays(sim);
        let before = set_up_lab(sim);
        assert!(before.contains("`podman run --gpus` will fail"), "{before}");
        let after = doctor();
        assert!(after.contains("ok       podman") && !after.contains("warning  podman"), "{after}");

        let _taken = sim.bundle().gpus("0").env("RUNGPU_OWNER=bob").sleeper(Way::Shim);
        for user in [ROOT, &by("ann")] {
            add_images(user);
            assert_counts_and_leases(user);
            for flags in ["--gpus 1 plain", "--gpus all plain"] {
                assert_eq!(sh(&podman(user, flags)), "/dev/nvidia1");
            }
            fails_with(&podman(user, "--gpus 0 plain"), "of bob");
            let under_run = format!("{user} {WITH_GPU_2}");
            fails_with(&podman(&under_run, "-e RUNGPU_LEASE --gpus 1 plain"), "ask for `all`");
        }
    });
}
