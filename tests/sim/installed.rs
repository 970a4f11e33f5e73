//! Decides what the simulated host has of this machine's programs and settings.
//!
//! It has only what is listed here. So an engine, a scheduler or a rungpu that happens to be
//! installed changes no test, and a test that wants one installs its own.

use std::fs;
use std::path::Path;

use rustix::mount::{self, MountFlags, MountPropagationFlags};

use super::shell::{copy, link};

/// They would lead a client to a daemon of this machine, or change what a command asks for.
pub const VARIABLES: &str = "RUNGPU_CONFIG RUNGPU_LEASE RUNGPU_OWNER \
    XDG_CONFIG_HOME XDG_RUNTIME_DIR LD_LIBRARY_PATH TMPDIR \
    DOCKER_API_VERSION DOCKER_CONTEXT DOCKER_HOST DOCKER_TLS_VERIFY \
    CONTAINERD_ADDRESS CONTAINERD_NAMESPACE \
    CONTAINER_CONNECTION CONTAINER_HOST CONTAINERS_CONF CONTAINERS_STORAGE_CONF";

const SHELL_TOOLS: &str = "[ awk base64 basename bash cat chgrp chmod chown chroot cmp comm cp cut \
    dash date dd df diff dirname du echo env expr false find gawk grep gzip head hostname id install \
    kill ldd ln ls mawk md5sum mkdir mkfifo mknod mktemp mv nice nohup nproc od paste printenv printf \
    pwd readlink realpath rm rmdir sed seq sh sha256sum shred sleep sort stat stty sync tac tail tar tee \
    test timeout touch tr true truncate tty uname uniq wc which which.debianutils xargs yes";

const SYSTEM_TOOLS: &str = "findmnt flock getconf getent groupadd ip ldconfig ldconfig.real logger \
    mount mountpoint nsenter pgrep pkill prlimit ps script setpriv setsid su sudo taskset umount \
    unshare useradd usermod \
    busctl dbus-daemon systemctl systemd-analyze systemd-run systemd-sysusers systemd-tmpfiles \
    dpkg dpkg-deb dpkg-query dpkg-split rpm start-stop-daemon";

/// What `scripts/setup` installs for the tests, and the programs that the compilers run.
const TEST_TOOLS: &str = "runc crun busybox curl faketime jq python3 strace time tmux \
    as cc gcc ld musl-gcc readelf strip aarch64-linux-gnu-gcc x86_64-linux-gnu-gcc";

const SHARED_DATA: &str = "dbus-1 dpkg iproute2 terminfo zoneinfo";

const SETTINGS: &str = "alternatives dbus-1 debian_version group gshadow host.conf hostname hosts \
    ld.so.cache ld.so.conf ld.so.conf.d localtime login.defs machine-id nsswitch.conf os-release \
    pam.d passwd protocols resolv.conf security services shadow subgid subuid sudoers";

/// The system's libraries are too many to list, so NVIDIA's are taken out by their names.
const DRIVER: &str = "/usr/lib/*-linux-gnu/*nvidia* /usr/lib/*-linux-gnu/libcuda* \
    /usr/lib/*-linux-gnu/libnvcuvid* /usr/lib/*-linux-gnu/libnvoptix* \
    /usr/lib/*-linux-gnu/vdpau/*nvidia* /usr/lib/nvidia /usr/lib/firmware/nvidia /usr/share/nvidia";

pub fn show_only_listed_programs() {
    let programs = [SHELL_TOOLS, SYSTEM_TOOLS, TEST_TOOLS].join(" ");
    for (dir, names) in [
        ("/opt", ""),
        ("/usr/bin", &programs),
        ("/usr/sbin", &programs),
        ("/usr/libexec", "coreutils gcc sudo"),
        ("/usr/lib/docker", ""),
        ("/usr/local", ""),
        ("/usr/share", SHARED_DATA),
    ] {
        show_only(dir, names, link_to);
    }
    for dir in ["bin", "lib", "sbin", "share"] {
        fs::create_dir_all(Path::new("/usr/local").join(dir)).unwrap();
    }
    // runc's own instructions install it beneath /usr/local.
    for runc in glob::glob("/usr/covered-usr-local/*bin/runc").unwrap().flatten() {
        link("/usr/sbin/runc", runc);
    }
}

pub fn show_only_listed_settings() {
    show_only("/etc", SETTINGS, copy_unless_directory);
    show_only("/usr/lib/systemd/system", "basic.target multi-user.target sysinit.target", link_to);
    show_only("/var/lib", "dpkg", link_to);
    for path in DRIVER.split_whitespace().flat_map(|pattern| glob::glob(pattern).unwrap()) {
        let path = path.unwrap();
        // The sandbox has a throwaway copy of /usr, but a link may lead out of that.
        if path.parent().unwrap().canonicalize().unwrap().starts_with("/usr") {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        }
    }
}

/// Covers `dir` with an empty one, and calls `show` with the old and the new path of each name.
/// A directory that holds the checkout or the build is shown too.
fn show_only(dir: &str, names: &str, show: fn(&Path, &Path)) {
    let Ok(entries) = fs::read_dir(dir) else { return };
    let ours = [super::source_dir(), super::target_dir()];
    let shown = Vec::from_iter(entries.map(|entry| entry.unwrap()).filter(|entry| {
        let is_listed = names.split_whitespace().any(|name| entry.file_name() == name);
        is_listed || ours.iter().any(|path| path.starts_with(entry.path()))
    }));

    // It is directly in /usr, since gcc and Python look for their files in `../lib`.
    let covered = format!("/usr/covered{}", dir.replace('/', "-"));
    fs::create_dir(&covered).unwrap();
    mount::mount_bind_recursive(dir, &covered).unwrap();
    // Otherwise the next mount would appear there too.
    mount::mount_change(&covered, MountPropagationFlags::PRIVATE).unwrap();
    mount::mount("sim", dir, "tmpfs", MountFlags::empty(), c"mode=755").unwrap();
    for entry in shown {
        show(&Path::new(&covered).join(entry.file_name()), &entry.path());
    }
}

fn link_to(covered: &Path, shown: &Path) {
    link(shown, covered);
}

/// Programs such as `useradd` refuse a link in the place of their file.
fn copy_unless_directory(covered: &Path, shown: &Path) {
    match fs::read_link(covered) {
        Ok(target) => link(shown, target),
        Err(_) if covered.is_dir() => link(shown, covered),
        Err(_) => copy(covered, shown),
    }
}
