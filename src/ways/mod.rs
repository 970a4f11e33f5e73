//! The ways into the flow of a start that only `rungpuctl` has.

pub mod attach;
pub mod configure;
mod deactivate;
pub mod found;
pub mod nvidia_hooks;
pub mod run;
