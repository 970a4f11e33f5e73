//! The OCI runtime interface: a bundle, the state that hooks get, and runc's command line.

pub mod bundle;
mod config;
pub mod edit;
pub mod engine;
pub mod grant;
mod json;
pub mod runtime;
pub mod state;
pub mod update;
