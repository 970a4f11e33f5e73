//! The makers' programs notice a container that was set up wrongly. Otherwise their seeing the
//! right GPUs would prove nothing.

use serde_json::json;

use super::{amd_host, gpus_in, look, with_each_driver};
use crate::sim::{Bundle, Sim, Way, majors};

/// Runs `script` on the host once rungpu's hook has done its work, in the container's root.
fn sabotaged(bundle: Bundle, script: &str) -> Bundle {
    let pid = r#"$(sed 's/.*"pid":\([0-9]*\).*/\1/')"#;
    let line = format!("nsenter --mount --target {pid} sh -ec \"cd $PWD/rootfs; {script}\"");
    bundle.push(&["hooks", "createRuntime"], json!({"path": "/bin/sh", "args": ["sh", "-c", line]}))
}

fn allowing(bundle: Bundle, major: u32, minor: u32) -> Bundle {
    let rule = json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"});
    bundle.push(&["linux", "resources", "devices"], rule)
}

fn seen(sim: &Sim, bundle: &Bundle) -> String {
    gpus_in(sim, &bundle.output(Way::Shim, look(sim)))
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_fail_when_a_library_is_left_out() {
    with_each_driver(|sim| {
        let without = |library: &str| {
            let script = format!("find usr -name '{library}.so.*.*' -type f | xargs umount");
            seen(sim, &sabotaged(sim.bundle().gpus("1"), &script))
        };
        assert_eq!(without("libnvidia-ml"), "none and 1");
        assert_eq!(without("libcuda"), "1 and none");
    });
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_notice_a_wrong_node() {
    with_each_driver(|sim| {
        // GPU 1 has the minor 3. The minor 1 is that of GPU 2.
        let by_index = format!("rm dev/nvidia3; mknod dev/nvidia1 c {} 1", majors::NVIDIA);
        let denied = sabotaged(sim.bundle().gpus("1"), &by_index);
        assert_eq!(seen(sim, &denied), "none and none");
        assert_eq!(seen(sim, &allowing(denied, majors::NVIDIA, 1)), "2 and 2");

        let no_uvm = sabotaged(sim.bundle().gpus("1"), "rm dev/nvidia-uvm");
        let as_user = no_uvm.edit(|spec| spec["process"]["user"]["uid"] = 1234.into());
        assert_eq!(seen(sim, &as_user), "1 and none");
    });
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_notices_a_wrong_node() {
    amd_host().run(|sim| {
        let rocminfo_sees = |bundle| seen(sim, &bundle).split(' ').next().unwrap().to_owned();
        // GPU 1 has the render minor 131. The minor 129 is that of GPU 2.
        let by_index =
            format!("rm dev/dri/renderD131; mknod dev/dri/renderD129 c {} 129", majors::DRM);
        let denied = sabotaged(sim.bundle().amd("1"), &by_index);
        assert_eq!(rocminfo_sees(denied.clone()), "none");
        assert_eq!(rocminfo_sees(allowing(denied, majors::DRM, 129)), "2");
        assert_eq!(rocminfo_sees(sabotaged(sim.bundle().amd("1"), "rm dev/kfd")), "none");
    });
}
