//! containerd, through `ctr`, through CRI, and under a kubelet.

use serde_json::json;

use super::cdi::write_plugins_spec;
use super::{CUDA, NO_SUCH_GPU, SEE, fails_with};
use crate::sim::cri::{self, Pod};
use crate::sim::engines::{self, Daemon, IMAGE};
use crate::sim::{Cgroups, Host, Sim, downloaded, sh, wait_until, write};

/// `with_cdi` takes a containerd that knows CDI, where the distribution's own does not.
fn on_containerd(with_cdi: bool, flags: &str, part: impl FnOnce(&mut Sim)) {
    Host::with_gpus(4).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        if with_cdi {
            engines::add_files_of("containerd");
        }
        engines::configure_containerd();
        sh(&format!("rungpuctl register containerd {flags}"));
        let _daemon = engines::containerd();
        part(sim);
    });
}

#[test]
fn ctr_runs_it_by_path() {
    on_containerd(false, "", |sim| {
        let run = "ctr -n k8s.io run --runc-binary /usr/local/bin/rungpu";
        assert_eq!(
            sh(&format!("{run} --rm --env RUNGPU_COUNT=2 {IMAGE} one {SEE}")),
            format!("0,1 {CUDA}")
        );
        fails_with(&format!("{run} --rm --env NVIDIA_VISIBLE_DEVICES=9 {IMAGE} two"), NO_SUCH_GPU);
        sh(&format!("{run} -d --null-io {IMAGE} train"));
        assert_eq!(sim.column("leases", "name"), "train");
    });
}

#[test]
fn a_handler_gives_gpus_to_containers_but_not_to_the_sandbox() {
    for with_cdi in [false, true] {
        on_containerd(with_cdi, "", |sim| {
            assert_eq!(Pod::start("plain", "").run("c", "gpus", cri::new()).unwrap(), "none");
            let pod = Pod::start("train", "rungpu");
            assert_eq!(sim.column("leases", "name"), "");
            assert_eq!(sh("grep -ls libcuda /proc/[0-9]*/mountinfo || true"), "");
            let asking = |list| cri::new().env("NVIDIA_VISIBLE_DEVICES", list);
            assert_eq!(pod.run("a", "gpus", asking("2")).unwrap(), "2");
            assert_eq!(sim.column("leases", "name"), "lab/train");
            let error = pod.run("b", "gpus", asking("9")).unwrap_err();
            assert!(error.contains(NO_SUCH_GPU), "{error}");
        });
    }
}

#[test]
fn each_strategy_of_the_device_plugin_works_and_time_slices_are_not_refused() {
    for with_cdi in [false, true] {
        on_containerd(with_cdi, "", |sim| try_each_strategy(sim, with_cdi));
    }
}

pub fn try_each_strategy(sim: &Sim, with_cdi: bool) {
    sim.config("[policy]\naccept-volume-mounts = true\n[allocator]\ndefault-hold = 'exclusive'");
    write_plugins_spec(sim);
    let (pod, uuid, listed) =
        (Pod::start("train", "rungpu"), sim.uuid(1), "/var/run/nvidia-container-devices");
    let name = format!("k8s.device-plugin.nvidia.com/gpu={uuid}");
    let visible = |list| cri::new().env("NVIDIA_VISIBLE_DEVICES", list);
    let mut strategies = vec![
        ("envvar", visible(uuid)),
        (
            "envvar-by-index-with-nodes",
            visible("1").device("/dev/nvidia1").device("/dev/nvidiactl"),
        ),
        ("volume-mounts", visible(listed).mount(&format!("{listed}/{uuid}"), "/dev/null")),
        ("cdi-annotations", cri::new().annotation("cdi.k8s.io/nvidia-device-plugin_1", &name)),
    ];
    strategies.extend(with_cdi.then(|| ("cdi-cri", cri::new().cdi_device(&name))));
    // All of them run at once on one GPU.
    for (strategy, request) in strategies {
        let seen = pod.run(strategy, "gpus; probe load libcuda.so.1", request);
        assert_eq!(seen, Ok(format!("1 {CUDA}")), "{strategy}");
    }
    assert_eq!(pod.run("agent", "gpus", cri::new()).unwrap(), "0,1,2,3");
    assert_eq!(sim.states(), "free held free free");
}

#[test]
#[ignore = "downloads the kubelet: run `make test-kubelet`"]
fn a_static_pod_under_the_kubelet() {
    on_containerd(true, "--default", |sim| {
        let container = json!({
            "name": "c", "image": IMAGE, "imagePullPolicy": "Never",
            "command": ["sh", "-c", "echo $(gpus; probe load libcuda.so.1); exec sleep 600"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": sim.uuid(3)}],
        });
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train", "namespace": "lab"},
            "spec": {"hostNetwork": true, "containers": [container]},
        });
        write("/run/sim/pods/train.json", pod.to_string());
        let settings = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "staticPodPath": "/run/sim/pods", "enableServer": false,
            "authentication": {"webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "evictionHard": {},
            "imageGCHighThresholdPercent": 100, "failSwapOn": false, "failCgroupV1": false,
            "makeIPTablesUtilChains": false, "oomScoreAdj": 0,
        });
        write("/run/sim/kubelet.json", settings.to_string());
        write("/dev/kmsg", "");
        let kubelet = downloaded("kubelet/bin/kubelet").expect("run `make test-kubelet`");
        let log = "ls /var/log/pods/*/c/0.log";
        let _kubelet = Daemon::start(
            &format!(
                "{} --hostname-override node --config /run/sim/kubelet.json",
                kubelet.display()
            ),
            log,
        );
        assert_eq!(cri::first_line(&sh(log)), format!("3 {CUDA}"));
        wait_until("it is the only holder", || sim.column("leases", "name") == "lab/train-node");
    });
}
