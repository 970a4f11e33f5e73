//! What each program does, to be read from top to bottom.

pub mod ctl;
pub mod hook;
pub mod shim;

use std::process::ExitCode;

use anyhow::Result;

use crate::config::{Config, Loaded};
use crate::host::{Device, Host, Refresh};
use crate::oci::bundle::Bundle;
use crate::plan::{self, table};
use crate::request::{DeviceList, Request};

/// The one place where an error is reported.
fn finish(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// What the container asks for, and the config, which needs to be sound only then.
fn read_request<'a>(bundle: &Bundle, config: &'a Loaded) -> Result<Option<(Request, &'a Config)>> {
    let request = Request::read(&bundle.asker(), &config.lenient().policy)?;
    request.map(|request| Ok((request, config.strict()?))).transpose()
}

fn load_host(config: &Config, devices: &DeviceList) -> Result<Host> {
    let refresh = match devices {
        DeviceList::All => Refresh::IfMigIsOn,
        named if named.names_mig() => Refresh::Always,
        DeviceList::These(_) => Refresh::Never,
    };
    Host::load(config, &table::wanted(), refresh)
}

/// The devices that the request gets. It fails if the container cannot work with them.
fn decide<'a>(request: &Request, host: &'a Host) -> Result<Vec<Device<'a>>> {
    let devices = plan::select(&request.devices, request.origin, host)?;
    plan::check(&request.requirements, host, &devices)?;
    Ok(devices)
}
