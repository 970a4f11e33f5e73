//! `rungpuctl selftest` with the makers' real programs.

use super::{amd_host, with_each_driver};
use crate::selftest::Steps;
use crate::sim::emulated;

/// No GPU ever answers libcuda, which polls for ever while it makes a context.
#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn smi_and_cuda_pass_it_and_a_kernel_that_never_runs_is_tried_once() {
    with_each_driver(|sim| {
        emulated::reach_containers_without_an_image();
        let steps = Steps::run("");
        let limit = steps.message("host kernel").strip_prefix("the kernel did not finish within ");
        let seconds: u32 = limit.unwrap().split('s').next().unwrap().parse().unwrap();
        assert!(seconds < 60, "{seconds}");
        steps
            .expect("host kernel", "shim kernel, hook kernel")
            .says("shim kernel", "the driver did not answer on the host")
            .says("hook nvidia-smi", "it lists GPU 0 and no other");
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn rocminfo_passes_it() {
    amd_host().run(|_| {
        Steps::run("").expect("", "").says("host rocminfo", "it lists the same GPUs as rungpu");
    });
}
