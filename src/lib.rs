//! The code of `rungpu`, `rungpu-hook` and `rungpuctl`. Their command lines are the interface;
//! this library has none beyond their `main` functions. See `docs/architecture.md`.

// This runs as root on input from images: what can fail must return an error.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admin;
mod cdi;
mod check;
mod cli;
mod config;
mod container;
mod driver;
mod engine;
// The tests only compile it, so that it keeps up with the parsers.
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod gpu;
mod history;
mod installation;
mod lease;
mod linux;
mod logging;
mod makes;
mod oci;
mod plan;
mod request;
mod select;
mod start;
mod state;
mod table;
mod text;
mod typed;
mod version;

pub use cli::programs::{ctl, hook, shim};

/// The configuration of every property test: seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x6770_7573),
        failure_persistence: None,
        ..Default::default()
    }
}
