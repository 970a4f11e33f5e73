//! The error for a driver that is there, and cannot work.

use std::fmt;

/// The host is WSL2 or a Jetson and lacks something, so loading the module would not help.
#[derive(Debug)]
pub struct Unusable {
    pub why: String,
    /// A command that shows or mends it.
    pub command: &'static str,
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.why)
    }
}
