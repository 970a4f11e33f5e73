//! Confined jobs and the fence, with real ssh logins of two users.

use crate::sim::engines::IMAGE;
use crate::sim::{Host, Machine, System, write};

/// Prints the minors of the GPUs that it can open, which here are their indexes.
const OPEN_GPUS: &str = r#"#!/bin/sh
for minor in 0 1 2 3; do
    case $(dd if=/dev/nvidia$minor count=0 2>&1) in *"No such device"*) found=$found$minor ;; esac
done
echo "${found:-none}"
"#;

/// Starts the kernel `gpu`, and prints what a cell that runs `open-gpus` shows.
const NOTEBOOK: &str = r#"
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="gpu", startup_timeout=600)
client.execute_interactive("import subprocess; print(subprocess.getoutput('open-gpus'))")
manager.shutdown_kernel()
"#;

const KERNEL: &str = r#"{"language": "python", "display_name": "Python with a GPU", "argv":
    ["rungpuctl", "run", "--gpus", "device=2", "--", "python3", "-m", "ipykernel", "-f", "{connection_file}"]}"#;

#[test]
#[ignore = "needs the packages and an emulator: run `make test-boot`"]
fn both_hold_for_real_logins_through_reloads_an_upgrade_and_a_reboot() {
    Host::with_gpus(4).run(|sim| {
        for (name, text) in
            [("open-gpus", OPEN_GPUS), ("notebook.py", NOTEBOOK), ("kernel.json", KERNEL)]
        {
            write(format!("/run/sim/files/{name}"), text);
        }
        let files = "dist/rungpu_*_amd64.deb /run/sim/files/*";
        let machine = &mut Machine::boot(sim, System::Stable, files);
        install(machine);

        eprintln!("Without the fence.");
        assert_eq!(
            by(machine, "ann", "open-gpus; rungpuctl run --gpus device=2 open-gpus"),
            "0123\n2"
        );
        a_pane_of_tmux_leaves_the_job_and_keeps_its_gpus_name(machine, sim.uuid(2));
        a_job_in_a_service_is_under_its_limits_and_ends_with_it(machine);

        eprintln!("Behind the fence.");
        machine
            .sh("echo 'fence = true' >>/etc/rungpu/config.toml; rungpuctl warm; rungpuctl doctor");
        assert!(machine.sh("echo exit | ssh -tt ann@localhost").contains("rungpuctl run -n 1"));
        a_job_outlives_a_logout_reloads_and_an_upgrade(machine);
        keys_reach_a_job(machine);
        everyday_programs_work(machine);

        eprintln!("Rebooting, and then removing the package.");
        machine.restart("systemctl reboot");
        let fenced = super::time_of(machine, "rungpu-warm", "ExecMainExit");
        assert!(
            0 < fenced
                && fenced <= super::time_of(machine, "systemd-user-sessions", "ExecMainStart")
        );
        assert_eq!(by(machine, "ann", "open-gpus; rungpuctl run -n 1 open-gpus"), "none\n0");
        machine.sh("dpkg -r rungpu");
        assert_eq!(by(machine, "ann", "open-gpus"), "0123");
    });
}

/// Runs a script in a new ssh login, which ends with it.
#[track_caller]
fn by(machine: &mut Machine, user: &str, script: &str) -> String {
    machine.sh(&format!("ssh {user}@localhost sh -e <<'END'\n{script}\nEND"))
}

fn install(machine: &mut Machine) {
    machine.sh(
        "cd /root; echo nvidia >/etc/modules-load.d/nvidia.conf; modprobe nvidia; dpkg -i rungpu_*.deb
         install -t /usr/local/bin open-gpus; install -m644 -t /srv notebook.py image.tar
         install -Dm644 -t /usr/local/share/jupyter/kernels/gpu kernel.json
         mkdir -p .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
         cp .ssh/id_ed25519.pub .ssh/authorized_keys
         printf 'StrictHostKeyChecking no\\nLogLevel ERROR\\nKexAlgorithms curve25519-sha256\\n' >.ssh/config
         cp -r .ssh /etc/skel; echo '127.0.0.1 localhost' >/etc/hosts
         for user in ann bob; do useradd -m -s /bin/bash -G rungpu,docker $user; done
         echo 'ALL ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/all; echo \"127.0.0.1 $(uname -n)\" >>/etc/hosts
         docker load -qi image.tar; rungpuctl register docker; systemctl reload docker
         rungpuctl register podman",
    );
}

