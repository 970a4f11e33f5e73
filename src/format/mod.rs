//! File formats and small value types: bytes in, bytes out.
//!
//! Most of this input comes from an image, so nothing here may panic, and every length that
//! is taken from the input is bounded.

pub mod bus_id;
pub mod device_filter;
pub mod elf;
pub mod ld_cache;
pub mod ld_conf;
pub mod mountinfo;
pub mod process_stat;
pub mod text;
pub mod version;

/// The configuration of every property test: seeded, so that a failure repeats.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x6770_7573),
        failure_persistence: None,
        ..Default::default()
    }
}
