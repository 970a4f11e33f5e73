//! WSL2, where all GPUs are behind `/dev/dxg`.

use serde_json::{Value, json};

use crate::sim::platforms::{self, WSL_LIB, WSL_STORE};
use crate::sim::{Cgroups, Host, Libc, Library, Way, command, run, sh};

/// Whether the cgroup lets the container through to the GPUs, even by a node of its own making.
const DXG: &str = "mknod /dev/mine c 125 63; probe open /dev/mine";
const WARNING: &str = "cannot keep GPUs apart";

fn json(line: &str) -> Value {
    serde_json::from_str(&sh(line)).unwrap()
}

#[test]
fn a_container_gets_the_node_the_libraries_and_the_store_by_every_way_in() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::without_driver().cgroups(cgroups).run(|sim| {
            platforms::wsl(1);
            let script = format!(
                "probe open /dev/dxg /dev/nvidiactl; probe load libcuda.so.1 libcuda.so
                 nvidia-smi -L | grep -c 4090; cat {WSL_STORE}/nvcubins.bin; echo
                 touch {WSL_STORE}/new 2>/dev/null || ls /usr/lib/wsl/drivers | wc -l"
            );
            for way in Way::ALL {
                let seen = sim.bundle().gpus("all").output(way, &script);
                assert_eq!(seen, "allowed\nmissing\nlibcuda of WSL\nlibcuda of WSL\n1\nkernels\n2");
            }
            let musl = sim.bundle_with(Libc::Musl).gpus("0");
            assert_eq!(musl.output(Way::Shim, "probe load libcuda.so.1"), "libcuda of WSL");
            let none = sim.bundle().gpus("none");
            let script = format!("{DXG}; probe load libcuda.so.1");
            assert_eq!(none.output(Way::Shim, &script), "denied\nlibcuda of WSL");
            assert_eq!(sim.nvml_loads(), 1);
        });
    }
}

#[test]
fn capabilities_and_requirements_count_and_the_images_own_driver_does_not() {
    Host::without_driver().run(|sim| {
        platforms::wsl(1);
        let video = "probe load libnvcuvid.so.1 2>/dev/null";
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, video), "unloadable");
        let bundle = sim.bundle().gpus("0").capabilities("video");
        assert_eq!(bundle.output(Way::Shim, video), "libnvcuvid");
        let too_new = sim.bundle().gpus("0").env("NVIDIA_REQUIRE_CUDA=cuda>=13.0");
        too_new.refused(Way::Shim, &["driver 560.94 sets the limit at CUDA 12.6"]);

        // These are for Linux's module, whatever they say of themselves.
        let bundle = sim.bundle().gpus("0");
        let note = Some(r#"{"Driver": [560], "Device": [5]}"#.into());
        Library { note, ..Library::new("libcuda.so.1", "compat") }
            .install(bundle.path("/usr/local/cuda/compat/libcuda.so.580.65.06"));
        bundle.link("/usr/local/cuda/compat/libcuda.so.1", "libcuda.so.580.65.06");
        assert_eq!(bundle.output(Way::Shim, "probe load libcuda.so.1"), "libcuda of WSL");
    });
}

#[test]
fn a_count_and_a_list_book_gpus_and_say_that_they_do_not_isolate() {
    Host::without_driver().run(|sim| {
        let gpus = platforms::wsl(2);
        let first = sim.bundle().count(1).sleeper(Way::Shim);
        let second = sim.bundle().count(1).sleeper(Way::Shim);
        for (container, gpu) in [&first, &second].into_iter().zip(&gpus) {
            assert_eq!(container.exec("echo $RUNGPU_ASSIGNED"), gpu.uuid);
            assert_eq!(container.exec("nvidia-smi -L | grep -c 4090"), "2");
        }
        assert_eq!(sim.states(), "held held");
        sim.bundle().count(1).env("RUNGPU_WAIT=0").refused(Way::Shim, &["0 free"]);
        drop((first, second));

        for way in Way::BOTH {
            let one = sim.bundle().gpus("1").run(way, DXG);
            assert_eq!(one.stdout, "allowed");
            // runc shows what a hook says only if it fails.
            assert_eq!(one.stderr.matches(WARNING).count(), usize::from(way == Way::Shim));
        }
        assert!(!sim.bundle().gpus("all").run(Way::Shim, "true").stderr.contains(WARNING));
        sim.bundle().gpus("2").refused(Way::Shim, &["this host has GPUs 0-1"]);
        let held = sim.bundle().gpus(&gpus[1].uuid).sleeper(Way::Hook);
        assert_eq!((sim.states(), held.exec(DXG)), ("free held".into(), "allowed".into()));
    });
}

