//! An OCI runtime with runc's command line that gives containers NVIDIA GPUs.

fn main() -> std::process::ExitCode {
    rungpu::shim()
}
