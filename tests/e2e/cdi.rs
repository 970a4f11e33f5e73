//! CDI beyond our own spec: other specs' edits, NVIDIA's ways of naming devices, and counts.

use serde_json::{Value, json};

use crate::nvidia::with_nvidias_names;
use crate::sim::{Cgroups, Host, Way, command, majors, run, sh, write};
use crate::ways::with_cdi;

const NVIDIAS: &str = "/etc/nvidia-container-runtime/config.toml";
const LAB_KIND: &str = "[policy]\ncdi-kinds = ['lab.example/gpu']";

/// A spec of the kind `lab.example/gpu`, whose device `big` is the GPU with minor 1.
fn write_spec(edits: Value) {
    let device =
        json!({"name": "big", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia1"}]}});
    let spec = json!({"cdiVersion": "0.7.0", "kind": "lab.example/gpu", "devices": [device], "containerEdits": edits});
    write("/etc/cdi/lab.json", spec.to_string());
}

#[test]
fn another_specs_mounts_variables_groups_and_nodes_are_applied() {
    Host::with_minors(&[0, 1]).run(|sim| {
        write("/run/models/weights", "42");
        write_spec(json!({
            "env": ["LAB=1", "NVIDIA_VISIBLE_DEVICES=void"],
            "additionalGids": [4242],
            "deviceNodes": [{"path": "/dev/camera", "hostPath": "/dev/zero"}],
            "mounts": [{"hostPath": "/run/models", "containerPath": "/models", "options": ["ro", "bind"]}],
        }));
        // An image sets its own variables, and must not get a spec's directories and hooks by that.
        sim.bundle().gpus("lab.example/gpu=big").refused(Way::Shim, &["cdi-kinds"]);
        sim.config(LAB_KIND);
        let script = "echo $(gpus; cat /models/weights; echo; ls /dev/camera; touch /models/x 2>&- || echo ro; echo ${LAB-unset}; id -G)";
        let bundle = sim.bundle().gpus("lab.example/gpu=big");
        for _ in 0..2 {
            assert_eq!(bundle.output(Way::Shim, script), "1 42 /dev/camera ro 1 0 4242");
        }
        assert_eq!(bundle.gpus("0").output(Way::Shim, "echo $(ls /models; echo ${LAB-unset}; id -G)"), "unset 0");

        let by_hand = sim.bundle().gpus("lab.example/gpu=big").create(Way::ByHand, script).unwrap();
        assert!(by_hand.hook_by_hand().stderr.contains("sets variables or groups"));
        assert_eq!(sim.bundle().gpus("lab.example/gpu=big").output(Way::Hook, script), "1 42 /dev/camera ro unset 0");

        sh("rm -r /run/models");
        sim.bundle().gpus("lab.example/gpu=big").refused(Way::Shim, &["mounts /run/models"]);
        sim.config("[policy]\naccept-cdi-names = false");
        sim.bundle().gpus("lab.example/gpu=big").refused(Way::Shim, &["accept-cdi-names"]);
        assert_eq!(sim.bundle().gpus("runtime.nvidia.com/gpu=0").output(Way::Shim, "gpus"), "0");
    });
}

#[test]
fn a_foreign_hook_is_left_to_the_runtime_without_the_images_variables() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sim.config(LAB_KIND);
        let args = ["sh", "-c", "env >>/run/hook-saw"];
        write_spec(
            json!({"hooks": [{"hookName": "createContainer", "path": "/bin/sh", "args": args}]}),
        );
        let bundle = || sim.bundle().gpus("lab.example/gpu=big").env("FROM_IMAGE=1");
        bundle().refused(Way::Hook, &["has the runtime run /bin/sh", "use rungpu as the runtime"]);
        sh("test ! -e /run/hook-saw");
        assert_eq!(bundle().output(Way::Shim, "gpus"), "1");
        assert_eq!(sh("grep -c ^PATH= /run/hook-saw; ! grep FROM_IMAGE /run/hook-saw"), "1");
    });
}

