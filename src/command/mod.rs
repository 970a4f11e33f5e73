//! What each program does, to be read from top to bottom.

mod allocate;
pub mod ctl;
pub mod hook;
mod request;
pub mod shim;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::config::{self, Loaded};
use crate::file::STANDARD_PATH;
use crate::oci::edit::{HOOK_NAME, Hook};

/// The one place where an error is reported.
pub fn finish(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Another of our programs, which are installed together.
fn sibling(name: &str) -> Result<PathBuf> {
    let path = env::current_exe().context("cannot find this program")?.with_file_name(name);
    ensure!(
        path.is_file(),
        "{} is missing; install rungpu's three programs together",
        path.display()
    );
    Ok(path)
}

/// Our hook, set to find what this program found.
fn hook_entry(config: &Loaded) -> Result<Hook> {
    let mut env = vec![format!("PATH={STANDARD_PATH}")];
    env.extend(config.path.iter().map(|path| format!("{}={}", config::VARIABLE, path.display())));
    env.extend(
        config
            .nvidia_path
            .iter()
            .map(|path| format!("{}={}", config::nvidia::VARIABLE, path.display())),
    );
    env.extend(env::var("XDG_RUNTIME_DIR").map(|dir| format!("XDG_RUNTIME_DIR={dir}")));
    Ok(Hook { path: sibling(HOOK_NAME)?, env })
}
