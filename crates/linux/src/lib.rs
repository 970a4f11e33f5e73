//! Linux itself: files, paths inside a root, users, processes, system calls and binary formats.
//!
//! Most of what the parsers here read comes from an image. So none of them may panic, and every
//! length that is taken from the input is bounded.

// This runs as root on input from images: what can fail must return an error.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod cgroup;
pub mod cgroup_programs;
pub mod cgroupfs;
pub mod clock;
pub mod device_filter;
pub mod devices;
pub mod elf;
pub mod file;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
pub mod ld_cache;
pub mod ld_conf;
pub mod life;
pub mod mountinfo;
pub mod pci;
pub mod processes;
pub mod stderr;
pub mod sys;
pub mod terminal;
pub mod text;
pub mod tree;
pub mod user;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    ID.trim()
}

/// Whether systemd runs this host. It makes this directory when it boots one.
pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").exists()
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
