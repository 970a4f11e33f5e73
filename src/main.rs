//! `rungpuctl`, and all that only it uses. The shim and the hook are in `bin/`, and can reach none of
//! this. See `docs/architecture.md`.

// This runs as root on input from images: what can fail must return an error.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admin;
mod check;
mod cli;
mod engine;
mod fence;
mod setup;
mod specs;
mod table;
mod ways;

fn main() -> std::process::ExitCode {
    cli::main()
}

/// The configuration of every property test: seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x6770_7573),
        failure_persistence: None,
        ..Default::default()
    }
}
