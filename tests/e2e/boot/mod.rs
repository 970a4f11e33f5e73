//! The deb on a machine that boots, with Debian 13's kernel, udev, systemd and Docker.

mod fence;
mod setup;

use serde_json::Value;

use crate::sim::engines::IMAGE;
use crate::sim::{Host, Machine, System};

const CONTAINERS: [(&str, usize); 3] = [("one", 1), ("two", 2), ("three", 1)];

#[test]
#[ignore = "needs the packages and an emulator: run `make test-boot`"]
fn containers_come_back_with_distinct_gpus_and_drains_and_history_stay() {
    Host::with_minors(&[2, 3, 0, 1, 4]).run(|sim| {
        let machine = &mut Machine::boot(sim, System::Stable, "dist/rungpu_*_amd64.deb");
        machine.sh("docker load -qi /root/image.tar");
        install_before_the_module_is_loaded(machine);
        machine.sh(&format!(
            "docker run --rm --name done --network none --runtime rungpu -e RUNGPU_COUNT=1 \
             -e RUNGPU_OWNER=ann {IMAGE} gpus
             rungpuctl drain 0 --reason 'loud fan'"
        ));
        for (name, count) in CONTAINERS {
            machine.sh(&format!(
                "docker run -d --name {name} --restart always --stop-timeout 0 --network none \
                 --runtime rungpu -e RUNGPU_COUNT={count} {IMAGE}"
            ));
        }
        each_has_its_own_gpus(machine);
        wait_for_the_timer(machine);

        eprintln!("Rebooting, with the module loaded early in the boot.");
        machine.sh("echo nvidia >/etc/modules-load.d/nvidia.conf");
        machine.restart("systemctl reboot");
        each_has_its_own_gpus(machine);
        let warmed = time_of(machine, "rungpu-warm", "ExecMainExit");
        for engine in ["containerd", "docker"] {
            let started = time_of(machine, engine, "ExecMainStart");
            assert!(0 < warmed && warmed <= started, "warm at {warmed}, {engine} at {started}");
        }
        history_has_each_job(machine, 1);
        wait_for_the_timer(machine);

        eprintln!("Cutting the power, after which the first container has to load the module.");
        machine.sh("rm /etc/modules-load.d/nvidia.conf; sync");
        machine.restart("echo b >/proc/sysrq-trigger");
        each_has_its_own_gpus(machine);
        wait_for_the_warm_up(machine);
        let started = time_of(machine, "docker", "ExecMainStart");
        assert!(started < time_of(machine, "rungpu-warm", "ExecMainStart"));
        history_has_each_job(machine, 2);

        let script = format!(
            "rungpuctl resume 0 >/dev/null
             docker run --rm --network none --runtime rungpu -e RUNGPU_COUNT=1 {IMAGE} gpus"
        );
        assert_eq!(machine.sh(&script), "2");
    });
}

/// The driver's module is often loaded later, and then only the udev rule can start the warm-up.
fn install_before_the_module_is_loaded(machine: &mut Machine) {
    eprintln!("Installing on {}.", machine.sh("uname -sr; docker -v").replace('\n', " with "));
    machine.sh("dpkg -i /root/rungpu_*.deb; rungpuctl register docker; systemctl reload docker");
    machine.sh("test ! -e /run/rungpu/host; test ! -e /dev/nvidiactl; modprobe nvidia");
    wait_for_the_warm_up(machine);
    machine.sh("test -s /run/rungpu/host; test -c /dev/nvidiactl; test -c /dev/char/120:4");
    machine.sh("rungpuctl doctor");

    // Where the module is loaded already, the package starts the warm-up itself.
    machine.sh("rm /run/rungpu/host; dpkg -i /root/rungpu_*.deb; test -s /run/rungpu/host");
}

fn wait_for_the_warm_up(machine: &mut Machine) {
    machine.sh("udevadm settle
                for _ in $(seq 120); do
                    [ $(systemctl show -P ExecMainExitTimestampMonotonic rungpu-warm) = 0 ] || break
                    sleep 1
                done");
    assert_ne!(time_of(machine, "rungpu-warm", "ExecMainExit"), 0, "the warm-up has not run");
    assert_eq!(machine.sh("systemctl show -P Result rungpu-warm"), "success");
}

/// Its next run notes the jobs that are running, so that a reboot does not lose them.
fn wait_for_the_timer(machine: &mut Machine) {
    let last = time_of(machine, "rungpu-enforce.service", "ExecMainStart");
    machine.sh(&format!(
        "systemctl is-active rungpu-enforce.timer
         show() {{ systemctl show -P $1 rungpu-enforce.service; }}
         while [ $(show ExecMainStartTimestampMonotonic) = {last} ]; do sleep 5; done
         while [ $(show ActiveState) = activating ]; do sleep 1; done"
    ));
    assert_eq!(machine.sh("systemctl show -P Result rungpu-enforce.service"), "success");
}

/// The job that ended by itself, and each container once for each reboot.
fn history_has_each_job(machine: &mut Machine, reboots: usize) {
    let history: Value = serde_json::from_str(&machine.sh("rungpuctl history --json")).unwrap();
    let of = |name| {
        let jobs = history["jobs"].as_array().unwrap().iter();
        Vec::from_iter(jobs.filter(|job| job["holder"] == name))
    };
    let done = of("done").into_iter().map(|job| [&job["owner"], &job["ended"]]);
    assert_eq!(Vec::from_iter(done), [["ann", "exited"]], "{history:#}");
    for (name, _) in CONTAINERS {
        assert_eq!(of(name).len(), reboots, "{name}: {history:#}");
        // In an orderly reboot the timer may see them end.
        assert!(reboots < 2 || of(name)[1]["ended"] == "reboot", "{name}: {history:#}");
    }
}

/// In microseconds since the boot, or 0 if it has not happened.
fn time_of(machine: &mut Machine, unit: &str, event: &str) -> u64 {
    machine.sh(&format!("systemctl show -P {event}TimestampMonotonic {unit}")).parse().unwrap()
}

/// The kernel is the judge of what each container may open, and the ledger must agree.
fn each_has_its_own_gpus(machine: &mut Machine) {
    let mut all = Vec::new();
    for (name, count) in CONTAINERS {
        let seen = machine.sh(&format!("docker exec {name} sh -c 'gpus; probe load libcuda.so.1'"));
        let (minors, libcuda) = seen.split_once('\n').unwrap();
        assert_eq!((minors.split(',').count(), libcuda), (count, "libcuda 550.54.14"), "{name}");
        all.extend(minors.split(',').map(String::from));
    }
    all.sort();
    // The drained GPU 0 has the minor 2.
    assert_eq!(all, ["0", "1", "3", "4"]);

    let status: Value = serde_json::from_str(&machine.sh("rungpuctl status --json")).unwrap();
    assert_eq!(status["gpus"][0]["drained"]["reason"], "loud fan");
    let leases = status["leases"].as_array().unwrap().iter();
    let mut holders = Vec::from_iter(leases.map(|lease| lease["name"].as_str().unwrap()));
    holders.sort();
    assert_eq!(holders, ["one", "three", "two"]);
    assert_eq!(machine.sh("stat -c '%a %G' /run/rungpu/leases"), "3775 rungpu");
}
