//! The shim and the hook. Through a link with one of NVIDIA's names, each speaks that command line.

mod hook;
mod mistaken;
pub mod nvidia;
pub mod output;
mod shim;

use std::env;
use std::ffi::c_int;
use std::path::Path;

use rungpu_linux::sys;

use shim::Name;

pub fn shim() -> c_int {
    sys::start::init();
    let Err(error) = match called_as().as_str() {
        nvidia::RUNTIME => nvidia::runtime(Name::Nvidias),
        "nvidia-container-runtime.cdi" => nvidia::runtime(Name::NvidiasCdi),
        "nvidia-container-runtime.legacy" => nvidia::runtime(Name::Plain),
        _ => shim::main(Name::Plain),
    };
    report(&error).into()
}

pub fn hook() -> c_int {
    sys::start::init();
    let result = match called_as().as_str() {
        "nvidia-container-runtime-hook" | "nvidia-container-toolkit" => nvidia::runtime_hook(),
        _ => hook::main(),
    };
    result.map_or_else(|error| report(&error).into(), |()| 0)
}

/// The one place where an error is reported. Returns the exit status for it.
pub fn report(error: &anyhow::Error) -> u8 {
    log::error!("{error:#}");
    1
}

pub fn called_as() -> String {
    let program = env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().unwrap_or_default().to_string_lossy().into_owned()
}
