//! Container Device Interface specs, and reading the host's.

mod installed;
mod spec;

pub use installed::{edits_for, has_kind, installed, is_spec_name};
pub use spec::{Device, DeviceNode, Edits, Hook, MAX_SIZE, Mount, Spec, VERSION, parse};
