//! Podman, with rungpu as its runtime and as a hook.

use super::{CUDA, NO_SUCH_GPU, SEE, fails_with};
use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Host, Sim, sh, write};

pub fn on_podman(part: impl FnOnce(&mut Sim)) {
    Host::with_minors(&[3, 2, 1, 0]).cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        engines::configure_podman();
        part(sim);
    });
}

#[test]
fn as_a_runtime_it_stands_in_for_crun() {
    on_podman(|sim| {
        sh("rungpuctl register podman");
        let run = "podman --runtime rungpu run";
        fails_with(&format!("{run} --rm -e NVIDIA_VISIBLE_DEVICES=9 {IMAGE}"), NO_SUCH_GPU);
        sh(&format!("{run} -d --name train -e RUNGPU_COUNT=1 {IMAGE}"));
        assert_eq!(sh(&format!("podman exec train {SEE}")), format!("3 {CUDA}"));
        assert_eq!(sim.column("leases", "name"), "train");
        assert_eq!(sh("crun list -q | wc -l; runc list -q | wc -l"), "1\n0");
        sh("podman restart -t 0 train");
        assert_eq!(sh("podman exec train gpus"), "3");
        sh("podman rm -f -t 0 train; rungpuctl register podman --default");
        assert_eq!(sh(&format!("podman run --rm {IMAGE} gpus")), "0,1,2,3");
        sh("rungpuctl unregister podman");
        assert_eq!(sh(&format!("podman run --rm {IMAGE} gpus")), "none");
    });
}

#[test]
fn the_shipped_hook_definition_works_alone_and_beside_the_shim() {
    on_podman(|sim| {
        write(
            "/usr/share/containers/oci/hooks.d/rungpu.json",
            include_str!("../../../hooks/rungpu.json"),
        );
        sh("rungpuctl register podman");
        for runtime in ["runc", "crun", "rungpu"] {
            let seen =
                sh(&format!("podman --runtime {runtime} run --rm -e RUNGPU_COUNT=2 {IMAGE} {SEE}"));
            assert_eq!(seen, format!("2,3 {CUDA}"), "{runtime}");
        }
        fails_with(
            &format!("podman --runtime runc run --rm -e NVIDIA_VISIBLE_DEVICES=9 {IMAGE}"),
            NO_SUCH_GPU,
        );
        sh(&format!("podman run -d --name train -e NVIDIA_VISIBLE_DEVICES=0 {IMAGE}"));
        assert_eq!(sim.column("leases", "name"), "train");
    });
}
