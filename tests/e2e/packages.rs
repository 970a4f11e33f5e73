//! The debs and rpms in `dist/`, installed on a simulated host. `make test-packages` runs these.

use crate::sim::{Cgroups, Host, Sim, Way, downloaded, sh, write};

/// Installs, upgrades under a running container, and removes.
fn whole_life(sim: &Sim, install: &str, upgrade: &str, remove: &str) {
    sh("for program in /usr/local/bin/rungpu*; do umount $program; rm $program; done");
    let daemon_json = "{\"data-root\": \"/mine\"}";
    write("/etc/docker/daemon.json", daemon_json);
    sh(install);
    assert_eq!(
        sh("cat /etc/docker/daemon.json; echo; getent group rungpu | cut -d: -f1"),
        format!("{daemon_json}\nrungpu")
    );

    sh("grep -q no-cgroups /etc/nvidia-container-runtime/config.toml; nvidia-ctk cdi list | grep -q gpu=all
        test -f /usr/lib/systemd/system/timers.target.wants/rungpu-enforce.timer");
    let container = sim.bundle().count(1).sleeper(Way::Shim);
    sh("echo 'warn-before = 7' >>/etc/rungpu/config.toml; nvidia-ctk runtime configure");
    let said = sh(upgrade);
    assert!(said.contains("warn-before = 7 is ambiguous"), "{said}");
    assert_eq!(sh("tail -1 /etc/rungpu/config.toml"), "warn-before = 7");
    assert_eq!((container.exec("gpus"), sim.states()), ("0".into(), "held free".into()));
    let next = sim.bundle().count(1).runtime("nvidia-container-runtime");
    assert_eq!(next.output(Way::Plain, "gpus; probe load libcuda.so.1"), "1\nlibcuda 550.54.14");
    sh("rungpuctl warm; nvidia-ctk cdi list | grep -q gpu=all; nvidia-container-cli info; \
        nvidia-container-toolkit -version");
    drop(container);

    sh(remove);
    assert_eq!(
        sh(
            "ls -d /usr/bin/rungpu* /usr/bin/amd-c* /usr/bin/nvidia-c[ot]* /etc/rungpu/config.toml 2>/dev/null || \
            true"
        ),
        ""
    );
    assert!(sh("cat /etc/docker/daemon.json").contains("/mine"));
}

/// Packages of a later version, from the same programs.
fn next_release() -> String {
    let newer = crate::sim::target_dir().join("next-release");
    assert!(newer.exists(), "run `make test-packages`");
    newer.display().to_string()
}

#[test]
#[ignore = "needs the packages: run `make test-packages`"]
fn the_debs() {
    Host::with_gpus(2).run(|sim| {
        let upgrade = format!("dpkg -i {}/*.deb", next_release());
        whole_life(
            sim,
            "dpkg -i dist/*.deb",
            &upgrade,
            "dpkg -r rungpu-amd-compat rungpu-nvidia-compat rungpu; test -e /etc/rungpu/config.toml; dpkg -P rungpu",
        );
    });
}

#[test]
#[ignore = "needs the packages: run `make test-packages`"]
fn the_rpms() {
    Host::with_gpus(2).run(|sim| {
        let rpm = "rpm --dbpath /run/sim/rpm --nodeps";
        let upgrade = format!("{rpm} -U {}/*.rpm", next_release());
        whole_life(
            sim,
            &format!("{rpm} -i dist/*.rpm"),
            &upgrade,
            &format!("{rpm} -e rungpu-amd-compat rungpu-nvidia-compat rungpu"),
        );
    });
}

#[test]
#[ignore = "needs the packages: run `make test-packages`"]
fn amds_name_for_the_runtime() {
    Host::with_amd(1).run(|sim| {
        sh("dpkg -i dist/rungpu_*.deb dist/rungpu-amd-compat_*.deb");
        let bundle = sim.bundle().amd("0").runtime("/usr/bin/amd-container-runtime");
        assert_eq!(bundle.output(Way::Plain, "gpus"), "128");
    });
}

#[test]
#[ignore = "needs the packages: run `make test-packages`"]
fn without_a_driver_they_install_beside_or_in_the_place_of_nvidias() {
    Host::without_driver().cgroups(Cgroups::Systemd).run(|_| {
        let control = "Package: nvidia-container-toolkit-base\nVersion: 1.19.0-1\nArchitecture: \
                       all\nMaintainer: -\nDescription: -\n";
        write("/run/theirs/DEBIAN/control", control);
        write("/run/theirs/usr/bin/nvidia-ctk", "theirs");
        sh("dpkg-deb -b /run/theirs /run/theirs.deb; dpkg -i /run/theirs.deb; dpkg -i \
            dist/rungpu_*.deb");
        assert_eq!(
            sh("cat /usr/bin/nvidia-ctk; stat -c ' %a %G' /run/rungpu/leases"),
            "theirs 3775 rungpu"
        );
        sh("dpkg -i dist/rungpu-nvidia-compat_*.deb");
        assert_eq!(sh("readlink /usr/bin/nvidia-ctk"), "rungpuctl");

        write(
            "/etc/systemd/system/docker.service",
            "[Unit]\nAfter=rungpu-warm.service\n[Service]\nExecStart=/bin/true\n",
        );
        sh("ln -s ../docker.service /etc/systemd/system/multi-user.target.wants/ || true");
        let verdict =
            sh("systemd-analyze verify --man=no multi-user.target rungpu-warm.service 2>&1 || \
                true");
        assert!(!verdict.contains("cycle") && !verdict.contains("rungpu"), "{verdict}");
    });
}

#[test]
#[ignore = "needs the packages: run `make test-packages`"]
fn lintian_finds_no_error() {
    sh("lintian --allow-root --fail-on error dist/*.deb");
}

#[test]
#[ignore = "needs the packages: run `make test-packages`"]
fn the_programs_run_on_glibc_2_28() {
    Host::without_driver().run(|_| {
        sh("dpkg-deb -x dist/rungpu_*.deb /run/unpacked");
        assert_eq!(sh("readelf -d /run/unpacked/usr/bin/* | grep -c PATH || true"), "0");
        let (Some(old), Some(_)) = (downloaded("glibc-2.28"), downloaded("toolchain")) else {
            return;
        };
        let libdir = format!("{}/x86_64-conda-linux-gnu/sysroot/lib64", old.display());
        for program in ["rungpu", "rungpu-hook", "rungpuctl"] {
            sh(&format!(
                "{libdir}/ld-2.28.so --library-path {libdir} /run/unpacked/usr/bin/{program} \
                 --version"
            ));
        }
    });
}