/// That is why a confined job has no numbers unless it asks for them.
fn a_pane_of_tmux_leaves_the_job_and_keeps_its_gpus_name(machine: &mut Machine, uuid: &str) {
    let seen = by(
        machine,
        "ann",
        r#"pane='until grep -q tmux-spawn /proc/self/cgroup; do sleep 1; done; echo $(open-gpus) $CUDA_VISIBLE_DEVICES >seen'
           rungpuctl run --gpus device=2 tmux new -d "$pane" 2>/dev/null
           until [ -s seen ]; do sleep 1; done; cat seen"#,
    );
    assert_eq!(seen, format!("0123 {uuid}"));
}

fn a_job_in_a_service_is_under_its_limits_and_ends_with_it(machine: &mut Machine) {
    let seen = machine.sh(
        r#"systemd-run --quiet --unit train --uid ann --property TasksMax=12 \
               rungpuctl run --gpus device=3 sh -c 'open-gpus >/tmp/train; (while sleep 600 & do :; done); touch /tmp/full; exec sleep 600'
           until [ -e /tmp/full ]; do sleep 1; done
           cat /tmp/train; [ $(pgrep -cu ann sleep) -lt 12 ]
           systemctl stop train; pgrep -cu ann sleep || true
           rungpuctl status --json | grep -c '"state": "free"'"#,
    );
    assert_eq!(seen, "3\n0\n4");
}

fn a_job_outlives_a_logout_reloads_and_an_upgrade(machine: &mut Machine) {
    by(
        machine,
        "ann",
        "mkfifo ask answer
         setsid -f rungpuctl run --name long --gpus device=1 \
             sh -c 'while read -r _ <ask; do open-gpus >answer; done' >log 2>&1",
    );
    for disturbance in
        ["true", "systemctl daemon-reload; systemctl daemon-reexec", "dpkg -i /root/rungpu_*.deb"]
    {
        machine.sh(disturbance);
        let in_job_and_login = by(machine, "ann", "echo >ask; cat answer; open-gpus");
        assert_eq!(
            [in_job_and_login, by(machine, "bob", "open-gpus")],
            ["1\n1", "none"],
            "{disturbance}"
        );
    }
}

fn keys_reach_a_job(machine: &mut Machine) {
    let seen = by(
        machine,
        "bob",
        r#"shows() { until tmux capture-pane -p | grep -q "$1"; do sleep 1; done; }
           tmux new -d -x 120 bash
           tmux send 'rungpuctl run -n 1 sh -c "echo has \$(open-gpus); exec sleep 600"' Enter; shows 'has 0'
           tmux send C-z; shows Stopped
           tmux send 'clear; fg; echo status $?' Enter; shows sleep; sleep 2
           tmux send C-c; tmux send 'echo then $(open-gpus)' Enter; shows 'then none'
           tmux capture-pane -p | grep -c '^then none'; tmux kill-server"#,
    );
    assert_eq!(seen, "1");
}

/// Ann's first job still has GPU 1.
fn everyday_programs_work(machine: &mut Machine) {
    let job = "rungpuctl run --gpus device=2";
    let docker = "docker run --rm --network none --runtime rungpu";
    let podman = "podman --runtime rungpu run --rm --network none";
    let look = format!("{IMAGE} sh -c 'ls /dev/nvidia?; probe open /dev/nvidia?'");
    by(machine, "ann", "podman load -qi /srv/image.tar");
    for (script, seen) in [
        ("sudo open-gpus".to_owned(), "0123"),
        (format!("{job} sudo open-gpus"), "2"),
        (format!("sudo {job} open-gpus"), "2"),
        (format!("{job} ssh ann@localhost open-gpus"), "12"),
        (format!("{job} ssh bob@localhost open-gpus"), "none"),
        ("python3 /srv/notebook.py 2>/dev/null".into(), "2"),
        (format!("{docker} -e RUNGPU_COUNT=1 {IMAGE} gpus"), "0"),
        (format!("{job} {docker} -e RUNGPU_LEASE {IMAGE} gpus"), "2"),
        (format!("{podman} --user 33 -e RUNGPU_COUNT=1 {look}"), "/dev/nvidia0\nallowed"),
        // On a slow machine we tell of Podman's clean-up, which outlasts its command.
        (format!("{job} {podman} -e RUNGPU_LEASE {look} 2>/dev/null"), "/dev/nvidia2\nallowed"),
    ] {
        eprintln!("{script}");
        assert_eq!(by(machine, "ann", &script), seen, "{script}");
    }
}
