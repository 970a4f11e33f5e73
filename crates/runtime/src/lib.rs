//! What the shim and the hook run. `rungpuctl` builds on it, and it has no other user. See
//! `docs/architecture.md`.

// This runs as root on input from images: what can fail must return an error.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod cdi;
pub mod config;
pub mod container;
pub mod driver;
pub mod fence;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
pub mod gpu;
pub mod installation;
pub mod logging;
pub mod makes;
pub mod oci;
pub mod plan;
pub mod programs;
pub mod request;
pub mod select;
pub mod share;
pub mod start;
pub mod state;
pub mod text;
pub mod typed;
pub mod version;

/// The configuration of every property test: seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x6770_7573),
        failure_persistence: None,
        ..Default::default()
    }
}
