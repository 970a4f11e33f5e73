//! The usual encoding of what rungpu keeps: an object in JSON whose first key is `version`.
//!
//! A new field needs a default. Any other change to a format needs a new version.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rungpu_linux::file;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub trait Format: DeserializeOwned + Serialize {
    const VERSION: u32;
    const MAX_SIZE: usize;
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

#[derive(Deserialize)]
struct OnlyVersion {
    version: u32,
}

pub fn parse<T: Format>(bytes: &[u8]) -> Result<T> {
    let OnlyVersion { version } = serde_json::from_slice(bytes)?;
    ensure!(version == T::VERSION, "a newer rungpu wrote it (version {version})");
    Ok(serde_json::from_slice(bytes)?)
}

pub fn versioned<T: Format>(content: &T) -> impl Serialize {
    Versioned { version: T::VERSION, content }
}

pub fn read<T: Format>(path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    let read = || parse(&file::read(path, T::MAX_SIZE)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces the file, which everybody may then read.
pub fn write<T: Format>(path: impl AsRef<Path>, content: &T) -> Result<()> {
    let path = path.as_ref();
    let write = || -> io::Result<()> {
        file::replace(path, &serde_json::to_vec(&versioned(content))?, None)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
