//! rungpu beneath a scheduler. `rules` and `doctor` need none, and the others run the real ones.

mod array;
mod doctor;
mod others;
mod rules;
mod slurm;

pub use slurm::prepare;

use crate::sim::{Bundle, sh};

const SLURM: &str = "[allocator]\nscheduler = 'slurm'\ngrace = '1s'\n";
const OTHER: &str = "[allocator]\nscheduler = 'other'\n";
const CUDA: &str = "libcuda 550.54.14";

/// Has a node of each GPU, whatever the container was given, and [`SEE`] as the script `see`.
const NODES: &str = "/run/sim/nodes";

/// Prints the minors of the container's nodes, those that its cgroup allows, and its libcuda. It
/// makes no node, so it also works without root.
const SEE: &str = r#"
for minor in 0 1 2 3; do
    [ ! -e /dev/nvidia$minor ] || has=$has$minor
    [ "$(probe open /nodes/nvidia$minor)" != allowed ] || opens=$opens$minor
done
echo "has ${has:-none}, opens ${opens:-none}, $(probe load libcuda.so.1 2>/dev/null)"
"#;

fn copy_nodes() {
    sh(&format!("mkdir -p {NODES}; cp -an /dev/nvidia[0-9] {NODES}"));
    crate::sim::write(format!("{NODES}/see"), format!("PATH=/bin\n{SEE}"));
}

/// For a container that is to run `/nodes/see`.
fn with_nodes(bundle: Bundle) -> Bundle {
    copy_nodes();
    bundle.bind(NODES, "/nodes")
}
