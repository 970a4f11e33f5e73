//! The OCI hook that puts the NVIDIA driver into a container.

fn main() -> std::process::ExitCode {
    rungpu::hook()
}
