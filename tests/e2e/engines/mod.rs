//! rungpu under the real engines, each set up by `rungpuctl register`.

mod builds;
mod cdi;
mod containerd;
mod docker;
mod frontends;
mod kubernetes;
mod nvidia_ctk;
mod owners;
mod podman;
mod podman_lab;
mod register;
mod replayed;
mod restarts;
mod runtimes;
mod systemd;
mod today;
mod updates;

use crate::sim::{command, run};

const NO_SUCH_GPU: &str = "rungpu: NVIDIA_VISIBLE_DEVICES names GPU 9, but this host has GPUs 0-3";
/// A script for a container, and what it prints after the minors of its GPUs.
const SEE: &str = "sh -c 'echo $(gpus; probe load libcuda.so.1)'";
const CUDA: &str = "libcuda 550.54.14";

#[track_caller]
fn fails_with(line: &str, message: &str) {
    let outcome = run(command("sh -c").arg(line));
    assert!(!outcome.ok && outcome.stderr.contains(message), "{outcome:#?}");
}
