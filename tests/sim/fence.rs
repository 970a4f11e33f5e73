//! The packages' socket unit and users' logins, on a host with [`Cgroups::Systemd`](super::Cgroups).

use super::shell::{copy, sh, write};
use super::{Sim, as_user, fixture};

const UNITS: [(&str, &str); 2] = [
    ("rungpu-fence.socket", include_str!("../../packaging/systemd/rungpu-fence.socket")),
    ("rungpu-fence@.service", include_str!("../../packaging/systemd/rungpu-fence@.service")),
];
/// All but the last are in the group `rungpu`.
pub const USERS: [(&str, u32); 4] = [("ann", 3001), ("bob", 3002), ("cy", 3003), ("dee", 3004)];
const GROUP: u32 = 2999;

/// Also makes the [`USERS`], and a command `open-gpus` that prints the indexes of the GPUs that the
/// kernel lets it open. AMD's come after NVIDIA's.
pub fn install(sim: &Sim) {
    for (name, text) in UNITS {
        // The simulated host has no targets.
        let text = text.replace("[Unit]\n", "[Unit]\nDefaultDependencies=no\n");
        write(format!("/run/systemd/system/{name}"), text.replace("/usr/bin/", "/usr/local/bin/"));
    }
    sh("sed -i '/^\\(rungpu\\|ann\\):/d' /etc/group /etc/passwd");
    sh(&format!("echo rungpu:x:{GROUP}:ann,bob,cy >>/etc/group"));
    for (name, uid) in USERS {
        sh(&format!("echo {name}:x:{uid}:{uid}::/:/bin/sh >>/etc/passwd"));
    }

    let nvidias = sim.host.gpus.iter().map(|gpu| format!("/dev/nvidia{}", gpu.minor));
    let amds = sim.amd_gpus().into_iter().map(|gpu| format!("/dev/dri/renderD{}", gpu.minor));
    let nodes = Vec::from_iter(nvidias.chain(amds)).join(" ");
    copy(fixture::compile("cc", "probe.c", &["-ldl".into()]), "/usr/local/bin/probe");
    let indexes = r#"!/denied/ { printf "%s%d", comma, NR - 1; comma = "," } END { print comma ? "" : "none" }"#;
    write("/usr/local/bin/open-gpus", format!("#!/bin/sh\nprobe open {nodes} | awk '{indexes}'\n"));
    sh("chmod 755 /usr/local/bin/open-gpus; chmod -f 666 /dev/kfd /dev/dri/renderD* || true
        systemctl daemon-reload; systemctl start rungpu-fence.socket; rungpuctl warm");
}

/// The words that run a command in a new session of one of the [`USERS`], where logind would put it.
pub fn login(name: &str) -> String {
    let (_, uid) = USERS.into_iter().find(|(its, _)| *its == name).unwrap();
    let user = as_user(uid, Some(GROUP).filter(|_| name != "dee"));
    format!("systemd-run --quiet --scope --slice=user-{uid}.slice {user}")
}