#[test]
fn doctor_list_explain_and_selftest_describe_it() {
    Host::without_driver().run(|_| {
        let gpus = platforms::wsl(2);
        let doctor = sh("rungpuctl doctor");
        assert!(doctor.contains("WSL2") && doctor.contains(WARNING), "{doctor}");
        assert!(!doctor.contains("modprobe"), "{doctor}");

        let list = json("rungpuctl list --json");
        assert_eq!((&list["driver_version"], &list["isolated"]), (&json!("560.94"), &json!(false)));
        let second = &list["gpus"][1];
        assert_eq!((&second["device"], &second["minor"]), (&json!("/dev/dxg"), &Value::Null));
        assert_eq!(second["uuid"], gpus[1].uuid);
        assert!(sh("rungpuctl list").contains(WARNING));

        let explained = sh("rungpuctl explain -e RUNGPU_COUNT=1 2>&1");
        for part in ["/dev/dxg", WSL_STORE, "libdxcore.so", "/usr/bin/nvidia-smi", WARNING] {
            assert!(explained.contains(part), "no {part} in {explained}");
        }
        assert!(!explained.contains("/dev/nvidia") && !explained.contains("/proc"), "{explained}");

        for name in ["libcuda.so", "libcuda.so.1", "libcuda.so.1.1"] {
            platforms::install_cuda(&format!("{WSL_LIB}/{name}"), "/dev/dxg");
        }
        let steps = json("rungpuctl selftest --json")["steps"].as_array().unwrap().clone();
        let not_ok = steps.iter().filter(|step| step["state"] != "ok").map(|step| &step["name"]);
        assert_eq!(Vec::from_iter(not_ok), ["shim isolation", "hook isolation"], "{steps:#?}");
    });
}

#[test]
fn a_cdi_name_holds_every_gpu_that_its_node_reaches() {
    Host::without_driver().run(|sim| {
        platforms::wsl(2);
        sh("mkdir /etc/cdi; rungpuctl cdi --output /etc/cdi/rungpu.json; rungpuctl doctor");
        let container = sim.bundle().gpus("nvidia.com/gpu=0").sleeper(Way::Shim);
        assert_eq!((sim.states(), container.exec(DXG)), ("held held".into(), "allowed".into()));
    });
}

#[test]
fn the_users_own_mount_of_the_driver_is_no_obstacle() {
    Host::without_driver().run(|sim| {
        platforms::wsl(1);
        // Guides for programs with windows tell users to do this.
        let bundle = sim.bundle().gpus("all").bind("/usr/lib/wsl", "/usr/lib/wsl");
        let outcome = bundle.run(Way::Shim, "probe load libcuda.so.1");
        assert_eq!(outcome.success(), "libcuda of WSL");
    });
}

#[test]
fn a_host_that_lacks_a_part_uses_the_store_or_is_told_what_to_do_in_windows() {
    Host::without_driver().run(|sim| {
        platforms::wsl(1);
        let bundle = sim.bundle().gpus("all");
        assert_eq!(bundle.output(Way::Shim, "probe load libcuda.so.1"), "libcuda of WSL");
        sh(&format!("rm {WSL_LIB}/libcuda* {WSL_LIB}/*nvidia*"));
        let seen = bundle.output(Way::Shim, "probe load libcuda.so.1; nvidia-smi >/dev/null");
        assert_eq!(seen, "libcuda 560.94");

        for (damage, said) in [
            ("rm -r /usr/lib/wsl/drivers/nv_*", "/usr/lib/wsl/drivers has no NVIDIA driver"),
            ("rm /dev/dxg", "has no /dev/dxg"),
        ] {
            sh(damage);
            bundle.refused(Way::Shim, &[said, "in Windows, not in Linux"]);
            let doctor = run(&mut command("rungpuctl doctor"));
            let advises = doctor.stdout.contains(said) && doctor.stdout.contains("wsl.exe");
            assert!(!doctor.ok && advises && !doctor.stdout.contains("modprobe"), "{doctor:?}");
        }
    });
}
