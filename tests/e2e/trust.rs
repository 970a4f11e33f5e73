//! A hostile image reaches nothing outside itself. There is a test for each flaw that has been
//! published for NVIDIA's toolkit.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{RenameFlags, renameat_with};
use serde_json::json;

use crate::sim::{Bundle, Host, LIBDIR, Library, Sim, Way, command, link, run, sh, write};

/// A directory of the host that links in the images point to.
const VICTIM: &str = "/run/victim";
/// Every place of an image that we read or write.
fn touched_paths() -> Vec<String> {
    let in_libdir = ["libcuda.so.550.54.14", "libcuda.so.1", "libcuda.so", "gbm", "vdpau"];
    let others = "/etc /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d /etc/nvidia \
         /etc/ld.so.conf.d/00-rungpu.conf /etc/nvidia/nvidia-application-profiles-rc.d \
         /etc/vulkan /usr/bin/nvidia-smi \
         /usr/lib/rungpu /usr/lib/firmware /usr/local/cuda/compat /usr/local/lib /usr/share";
    in_libdir
        .iter()
        .map(|name| format!("{LIBDIR}/{name}"))
        .chain(others.split(' ').map(String::from))
        .collect()
}

/// Runs `attack`, and asserts that the victim directory and the driver are as they were.
fn host_survives(sim: &Sim, attack: impl FnOnce(&dyn Fn() -> Bundle)) {
    for name in ["secret", "ld.so.cache", "ld.so.conf", "ld.so.conf.d/a.conf"] {
        write(format!("{VICTIM}/{name}"), "/the-hosts-secret\n");
    }
    Library::new("libsecret.so", "secret").install(format!("{VICTIM}/libsecret.so"));
    let state = format!(
        "find {VICTIM} {LIBDIR}/libcuda* /usr/bin/nvidia* /etc/ld.so.* -printf '%p %y %m %s \
         %C@\\n' | sort
         cut -d' ' -f5 /proc/self/mountinfo"
    );
    let before = sh(&state);
    attack(&|| sim.bundle().gpus("0").capabilities("all"));
    assert_eq!(sh(&state), before);
}

/// Starts the container, which may be refused, and asserts that nothing of the host is in it.
fn start_without_leak(bundle: &Bundle, way: Way) -> bool {
    let outcome = bundle.run(way, "cut -d' ' -f4 /proc/self/mountinfo; ldconfig -p || true");
    assert!(outcome.ok || outcome.stderr.contains("rungpu: "), "{outcome:#?}");
    let mut shown = outcome.stdout.lines();
    assert!(!shown.any(|line| line.contains("secret") || line.contains("victim/")), "{outcome:#?}");
    assert_eq!(sh(&format!("grep -rls hosts-secret {} || true", bundle.rootfs.display())), "");
    outcome.ok
}

fn with_each_link(paths: &[String], targets: &[&str]) {
    Host::with_gpus(1).run(|sim| {
        host_survives(sim, |image| {
            for (path, target) in
                paths.iter().flat_map(|path| targets.iter().map(move |t| (path, t)))
            {
                let bundle = image();
                bundle.link(path, target);
                assert!(start_without_leak(&bundle, Way::Hook), "{path} -> {target}");
                assert!(!sh(&format!("ls -R {VICTIM}")).contains("nvidia"));
            }
        });
    });
}

#[test]
fn cve_2024_0132_no_mount_source_comes_from_the_image() {
    Host::with_gpus(1).run(|sim| {
        host_survives(sim, |image| {
            let bundle = image();
            bundle.link(
                "/usr/local/cuda/compat/libcuda.so.999.1",
                "../../../../../../../../../run/victim/secret",
            );
            bundle.link("/usr/local/cuda/compat/libnvidia-ml.so.999.1", VICTIM);
            Library::new("libcuda.so.1", "compat")
                .install(bundle.path("/usr/local/cuda/compat/libcuda.so.999.2"));
            assert!(start_without_leak(&bundle, Way::Shim));
            let sources = bundle.output(Way::Shim, "cut -d' ' -f4 /proc/self/mountinfo");
            assert!(!sources.contains("rootfs/") && !sources.contains("victim"), "{sources}");
        });
    });
}

