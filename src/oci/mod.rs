//! The OCI runtime interface: a bundle, the state that hooks get, and runc's command line.

pub mod bundle;
pub mod cdi;
pub mod edit;
pub mod engine;
pub mod grant;
pub mod runtime;
pub mod state;
