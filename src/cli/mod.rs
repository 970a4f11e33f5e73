//! What each program does, to be read from top to bottom.

pub mod ctl;
pub mod hook;
pub mod nvidia;
pub mod programs;

pub mod shim;

use std::env;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::{self, Loaded};
use crate::linux::file::{self, STANDARD_PATH};
use crate::oci::edit::{HOOK_NAME, Hook};

/// A reader such as `head` may stop early, which is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// For a command with an `--output` flag.
pub fn save_or_print(output: Option<&Path>, text: &str) -> Result<()> {
    let Some(path) = output else { return print(text) };
    file::save(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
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
    let files = [(config::VARIABLE, &config.path), (config::nvidia::VARIABLE, &config.nvidia_path)];
    for (variable, path) in files {
        env.extend(path.iter().map(|path| format!("{variable}={}", path.display())));
    }
    env.extend(env::var("XDG_RUNTIME_DIR").map(|dir| format!("XDG_RUNTIME_DIR={dir}")));
    Ok(Hook { path: sibling(HOOK_NAME)?, env })
}