#[test]
fn nvidias_prefixes_default_kind_and_built_in_names() {
    Host::with_minors(&[0, 1, 2]).run(|sim| {
        write_spec(json!({}));
        sh("mkdir /run/specs; mv /etc/cdi/lab.json /run/specs");
        let config = |mode: &str| write(NVIDIAS, format!(
            "accept-nvidia-visible-devices-as-volume-mounts = true\n[nvidia-container-runtime]\nmode = '{mode}'\n\
             [nvidia-container-runtime.modes.cdi]\nannotation-prefixes = ['nvidia.cdi.k8s.io/']\n\
             default-kind = 'lab.example/gpu'\nspec-dirs = ['/run/specs']"
        ));
        config("cdi");
        let annotated = |name: &str| sim.bundle().gpus("all").edit(|spec| spec["annotations"] = json!({"nvidia.cdi.k8s.io/x": name}));
        let mounted = |name: &str| sim.bundle().gpus("all").bind("/dev/null", &format!("/var/run/nvidia-container-devices/{name}"));
        for (bundle, expected) in [
            (annotated("lab.example/gpu=big"), "1"),
            (annotated("runtime.nvidia.com/gpu=2"), "2"),
            (mounted("cdi/runtime.nvidia.com/gpu/2"), "2"),
            (mounted("cdi/lab.example/gpu=big"), "1"),
            (mounted("big"), "1"),
            (sim.bundle().gpus("big,runtime.nvidia.com/gpu=0"), "0,1"),
        ] {
            assert_eq!(bundle.output(Way::Shim, "gpus"), expected);
        }
        sim.bundle().gpus("all").refused(Way::Shim, &["\"lab.example/gpu=all\" is in no spec in /run/specs"]);
        config("auto");
        assert_eq!(sim.bundle().gpus("all").output(Way::Shim, "gpus"), "0,1,2");
        sh("ln -s rungpu /usr/local/bin/nvidia-container-runtime.cdi");
        let by_cdi_name = sim.bundle().gpus("all").runtime("nvidia-container-runtime.cdi");
        by_cdi_name.refused(Way::Plain, &["default-kind", "set that too"]);
        config("cid");
        sim.bundle().gpus("all").refused(Way::Shim, &["line 3: mode", "\"cid\""]);
        write(NVIDIAS, "[nvidia-container-runtime]\nmode = 'cdi'");
        assert_eq!(sim.bundle().gpus("2").output(Way::Shim, "gpus"), "2");
    });
}

#[test]
fn a_count_chooses_among_the_gpus_that_cdi_gave_and_the_others_are_taken_away() {
    for cgroups in [Cgroups::V1, Cgroups::V2, Cgroups::Systemd] {
        Host::with_minors(&[0, 1, 2, 3]).cgroups(cgroups).run(|sim| {
            let is_systemd = matches!(cgroups, Cgroups::Systemd);
            let runc = if is_systemd { "runc --systemd-cgroup" } else { "runc" };
            write("/run/runtime", format!("#!/bin/sh\nexec {runc} \"$@\"\n"));
            sh("chmod 755 /run/runtime; rungpuctl warm");
            sim.config("runtimes = ['/run/runtime']");
            let _first = sim.bundle().gpus("1").runtime("runc").sleeper(Way::Hook);
            for way in [Way::Shim, Way::Plain] {
                let bundle = with_cdi(sim.bundle(), &[1, 2, 3]).count(1).runtime("/run/runtime");
                let scope = format!("system.slice:test:{}", bundle.id);
                let bundle = bundle.edit(|spec| {
                    spec["linux"]["cgroupsPath"] =
                        if is_systemd { scope } else { String::new() }.into()
                });
                let container = bundle.sleeper(way);
                if is_systemd {
                    sh("systemctl daemon-reload");
                }
                assert_eq!(
                    container.exec("gpus; ls /dev/nvidia[0-9]"),
                    "2\n/dev/nvidia2",
                    "{way:?}"
                );
                assert_eq!(sim.states(), "free held held free");
                drop(container);
                assert_eq!(bundle.env("RUNGPU_COUNT=").output(way, "gpus"), "1,2,3");
            }
            let wildcard =
                json!({"allow": true, "type": "c", "major": majors::NVIDIA, "access": "rwm"});
            let open = with_cdi(sim.bundle(), &[2, 3])
                .count(1)
                .push(&["linux", "resources", "devices"], wildcard);
            open.refused(Way::Plain, &["RUNGPU_COUNT cannot be honoured"]);
        });
    }
}

