//! Set-ups that call us in their own way, or whose containers leave us little room.

use serde_json::json;

use crate::nvidia::with_nvidias_names;
use crate::sim::{Host, Way, as_user, command, downloaded, run, sh, write};

#[test]
fn configure_without_a_pid_works_in_the_callers_mount_namespace() {
    with_nvidias_names(|sim| {
        for (user, unshare) in [(String::new(), "-m"), (as_user(1000, None), "-Urm")] {
            let root = sim.bundle().rootfs.display().to_string();
            let configure = format!(
                "nvidia-container-cli --user configure --no-cgroups --ldconfig=@/sbin/ldconfig \
                 --device=1 --compute --utility --require='cuda>=9' {root}"
            );
            run(command("sh -c").arg(&configure)).refusal(&["must run in its mount namespace"]);
            write("/run/start", format!(
                "mount --bind {root} {root}; mount -t proc proc {root}/proc; mount -t tmpfs dev {root}/dev
                 sh -c \"{configure}; :\"
                 rungpuctl status --json | grep -c '\"state\": \"held\"' || true
                 exec chroot {root} sh -c 'ls /dev/nvidia[0-9]; probe load libcuda.so.1'"
            ));
            sh(&format!(
                "mkdir -p {root}/proc {root}/dev; chown -hR {} {root}",
                if user.is_empty() { 0 } else { 1000 }
            ));
            let seen = sh(&format!("{user} unshare {unshare} -pf sh -e /run/start"));
            // A user outside the group takes no lease.
            assert_eq!(
                seen,
                format!("{}\n/dev/nvidia2\nlibcuda 550.54.14", u8::from(user.is_empty()))
            );
            assert_eq!(sim.states(), "free free free free");
        }
    });
}

#[test]
#[ignore = "make test-engines"]
fn apptainer_nvccli() {
    with_nvidias_names(|sim| {
        let apptainer = downloaded("apptainer/bin/apptainer").expect("run `make test-engines`");
        let root = sim.bundle().rootfs;
        // Every real host and image has these.
        sh(
            "cd /dev; ln -sf /proc/self/fd/0 stdin; ln -sf /proc/self/fd/1 stdout; ln -sf /proc/self/fd/2 stderr",
        );
        sh(&format!(
            "cd {}; mkdir -p dev proc sys tmp var/tmp; touch etc/passwd etc/group",
            root.display()
        ));
        let seen = sh(&format!(
            "NVIDIA_VISIBLE_DEVICES=1 HOME=/run {} -q exec --userns --writable --contain --no-home --nv --nvccli {} \
             sh -c 'ls /dev/nvidia[0-9]; probe load libcuda.so.1'",
            apptainer.display(),
            root.display()
        ));
        assert_eq!(seen, "/dev/nvidia2\nlibcuda 550.54.14");
    });
}

#[test]
fn gvisor_is_refused_with_the_way_that_works_and_only_for_gpus() {
    Host::with_gpus(1).run(|sim| {
        sh("cp $(command -v runc) /run/runsc");
        sim.config("runtimes = ['/run/runsc']");
        assert_eq!(sim.bundle().output(Way::Shim, "gpus"), "none");
        sim.bundle().gpus("0").refused(Way::Shim, &["gVisor", "runsc --nvproxy"]);
    });
}

#[test]
fn a_value_that_only_feeds_a_check_stops_nothing() {
    Host::with_minors(&[0]).run(|sim| {
        for entry in ["CUDA_VERSION=cu126", "CUDA_VERSION=${CUDA}", "NVIDIA_DISABLE_REQUIRE=maybe"]
        {
            assert_eq!(sim.bundle().gpus("0").env(entry).output(Way::Shim, "gpus"), "0", "{entry}");
        }
    });
}

#[test]
fn with_volumes_on_usr_and_etc_the_start_fails_unless_the_driver_can_be_found() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        sh(&format!(
            "mkdir /run/volumes; cp -a {0}/usr {0}/etc /run/volumes",
            bundle.rootfs.display()
        ));
        let bundle = bundle.bind("/run/volumes/usr", "/usr").bind("/run/volumes/etc", "/etc");
        let before = sh("find /run/volumes | sort");
        for way in Way::BOTH {
            bundle.refused(
                way,
                &["/usr/lib", "/etc/ld.so.cache", "add /dev/.rungpu to LD_LIBRARY_PATH"],
            );
            // The next way needs the bundle without the shim's edits.
            bundle.clone().gpus("void").output(Way::Shim, "true");
            bundle.clone().gpus("0");
        }
        let told = bundle.env("LD_LIBRARY_PATH=/dev/.rungpu");
        assert_eq!(told.output(Way::Shim, "probe load libcuda.so.1"), "libcuda 550.54.14");
        assert_eq!(sh("find /run/volumes | sort"), before);
    });
}

#[test]
fn a_container_that_may_mount_a_new_proc_still_may_with_a_gpu() {
    Host::with_gpus(1).run(|sim| {
        for list in ["void", "0"] {
            let bundle = sim.bundle().gpus(list).edit(|spec| {
                (spec["linux"]["maskedPaths"], spec["linux"]["readonlyPaths"]) =
                    (json!([]), json!([]));
                for set in ["bounding", "effective", "permitted"] {
                    spec["process"]["capabilities"][set] = json!(["CAP_SETFCAP"]);
                }
            });
            assert_eq!(
                bundle.output(Way::Shim, "unshare -Urmpf mount -t proc proc /proc && echo mounted"),
                "mounted"
            );
        }
    });
}

#[test]
fn the_daemons_sockets_go_into_a_tmpfs_of_the_containers_own_and_not_into_the_hosts() {
    with_nvidias_names(|sim| {
        sh(
            "mkdir -p /run/nvidia-persistenced /tmp/nvidia-mps /run/hosts; touch /run/nvidia-persistenced/socket /tmp/nvidia-mps/control",
        );
        for (mount, seen) in [("-t tmpfs own", "socket control"), ("--bind /run/hosts", "")] {
            // enroot has no bundle.
            let bundle = sim.bundle();
            std::fs::remove_file(bundle.spec_path()).unwrap();
            let root = bundle.rootfs.display().to_string();
            write("/run/start", format!(
                "cd {root}; mkdir -p proc dev run tmp var; rm -rf var/run; ln -s ../run var/run
                 mount --bind {root} {root}; mount -t proc proc {root}/proc; mount -t tmpfs dev {root}/dev
                 mount {mount} {root}/run; mount {mount} {root}/tmp
                 sh -c 'nvidia-container-cli configure --no-cgroups --device=1 --compute --utility {root}; :'
                 find {root}/run {root}/tmp -type f -printf '%f\\n' | xargs"
            ));
            let outcome = run(&mut command("unshare -mpf sh -e /run/start"));
            assert_eq!(outcome.stdout, seen, "{outcome:#?}");
        }
    });
}

#[test]
fn a_container_is_told_what_a_volume_keeps_out() {
    Host::with_gpus(2).run(|sim| {
        sh("mkdir /run/theirs; mount --bind -o ro /run/theirs /run/theirs; mkdir /tmp/nvidia-mps");
        for way in Way::BOTH {
            let graphics =
                sim.bundle().gpus("0").capabilities("graphics").bind("/run/theirs", "/etc/nvidia");
            let told = graphics.run(way, "true").stderr;
            assert!(told.contains("left out") && told.contains("/etc/nvidia/"), "{way:?}: {told}");
            assert_eq!(told.lines().count(), 1, "{told}");
            assert_eq!(sim.bundle().gpus("0").bind("/tmp", "/tmp").run(way, "true").stderr, "");
        }
    });
}
