//! The code of `rungpu`, `rungpu-hook` and `rungpuctl`. Their command lines are the interface;
//! this library has none beyond their `main` functions. See `docs/architecture.md`.

// This runs as root on input from images: what can fail must return an error.
#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod command;
mod config;
mod container;
mod engine;
mod failures;
mod file;
mod format;
#[cfg(fuzzing)]
pub mod fuzz;
mod host;
mod lease;
mod logging;
mod nvidia;
mod oci;
mod plan;
mod programs;
mod request;
mod sys;
mod tree;
mod user;

pub use programs::{ctl, hook, shim};
