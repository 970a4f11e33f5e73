//! Who may have which GPU.

pub mod allocated_by;
pub mod charged;
mod find_owner;
pub mod history;
pub mod lease;
pub mod misspelt;
pub mod outside;
pub mod scheduler;
