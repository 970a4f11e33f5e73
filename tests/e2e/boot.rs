//! The deb on a machine that boots, with Debian 13's kernel, udev, systemd and Docker.

use serde_json::Value;

use crate::sim::engines::IMAGE;
use crate::sim::{Host, Machine};

const CONTAINERS: [(&str, usize); 3] = [("one", 1), ("two", 2), ("three", 1)];

#[test]
#[ignore = "needs the packages and an emulator: run `make test-boot`"]
fn containers_come_back_with_distinct_gpus() {
    Host::with_minors(&[2, 3, 0, 1, 4]).run(|sim| {
        let machine = &mut Machine::boot(sim, "dist/rungpu_*_amd64.deb");
        install_before_the_module_is_loaded(machine);
        for (name, count) in CONTAINERS {
            machine.sh(&format!(
                "docker run -d --name {name} --restart always --stop-timeout 0 --network none \
                 --runtime rungpu -e RUNGPU_COUNT={count} {IMAGE}"
            ));
        }
        each_has_its_own_gpus(machine);

        eprintln!("Rebooting, with the module loaded early in the boot.");
        machine.sh("echo nvidia >/etc/modules-load.d/nvidia.conf");
        machine.restart("systemctl reboot");
        each_has_its_own_gpus(machine);
        let warmed = time_of(machine, "rungpu-warm", "ExecMainExit");
        for engine in ["containerd", "docker"] {
            let started = time_of(machine, engine, "ExecMainStart");
            assert!(0 < warmed && warmed <= started, "warm at {warmed}, {engine} at {started}");
        }

        eprintln!("Cutting the power, after which the first container has to load the module.");
        machine.sh("rm /etc/modules-load.d/nvidia.conf; sync");
        machine.restart("echo b >/proc/sysrq-trigger");
        each_has_its_own_gpus(machine);
        wait_for_the_warm_up(machine);
        let started = time_of(machine, "docker", "ExecMainStart");
        assert!(started < time_of(machine, "rungpu-warm", "ExecMainStart"));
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
    assert_eq!(all, ["0", "1", "2", "3"]);

    let status: Value = serde_json::from_str(&machine.sh("rungpuctl status --json")).unwrap();
    let leases = status["leases"].as_array().unwrap().iter();
    let mut holders = Vec::from_iter(leases.map(|lease| lease["name"].as_str().unwrap()));
    holders.sort();
    assert_eq!(holders, ["one", "three", "two"]);
    assert_eq!(machine.sh("stat -c '%a %G' /run/rungpu/leases"), "3775 rungpu");
}
