//! Writing CDI specs.

mod generate;
pub mod nvidia;
mod transform;
mod upkeep;

pub use generate::{Naming, Shape, generate, vendor_of};
pub use transform::{Side, move_paths};
pub use upkeep::{ensure_no_clash, kept_by_us, save};
