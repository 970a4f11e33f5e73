//! NVIDIA's names for the shim and the hook, and their command lines.

use std::convert::Infallible;
use std::env;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::output::print;
use super::shim::Name;
use crate::config::Loaded;
use crate::logging;
use crate::request::Reading;

/// The release of NVIDIA's toolkit whose interface we have. Scripts compare it with a minimum.
pub const INTERFACE: &str = "1.20.0";

/// With this, NVIDIA's hook and command take the pipes of MPS from another directory.
pub const MPS_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";

pub const RUNTIME: &str = "nvidia-container-runtime";

pub fn runtime(name: Name) -> Result<Infallible> {
    if env::args_os().nth(1).is_some_and(|flag| flag == "--version") {
        // The runtime beneath then prints its own.
        let _ = writeln!(std::io::stdout(), "NVIDIA Container Runtime version {}\n", version());
    }
    super::shim::main(name)
}

/// `[-config FILE] [-debug] [-version] COMMAND`, with one dash or two.
pub fn runtime_hook() -> Result<()> {
    logging::init(logging::Options::default(), true);
    let (mut args, mut config) = (env::args_os().skip(1), None::<PathBuf>);
    while let Some(arg) = args.next() {
        let arg = arg.to_string_lossy();
        match arg.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) {
            Some("config") => config = args.next().map(PathBuf::from),
            Some(flag) if flag.starts_with("config=") => {
                config = flag.split_once('=').map(|pair| pair.1.into())
            }
            Some("debug") => log::set_max_level(log::LevelFilter::Debug),
            Some("version") => {
                let line = format!("NVIDIA Container Runtime Hook version {}\n", version());
                return print(&line);
            }
            None if arg == "prestart" => {
                warn_of_variables(&[MPS_VARIABLE]);
                return super::hook::prestart(&Loaded::read_with(config), Reading::Plain);
            }
            None if arg == "poststart" || arg == "poststop" => return Ok(()),
            _ => bail!("{arg:?} is not supported; the command is `prestart`"),
        }
    }
    bail!("no command was given; it is `prestart`")
}

/// For those that NVIDIA's program would act on.
pub fn warn_of_variables(names: &[&str]) {
    for name in names {
        if env::var_os(name).is_some_and(|value| !value.is_empty()) {
            log::warn!("{name} is set, which rungpu does not honour");
        }
    }
}

pub fn version() -> String {
    format!("{INTERFACE}\ncommit: rungpu {}", env!("CARGO_PKG_VERSION"))
}
