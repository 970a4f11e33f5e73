//! The state that a runtime gives a hook on stdin.

use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rungpu_linux::file;
use serde::Deserialize;

use crate::text;

/// Kubernetes allows a container 256 KiB of annotations, and they are part of the state.
const MAX_SIZE: usize = 4 << 20;

/// `status` is left out: runtimes disagree about its value at `prestart`.
#[derive(Debug, Deserialize)]
pub struct State {
    #[serde(default)]
    pub id: String,
    /// Zero once the container has stopped.
    #[serde(default)]
    pub pid: u32,
    #[serde(alias = "bundlePath")]
    pub bundle: PathBuf,
}

impl State {
    pub fn read(input: impl Read) -> Result<Self> {
        let bytes =
            file::read_limited(input, MAX_SIZE).context("cannot read the state on stdin")?;
        serde_json::from_str(&text::decode(&bytes))
            .context("stdin is not a container's state in JSON, as `runc state ID` prints it")
    }
}
