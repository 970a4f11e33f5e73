//! The calls and bundles of engines that no distribution packages yet, cut down to what matters.
//! Each was seen from the real program, whose version `docs/testing.md` gives.

use serde_json::json;

use super::CUDA;
use crate::sim::engines;
use crate::sim::{Bundle, Cgroups, Host, LIBDIR, VERSION, Way, link, majors, sh};

const SEE: &str = "echo $(gpus; probe load libcuda.so.1)";

/// What an engine adds to a bundle for the device nodes of a CDI spec.
fn with_nodes(bundle: Bundle, gpu: u32) -> Bundle {
    let nodes = [(format!("/dev/nvidia{gpu}"), gpu), ("/dev/nvidiactl".into(), 255)];
    nodes.into_iter().fold(bundle, |bundle, (path, minor)| {
        let major = majors::NVIDIA;
        let rule =
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"});
        let node =
            json!({"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666});
        bundle.push(&["linux", "devices"], node).push(&["linux", "resources", "devices"], rule)
    })
}

#[test]
fn crio_over_its_built_in_crun() {
    Host::with_gpus(4).cgroups(Cgroups::V1).run(|sim| {
        sh("rm -rf /etc/crio; rungpuctl register crio");
        let config: toml::Table = sh("cat /etc/crio/crio.conf.d/99-rungpu.conf").parse().unwrap();
        let [shim, root] = ["runtime_path", "runtime_root"]
            .map(|key| config["crio"]["runtime"]["runtimes"]["rungpu"][key].as_str().unwrap());
        // It reads both streams of `features` as one JSON document.
        let [ours, cruns] =
            [shim, "crun"].map(|program| sh(&format!("{program} features 2>&1 || true")));
        assert_eq!(ours.replace(shim, "crun").replace("/usr/bin/", ""), cruns);

        let bundle = sim.bundle().gpus(sim.uuid(2)).edit(|spec| {
            spec["annotations"] = json!({
                "io.container.manager": "cri-o", "io.kubernetes.cri-o.ContainerType": "container",
                "io.kubernetes.pod.name": "train", "io.kubernetes.pod.namespace": "lab",
            });
        });
        bundle.run_command(Way::Plain, "exec sleep 600");
        let dir = bundle.dir.display();
        sh(&format!(
            "{shim} --root={root} create --bundle {dir} --pid-file {dir}/pidfile c >{dir}/log 2>&1
             {shim} --root {root} state c; {shim} --root {root} start c"
        ));
        assert_eq!(sh(&format!("crun --root /run/crun exec c sh -c '{SEE}'")), format!("2 {CUDA}"));
        assert_eq!(sim.column("leases", "name"), "lab/train");
        sh(&format!("{shim} --root {root} kill c KILL; {shim} --root {root} delete --force c"));
        assert_eq!(sim.states(), "free free free free");
    });
}

/// It applies our CDI spec itself, and leaves the image's variable before the spec's.
#[test]
fn docker_29_with_gpus() {
    Host::with_gpus(4).run(|sim| {
        let spec: serde_json::Value = serde_json::from_str(&sh("rungpuctl cdi")).unwrap();
        let hook = &spec["containerEdits"]["hooks"][0];
        let entry = json!({"path": hook["path"], "args": hook["args"], "env": hook["env"]});
        for way in [Way::Plain, Way::Shim] {
            let bundle = with_nodes(sim.bundle(), 2)
                .push(&["process", "env"], "NVIDIA_VISIBLE_DEVICES=all".into())
                .push(&["process", "env"], "NVIDIA_VISIBLE_DEVICES=void".into())
                .push(&["hooks", hook["hookName"].as_str().unwrap()], entry.clone());
            let container = bundle.sleeper(way);
            assert_eq!(container.exec(SEE), format!("2 {CUDA}"));
            assert_eq!(sim.states(), "free free held free");
        }
    });
}

/// The bundle that an engine makes from the spec of NVIDIA's device plugin 0.20.
#[test]
fn the_device_plugins_spec_with_and_without_nvidia_ctk() {
    Host::with_gpus(4).run(|sim| {
        let library = format!("{LIBDIR}/libcuda.so.{VERSION}");
        let hooks = [
            format!("create-symlinks --link libcuda.so.{VERSION}::{LIBDIR}/libcuda.so.1"),
            format!("enable-cuda-compat --host-driver-version={VERSION}"),
            format!("update-ldcache --folder {LIBDIR} --folder {LIBDIR}/vdpau"),
            "disable-device-node-modification".into(),
            "update-application-profile".into(),
        ];
        let bundle = || {
            let start = with_nodes(sim.bundle(), 1).gpus("void").bind(&library, &library);
            hooks.iter().fold(start, |bundle, line| {
                let args =
                    Vec::from_iter(["nvidia-ctk", "hook"].into_iter().chain(line.split(' ')));
                let env = ["NVIDIA_CTK_DEBUG=false"];
                let hook = json!({"path": "/usr/bin/nvidia-ctk", "args": args, "env": env});
                bundle.push(&["hooks", "createContainer"], hook)
            })
        };
        sh("rm -f /usr/bin/nvidia-ctk");
        assert_eq!(bundle().output(Way::Shim, SEE), format!("1 {CUDA}"));
        engines::add_nvidias_names();
        link("/usr/bin/nvidia-ctk", "/usr/local/bin/rungpuctl");
        for way in [Way::Plain, Way::Shim] {
            assert_eq!(bundle().output(way, SEE), format!("1 {CUDA}"));
        }
    });
}
