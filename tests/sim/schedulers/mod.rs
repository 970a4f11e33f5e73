//! Real schedulers on the simulated host. `make test-slurm` downloads them.
//!
//! They talk over the loopback device of the sandbox, which has no other.

pub mod condor;
pub mod slurm;

use std::process::Command;

use super::shell::{command, run, sh, wait_until, write};
use super::{INSIDE, downloaded};

/// The programs have been told to take their libraries from here. See `scripts/fetch-schedulers`.
const ROOT: &str = "/run/sim/scheduler";

fn mount(name: &str) {
    let dir = downloaded(name).expect("run `make test-slurm`");
    sh(&format!("mkdir -p {ROOT}; mount --bind -o ro {} {ROOT}", dir.display()));
    // The resolver takes a machine with only 127.0.0.1 for one that has no IPv4.
    sh("ip link set lo up; ip address add 127.0.0.2/8 dev lo
        hostname head; echo 127.0.0.1 localhost head >/etc/hosts
        echo 'hosts: files' >/etc/nsswitch.conf");
}

/// Adds a user with a home. A member is in the group `rungpu`, and may use Docker.
pub fn add_user(name: &str, uid: u32, is_member: bool) {
    sh(&format!(
        "sed -i '/:{uid}:/d' /etc/passwd /etc/group
         echo {name}:x:{uid}:{uid}::/run/home/{name}:/bin/sh >>/etc/passwd
         echo {name}:x:{uid}: >>/etc/group
         echo {name}:{uid}00000:65536 | tee -a /etc/subuid >>/etc/subgid
         mkdir -p /run/home; install -d -o {uid} -g {uid} /run/home/{name}
         grep -q ^rungpu: /etc/group || echo rungpu:x:2999:root >>/etc/group"
    ));
    if is_member {
        sh(&format!("sed -i '/^rungpu:/s/$/,{name}/' /etc/group"));
    }
}

/// A script of a user who has logged in. Such a user has none of the variables of the tests.
pub fn login(user: &str, script: &str) -> Command {
    let mut login = command(&format!(
        "setpriv --reuid={user} --regid={user} --init-groups env --chdir=/run/home/{user} \
         HOME=/run/home/{user} sh -ec"
    ));
    login.arg(script).env_remove(INSIDE).env_remove("DOCKER_CONFIG");
    login
}

/// Starts a user's own systemd and D-Bus, as a login does. Returns the variables of that login.
pub fn start_session(uid: u32) -> String {
    let units = "/run/sim/user-units";
    write(
        format!("{units}/dbus.socket"),
        "[Unit]\nDefaultDependencies=no\n[Socket]\nListenStream=%t/bus\n",
    );
    write(
        format!("{units}/dbus.service"),
        "[Unit]\nDefaultDependencies=no\nRequires=dbus.socket\nAfter=dbus.socket\n[Service]\n\
         ExecStart=/usr/bin/dbus-daemon --session --address=systemd: --nofork --nopidfile\n",
    );
    let variables = format!(
        "XDG_RUNTIME_DIR=/run/user/{uid} DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/{uid}/bus"
    );
    sh(&format!(
        "install -d -m 700 -o {uid} /run/user/{uid}
         systemd-run --quiet --unit user@{uid} --uid {uid} --slice user-{uid}.slice -p Delegate=yes \
             -p DefaultDependencies=no env {variables} SYSTEMD_UNIT_PATH={units}:/run/user/{uid}/systemd/transient \
             /lib/systemd/systemd --user --unit=dbus.service"
    ));
    let ask = format!(
        "setpriv --reuid {uid} env {variables} busctl --user status org.freedesktop.systemd1"
    );
    wait_until("the user's systemd is on its bus", || run(&mut command(&ask)).ok);
    variables
}
