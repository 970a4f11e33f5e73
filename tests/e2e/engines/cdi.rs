//! The specs that we write, and the names in those of others.

use serde_json::json;

use super::podman::on_podman;
use super::{CUDA, SEE, fails_with};
use crate::sim::engines::IMAGE;
use crate::sim::{Host, Libc, Sim, Way, downloaded, majors, sh, write};

/// A spec of the shape that NVIDIA's device plugin writes.
pub fn write_plugins_spec(sim: &Sim) {
    let device = |gpu: &crate::sim::Gpu| {
        format!(
            "- name: {}\n  containerEdits:\n    deviceNodes:\n    - path: /dev/nvidia{}\n",
            gpu.uuid, gpu.minor
        )
    };
    let library = format!("{}/libcuda.so.550.54.14", crate::sim::LIBDIR);
    let spec = format!(
        "---\ncdiVersion: 0.5.0\nkind: \
         k8s.device-plugin.nvidia.com/gpu\ndevices:\n{}containerEdits:
  env: [NVIDIA_VISIBLE_DEVICES=void]
  deviceNodes: [{{path: /dev/nvidiactl}}]
  mounts: [{{hostPath: {library}, containerPath: {library}, options: [ro, nosuid, nodev, bind]}}]
  hooks: [{{hookName: createContainer, path: /run/absent/nvidia-ctk, args: [nvidia-ctk, hook, \
         update-ldcache]}}]\n",
        sim.host.gpus.iter().map(device).collect::<String>()
    );
    write("/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.yaml", spec);
}

#[test]
fn podman_takes_our_spec_and_a_driver_upgrade_does_not_make_it_stale() {
    on_podman(|sim| {
        sh("rungpuctl cdi --output /etc/cdi/rungpu.json; rungpuctl register podman");
        let run = |device: &str| {
            format!(
                "run --rm --device nvidia.com/gpu={device} -e NVIDIA_REQUIRE_CUDA='cuda>=99' \
                 {IMAGE}"
            )
        };
        for runtime in ["runc", "crun", "rungpu"] {
            assert_eq!(
                sh(&format!("podman --runtime {runtime} {} {SEE}", run("0"))),
                format!("3 {CUDA}"),
                "{runtime}"
            );
        }
        assert_eq!(
            sh(&format!("podman {} probe load libGLX_nvidia.so.0", run(sim.uuid(1)))),
            "libGLX_nvidia 550.54.14"
        );

        sim.replace_driver_files("570.86.10");
        sim.change(|host| host.version = Some("570.86.10"));
        assert_eq!(sh(&format!("podman {} {SEE}", run("all"))), "0,1,2,3 libcuda 570.86.10");

        sh(&format!("podman run -d --name train --device nvidia.com/gpu=2 {IMAGE}"));
        assert_eq!(
            (sim.states(), sim.column("leases", "name")),
            ("free free held free".into(), "train".into())
        );
        let counting = format!(
            "podman --runtime runc run --rm --device nvidia.com/gpu=all -e RUNGPU_COUNT=1 {IMAGE}"
        );
        assert_eq!(sh(&format!("{counting} gpus")), "3");
    });
}

#[test]
fn podman_takes_the_static_spec_which_needs_no_hook() {
    on_podman(|sim| {
        sh("rungpuctl cdi --static --output /etc/cdi/rungpu.yaml; umount \
            /usr/local/bin/rungpu-hook");
        let script = "sh -c 'echo $(gpus; probe load libcuda.so.1 libGLX_nvidia.so.0)'";
        let expected = format!("2 {CUDA} libGLX_nvidia 550.54.14");
        assert_eq!(
            sh(&format!("podman run --rm --device nvidia.com/gpu=1 {IMAGE} {script}")),
            expected
        );
        for libc in
            [Some(Libc::Musl), downloaded("glibc-2.28").map(Libc::Sysroot)].into_iter().flatten()
        {
            let root = sim.bundle_with(libc).rootfs.display().to_string();
            assert_eq!(
                sh(&format!("podman run --rm --device nvidia.com/gpu=1 --rootfs {root} {script}")),
                expected
            );
        }
    });
}

#[test]
fn both_specs_fit_the_schema_of_the_cdi_project() {
    Host::with_gpus(2).gpu(1, |gpu| gpu.migs = Some(vec!["3g.40gb"])).run(|_| {
        let schema = sh(&format!(
            "find {} -path '*container-device-interface*' -name schema.json",
            downloaded("validators").unwrap().display()
        ));
        let validate = format!(
            "/usr/bin/python3 -W ignore -m jsonschema --base-uri file://{schema} -i \
             /run/spec.json {schema}"
        );
        for flags in ["", "--static"] {
            sh(&format!("rungpuctl cdi {flags} >/run/spec.json; {validate}"));
        }
        fails_with(
            &format!("sed -i s/path/place/ /run/spec.json; {validate}"),
            "'path' is a required",
        );
    });
}

#[test]
fn the_shim_and_the_hook_resolve_names_through_the_hosts_specs() {
    Host::with_minors(&[2, 1, 0]).gpu(2, |gpu| gpu.migs = Some(vec!["3g.40gb", "1g.10gb"])).run(
        |sim| {
            write_plugins_spec(sim);
            write("/etc/cdi/other.yaml", "kind: [broken");
            let by_plugin = format!("k8s.device-plugin.nvidia.com/gpu={}", sim.uuid(1));
            sim.bundle().gpus("nvidia.com/gpu=0").refused(
                Way::Shim,
                &["\"nvidia.com/gpu=0\" is in no spec", "other.yaml cannot be read"],
            );
            sim.bundle().gpus("amd.com/gpu=0").refused(Way::Shim, &["another vendor"]);
            sh("rungpuctl cdi --output /etc/cdi/rungpu.json");

            let script =
                "gpus; probe load libnvcuvid.so.1; ls /dev/nvidia-caps 2>/dev/null | wc -l";
            let annotated = |list: &str| {
                sim.bundle()
                    .gpus("void")
                    .edit(|spec| spec["annotations"] = json!({"cdi.k8s.io/x_1": list}))
            };
            for way in Way::BOTH {
                for (bundle, minors, capabilities) in [
                    (sim.bundle().gpus("nvidia.com/gpu=0"), "2", 0),
                    (sim.bundle().gpus(&format!("runtime.nvidia.com/gpu=0,{by_plugin}")), "1,2", 0),
                    (sim.bundle().gpus("nvidia.com/gpu=2:1"), "0", 2),
                    (annotated(&format!("example.com/nic=0,{by_plugin}")), "1", 0),
                ] {
                    assert_eq!(
                        bundle.output(way, script),
                        format!("{minors}\nlibnvcuvid 550.54.14\n{capabilities}")
                    );
                }
                let node = json!({
                    "path": "/dev/nvidia2", "type": "c", "major": majors::NVIDIA, "minor": 2,
                });
                let with_its_own_node =
                    annotated("example.com/nic=0").gpus("0").push(&["linux", "devices"], node);
                assert_eq!(with_its_own_node.output(way, "probe load libcuda.so.1"), CUDA);
                assert_eq!(annotated("example.com/nic=0").output(way, "gpus"), "none");
            }
            sim.config("[policy]\naccept-env-when-unprivileged = false");
            assert_eq!(
                annotated(&by_plugin).output(Way::Shim, "gpus"),
                "none",
                "outside Kubernetes it may be the image's"
            );
        },
    );
}