#[test]
fn a_rootless_count_under_cdi_loses_the_other_nodes() {
    Host::with_minors(&[0, 1]).run(|sim| {
        sh("rungpuctl warm; chmod 1777 /run/rungpu/leases");
        for way in [Way::Shim, Way::Plain] {
            let bundle = with_cdi(sim.bundle(), &[])
                .count(1)
                .bind("/dev/nvidia0", "/dev/nvidia0")
                .bind("/dev/nvidia1", "/dev/nvidia1");
            let bundle = bundle.rootless(1000, 0);
            let seen = bundle
                .output(way, "for node in /dev/nvidia[0-9]; do [ ! -c $node ] || echo $node; done");
            assert_eq!(seen, "/dev/nvidia0", "{way:?}");
        }
    });
}

#[test]
fn a_name_that_two_specs_would_define_is_refused_and_found() {
    with_nvidias_names(|sim| {
        sh(
            "nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml; rungpuctl cdi --output /var/run/cdi/rungpu.json",
        );
        run(&mut command("rungpuctl cdi --output /etc/cdi/rungpu.json"))
            .refusal(&["nvidia.com/gpu=0", "--output /etc/cdi/nvidia.yaml"]);
        sh(
            "test ! -e /etc/cdi/rungpu.json; rungpuctl doctor; mv /var/run/cdi/rungpu.json /etc/cdi",
        );
        assert!(
            sh("! rungpuctl doctor")
                .contains("/etc/cdi/nvidia.yaml and /etc/cdi/rungpu.json both define")
        );
        sim.bundle().gpus("nvidia.com/gpu=0").refused(Way::Shim, &["both define"]);
    });
}

#[test]
fn the_flags_of_cdi_generate_do_their_jobs() {
    with_nvidias_names(|sim| {
        let names = |flags: &str| {
            sh(&format!(
                "nvidia-ctk cdi generate {flags} --output /etc/cdi/x.yaml; rungpuctl warm; echo $(nvidia-ctk cdi list --spec-dir /etc/cdi)"
            ))
        };
        assert_eq!(
            names("--device-name-strategy=type-index --device-id=0,1 --no-all-device"),
            "nvidia.com/gpu=gpu0 nvidia.com/gpu=gpu1"
        );
        assert_eq!(
            names("--mode=management --vendor=management.nvidia.com --disable-hook=all"),
            "management.nvidia.com/gpu=all"
        );
        assert_eq!(
            sim.bundle().gpus("management.nvidia.com/gpu=all").output(Way::Shim, "gpus"),
            "0,1,2,3"
        );
        sh(&format!("mknod /dev/gdrdrv c {} 0", majors::OTHER));
        assert_eq!(names("--mode=gdrcopy --class=gdrcopy"), "nvidia.com/gdrcopy=all");

        let libdir = crate::sim::LIBDIR;
        sh(&format!("rm -r /var/run/cdi; mkdir -p /run/driver/lib; mv {libdir}/libnvidia-ml* {libdir}/libcuda.* /run/driver/lib
            nvidia-ctk cdi generate --driver-root=/run/driver --output /etc/cdi/x.yaml"
        ));
        let script = "gpus; probe load libcuda.so.1";
        assert_eq!(
            sim.bundle().gpus("nvidia.com/gpu=0").output(Way::Shim, script),
            "3\nlibcuda 550.54.14"
        );
        let applied = with_cdi(sim.bundle(), &[3]).edit(|spec| {
            spec["hooks"]["createRuntime"][0]["args"]
                .as_array_mut()
                .unwrap()
                .push("--driver-root=/run/driver".into());
        });
        assert_eq!(applied.output(Way::Shim, script), "3\nlibcuda 550.54.14");
        let moved =
            sh("nvidia-ctk cdi transform root --from /run/driver --to /opt </etc/cdi/x.yaml");
        assert!(
            moved.contains("\"--driver-root=/opt\"") && !moved.contains("/run/driver"),
            "{moved}"
        );
    });
}
