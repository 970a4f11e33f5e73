//! Who may have which GPU.

pub mod history;
pub mod lease;
