//! One reader for each kind of value that people type, whether in a flag, a variable or a key.
//!
//! The other two kinds are elsewhere: lists of GPUs in `request/devices.rs`, and moments, which only
//! commands take, in `cli/ctl/moment/`.

pub mod owners;
mod size;
pub mod span;

use std::fmt;

pub use owners::Owners;
pub use size::Size;

/// The error for text that could mean two things. An earlier release took it for one of them, so a
/// config or a container that has it must go on working.
#[derive(Clone, Debug, PartialEq)]
pub struct Ambiguous(pub String);

impl fmt::Display for Ambiguous {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Ambiguous {}
