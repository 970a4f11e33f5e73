//! The makers' own programs, in a confined job and behind the fence.

use super::{amd_host, gpus_in, nvidia_host};
use crate::sim::emulated::BRANCHES;
use crate::sim::fence::{self, login};
use crate::sim::{Cgroups, Sim, command, run, sh};

/// The GPUs that each of the maker's programs shows ann, with these words before it.
fn seen(sim: &Sim, words: &str) -> String {
    let look =
        if sim.host.amd.is_empty() { super::look(sim) } else { "echo - $(rocminfo | grep Uuid)" };
    let outcome = run(command(&format!("{} {words} sh -c", login("ann"))).arg(look));
    gpus_in(sim, &outcome.success())
}

#[test]
#[ignore = "downloads the makers' programs: run `make test-driver`"]
fn a_job_that_hard_codes_gpu_0_gets_its_own_and_a_login_without_a_lease_none() {
    for host in BRANCHES.map(nvidia_host).into_iter().chain([amd_host()]) {
        host.cgroups(Cgroups::Systemd).run(|sim| {
            fence::install(sim);
            let each = |gpus: &str| match sim.host.amd.is_empty() {
                true => format!("{gpus} and {gpus}"),
                false => gpus.to_owned(),
            };
            let hard_coded = "env CUDA_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=0";
            assert_eq!(seen(sim, ""), each("0,1,2,3"));
            for config in ["", "[allocator]\nfence = true"] {
                sim.config(config);
                sh("rungpuctl warm");
                assert_eq!(
                    seen(sim, &format!("rungpuctl run --gpus device=2 {hard_coded}")),
                    each("2")
                );
                assert_eq!(seen(sim, "rungpuctl run --gpus 1,3"), each("1,3"));
                assert_eq!(seen(sim, "rungpuctl run --gpus 1,3 --numbers"), each("1,3"));
            }
            assert_eq!(seen(sim, ""), each("none"));
            let listed =
                sh(&format!("{} rungpuctl status --json | jq '.gpus | length'", login("ann")));
            assert_eq!(listed, "4");
        });
    }
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn cuda_counts_as_a_job_that_is_not_confined_does() {
    super::with_each_driver(|sim| {
        assert_eq!(gpus_in(sim, &sh("echo - $(rungpuctl run --gpus 1,2 cuda-gpus)")), "1,2");
    });
}
