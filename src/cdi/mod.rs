//! Container Device Interface specs: reading the host's, and writing ours.

mod generate;
mod installed;
pub mod nvidia;
mod spec;
mod transform;

pub use generate::{Naming, Shape, generate, listed_node, vendor_of};
pub use installed::{edits_for, ensure_no_clash, installed, is_spec_name, kept_by_us};
pub use spec::{Device, Edits, Hook, MAX_SIZE, Mount, Spec, VERSION, parse};
pub use transform::{Side, move_paths};
