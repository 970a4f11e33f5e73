//! What each program does, to be read from top to bottom.

mod allocate;
pub mod ctl;
pub mod hook;
pub mod shim;

use std::process::ExitCode;

use anyhow::Result;

use crate::config::{Config, Loaded};
use crate::oci::bundle::Bundle;
use crate::request::{COUNT, Request};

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
    let asker = bundle.asker();
    let request = Request::read(&asker, &config.lenient().policy)?;
    // CDI gives its devices and then sets the list to `void`.
    if request.is_none() && asker.env.filled(COUNT).is_some() {
        allocate::ensure_count_holds(bundle.has_gpu_nodes())?;
    }
    request.map(|request| Ok((request, config.strict()?))).transpose()
}
