//! The installed programs under the real runtimes, on simulated hosts.

#[path = "../sim/mod.rs"]
mod sim;

mod allocator;
mod capabilities;
mod compat;
mod devices;
mod discovery;
mod engines;
mod errors;
mod files;
mod hosts;
mod images;
mod loader;
mod mig;
mod policy;
mod real_driver;
mod requirements;
mod shim;
mod stress;
mod trust;
