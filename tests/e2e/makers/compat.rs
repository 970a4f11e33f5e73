//! A real libcuda for forward compatibility. Its note lists the branches 535, 570, 580, 590 and
//! 595, and the brands of the data centre and of workstations.

use super::{NVIDIA_RTX, gpus_in, nvidia_host};
use crate::sim::emulated::download;
use crate::sim::{Sim, Way, downloaded, sh};

const GEFORCE: u32 = 5;

/// The version of CUDA that starts in an image with that libcuda, and the GPUs that it sees.
fn cuda_in_a_newer_image(sim: &Sim) -> String {
    let [by_shim, by_hook] = Way::BOTH.map(|way| {
        let bundle = sim.bundle().gpus("1");
        let (source, dir) = (download("cuda-compat"), bundle.path("/usr/local/cuda"));
        let (source, dir) = (source.display(), dir.display());
        sh(&format!("mkdir -p {dir}; cp -a {source} {dir}/compat"));
        bundle.output(way, "cuda-gpus")
    });
    assert_eq!(by_shim, by_hook);
    let (version, uuids) = by_shim.split_once('\n').unwrap();
    format!("{version} on GPU {}", gpus_in(sim, uuids))
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn the_images_cuda_is_chosen_or_passed_over_as_its_note_says() {
    if downloaded("cuda-compat").is_none() {
        return;
    }
    for (branch, brand, expected) in [
        ("535", NVIDIA_RTX, "CUDA 13.2 on GPU 1"),
        ("535", GEFORCE, "CUDA 12.2 on GPU 1"),
        ("550", NVIDIA_RTX, "CUDA 12.4 on GPU 1"),
    ] {
        let host = nvidia_host(branch).gpu(1, |gpu| gpu.brand = brand);
        host.run(|sim| assert_eq!(cuda_in_a_newer_image(sim), expected));
    }
}
