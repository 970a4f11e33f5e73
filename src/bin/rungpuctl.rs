//! The command for people.

fn main() -> std::process::ExitCode {
    rungpu::ctl()
}