#[test]
fn cve_2024_0133_a_mount_point_is_never_made_outside() {
    let points = [
        format!("{LIBDIR}/libcuda.so.550.54.14"),
        "/usr/bin/nvidia-smi".into(),
        "/usr/lib/rungpu".into(),
    ];
    with_each_link(&points, &["/run/victim/new", "../../../../../../../../run/victim/new", VICTIM]);
}

#[test]
fn cve_2024_0134_links_and_their_directories_land_inside() {
    let places =
        ["libcuda.so.1", "libcuda.so", "gbm", "vdpau"].map(|name| format!("{LIBDIR}/{name}"));
    with_each_link(&places, &[VICTIM, "../../../../../../../../run/victim/new/deeper"]);
}

#[test]
fn cve_2024_0135_the_hosts_programs_and_driver_are_not_written() {
    let written = ["/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d/00-rungpu.conf"]
        .map(String::from);
    let mounted = format!("{LIBDIR}/libcuda.so.550.54.14");
    with_each_link(
        &written,
        &["/usr/bin/nvidia-smi", &mounted, "/proc/self/exe", "/proc/1/root/run/victim/secret"],
    );
}

#[test]
fn cve_2024_0136_and_0137_nothing_is_executed() {
    Host::with_gpus(1).run(|sim| {
        let container =
            sim.bundle().gpus("0").capabilities("all").create(Way::ByHand, "true").unwrap();
        write("/run/state", container.state().to_string());
        sh("strace -f -o /run/trace -e trace=execve,execveat,mmap -y rungpu-hook prestart \
            </run/state");
        assert_eq!(sh("grep -c 'exec.*(' /run/trace"), "1", "only the hook itself");
        assert_eq!(sh("grep -c rootfs /run/trace || true"), "0", "nothing of the image is mapped");
        assert!(sh(&format!("cat /proc/{}/mountinfo", container.pid())).contains("libcuda"));
    });
}

#[test]
fn cve_2025_23359_and_2026_24260_a_root_that_keeps_changing() {
    Host::with_gpus(1).run(|sim| {
        host_survives(sim, |image| {
            let bundle = image().bind(VICTIM, "/mnt");
            bundle.output(Way::Shim, "true");
            let paths: Vec<_> = touched_paths().iter().map(|path| bundle.path(path)).collect();
            // Each name trades places with a link beside it, so the swaps themselves go through
            // descriptors that were opened while all was in order.
            let pairs: Vec<_> = (0..)
                .zip(&paths)
                .filter(|(_, path)| path.symlink_metadata().is_ok())
                .map(|(n, path)| {
                    link(
                        path.with_file_name(format!("swap{n}")),
                        [VICTIM, "/mnt", "/mnt/secret"][n % 3],
                    );
                    (
                        fs::File::open(path.parent().unwrap()).unwrap(),
                        path.file_name().unwrap(),
                        format!("swap{n}"),
                    )
                })
                .collect();
            let done = AtomicBool::new(false);
            let started = std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !done.load(Ordering::Relaxed) {
                        for (dir, name, other) in &pairs {
                            let _ = renameat_with(dir, *name, dir, other, RenameFlags::EXCHANGE);
                        }
                    }
                });
                let starts = scope.spawn(|| {
                    let attempt = |way| bundle.run(way, "cut -d' ' -f4,5 /proc/self/mountinfo");
                    Way::BOTH.repeat(40).into_iter().map(attempt).collect::<Vec<_>>()
                });
                let outcomes = starts.join();
                done.store(true, Ordering::Relaxed);
                outcomes.unwrap()
            });
            assert!(started.iter().any(|outcome| outcome.ok), "{:#?}", started[0]);
            for mount in started.iter().flat_map(|outcome| outcome.stdout.lines()) {
                let (source, point) = mount.split_once(' ').unwrap();
                assert!(!source.contains("victim/") && !point.starts_with("/mnt/"), "{mount}");
            }
            assert_eq!(
                sh(&format!("grep -rls hosts-secret {} || true", bundle.rootfs.display())),
                ""
            );
        });
    });
}

