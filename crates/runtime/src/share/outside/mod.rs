//! Those who compute on a GPU that they have no lease on.

mod outsider;
mod readings;

pub use outsider::{Home, Outsider, occupy, on};
pub use readings::Readings;
