//! `rungpu`: runc, after the bundle has been given its GPUs.

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rungpu_linux::sys::signals;

use super::mistaken::refuse_call_for_rungpuctl;
use super::output::print;
use crate::config::Loaded;
use crate::oci::runtime::{self, Action, Call};
use crate::request::Reading;
use crate::start::checkpoint::{self, CRIU_CONFIG};
use crate::start::restore::Restore;
use crate::start::shim::prepare_bundle;
use crate::start::update;
use crate::{fence, logging};

const ABOUT: &str = "\
rungpu is a container runtime that gives containers NVIDIA's or AMD's GPUs. It takes the command line
of runc, adds the GPUs that a bundle asks for with NVIDIA_VISIBLE_DEVICES, AMD_VISIBLE_DEVICES or
RUNGPU_COUNT, and hands over to the real runtime. The program for people is rungpuctl.

";

/// The kind of name that we were called by.
#[derive(Clone, Copy, PartialEq)]
pub enum Name {
    Plain,
    Nvidias,
    NvidiasCdi,
}

/// Becomes the runtime, unless it fails.
pub fn main(name: Name) -> Result<Infallible> {
    let args: Vec<OsString> = env::args_os().skip(1).collect();
    let call = &Call::scan(&args);
    logging::init(call.log.clone(), false);
    refuse_call_for_rungpuctl(&args)?;
    let mut loaded = Loaded::read();
    if name == Name::NvidiasCdi {
        loaded.expect_cdi_mode();
    }
    let runtime = match env::args_os().next().and_then(|program| runtime::named_by(&program)) {
        Some(named) => runtime::find(&[named])?,
        None => runtime::find(&loaded.lenient().runtimes)?,
    };
    let by_name = if name == Name::Plain { Reading::Plain } else { Reading::Everything };
    let reading = loaded.nvidia.reading.unwrap_or(by_name);

    let mut command = Command::new(&runtime);
    command.args(&args);
    match call.action {
        Action::Create | Action::Run => {
            prepare_bundle(call, &runtime, &loaded, reading)?;
        }
        Action::Checkpoint => {
            if checkpoint::note(&call.id, &call.image, &loaded)? {
                command.env(CRIU_CONFIG, checkpoint::criu_config()?);
            }
        }
        Action::Restore => {
            if let Some(prepared) = prepare_bundle(call, &runtime, &loaded, reading)? {
                let status =
                    Restore { runtime: &runtime, args: &args, call }.run(prepared, &loaded)?;
                std::process::exit(signals::end_like(status).into());
            }
        }
        Action::Update => command = update::command(&runtime, call, &args)?,
        Action::Delete => fence::note_ended_lease(),
        Action::Other => {}
    }
    if args.first().is_some_and(|arg| arg == "--help" || arg == "-h" || arg == "help") {
        print(&format!("{ABOUT}What follows is the help of {}.\n\n", runtime.display()))?;
    }
    let error = command.exec();
    Err(error).with_context(|| format!("cannot run {}", runtime.display()))
}