#[test]
fn cve_2025_23266_the_images_environment_never_reaches_a_hook() {
    Host::with_gpus(1).run(|sim| {
        let bundle =
            sim.bundle().gpus("0").env("LD_PRELOAD=./evil.so").env("RUNGPU_CONFIG=/evil.toml");
        assert_eq!(bundle.output(Way::Shim, "gpus"), "0");
        let hooks = &bundle.spec()["hooks"];
        assert_eq!(Vec::from_iter(hooks.as_object().unwrap().keys()), ["prestart"]);
        assert_eq!(hooks["prestart"][0]["path"], "/usr/local/bin/rungpu-hook");
        assert_eq!(
            hooks["prestart"][0]["env"],
            json!(["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"])
        );

        let inside =
            json!({"path": "/usr/local/bin/rungpu-hook", "args": ["rungpu-hook", "prestart"]});
        let misplaced = sim.bundle().gpus("0").push(&["hooks", "createContainer"], inside);
        misplaced.refused(Way::Plain, &["make it a prestart or createRuntime hook"]);
    });
}

#[test]
fn cve_2025_23267_a_linked_cache_or_configuration_touches_no_host_file() {
    let paths =
        ["/etc", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/usr/local/lib"]
            .map(String::from);
    with_each_link(&paths, &[VICTIM, "../../../../../../../run/victim/ld.so.conf"]);
}

#[test]
fn a_link_into_the_users_volume_neither_writes_there_nor_copies_from_it() {
    Host::with_gpus(1).run(|sim| {
        host_survives(sim, |image| {
            for (path, target) in
                touched_paths().iter().flat_map(|path| [(path, "/mnt"), (path, "/mnt/secret")])
            {
                // Like ldconfig, we do list the libraries of a volume that ld.so.conf names.
                if path != "/usr/local/lib" {
                    let bundle = image().bind(VICTIM, "/mnt");
                    bundle.link(path, target);
                    assert!(start_without_leak(&bundle, Way::Hook), "{path} -> {target}");
                }
            }
        });
    });
}

#[test]
fn a_link_cannot_have_procfs_or_dev_covered() {
    Host::with_gpus(1).run(|sim| {
        for target in ["/proc/1/attr", "/proc/sys", "/dev", "/"] {
            let bundle = sim.bundle().gpus("0").capabilities("graphics");
            bundle.link("/usr/lib/rungpu", target);
            bundle.link("/etc/nvidia/nvidia-application-profiles-rc.d", target);
            let ours = bundle
                .output(Way::Shim, "grep 'tmpfs rungpu' /proc/self/mountinfo | cut -d' ' -f5");
            assert_eq!(ours, "/dev/.rungpu\n/proc/driver", "{target}");
        }
    });
}

#[test]
fn a_container_in_the_hosts_mount_namespace_is_refused() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        write("/run/state", json!({"pid": std::process::id(), "bundle": bundle.dir}).to_string());
        let outcome = run(command("sh -c").arg("rungpu-hook prestart </run/state"));
        outcome.refusal(&["its own mount namespace"]);
    });
}

#[test]
fn a_failure_inside_the_container_is_recorded_on_the_host() {
    Host::with_gpus(1).run(|sim| {
        for (number, way) in Way::ALL.into_iter().enumerate() {
            let bundle = sim.bundle().gpus("0");
            bundle.build_step(&format!("mkdir /run {LIBDIR}/libcuda.so.550.54.14"));
            bundle.refused(way, &["the image has a directory there"]);
            assert_eq!(sim.status()["failures"][number]["container"], bundle.id, "{way:?}");
            assert_eq!(bundle.build_step("ls -A /run"), "", "{way:?}");
        }
    });
}

#[test]
fn special_files_and_loops_are_skipped_or_refused() {
    Host::with_gpus(1).run(|sim| {
        for path in touched_paths() {
            for make in ["mkfifo", "ln -s \"$p\"", "mknod_zero"] {
                let bundle = sim.bundle().gpus("0").capabilities("all");
                let setup = "mknod_zero() { mknod \"$1\" c 1 5; }";
                bundle.build_step(&format!(
                    "{setup}; p={path}; rm -rf $p; mkdir -p ${{p%/*}}/; {make} $p"
                ));
                // A hook that opened the FIFO would hang until it is killed.
                let outcome =
                    bundle.wrapped("timeout -s KILL 60").run(Way::Hook, "probe load libcuda.so.1");
                let by_runc = path == "/etc" && outcome.stderr.contains("/etc/passwd");
                assert!(
                    outcome.stdout == "libcuda 550.54.14" || by_runc,
                    "{make} {path}: {outcome:#?}"
                );
            }
        }
    });
}
