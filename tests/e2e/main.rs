//! The installed programs under the real runtimes, on simulated hosts.

#[path = "../sim/mod.rs"]
mod sim;

mod devices;
mod discovery;
mod errors;
mod files;
mod loader;
mod real_driver;
mod shim;
mod trust;
