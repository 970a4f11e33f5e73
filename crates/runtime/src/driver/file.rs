//! A file of a driver other than its libraries.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A kind of file, which has its own places on a host.
#[derive(Clone, Copy, Debug, Deserialize, Hash, PartialEq, Serialize)]
pub enum Kind {
    Program,
    /// Beneath `/etc` or `/usr/share`, whichever the distribution prefers.
    Data,
    /// A module of the X server.
    Xorg,
    Firmware,
    /// Named by the config or by the platform. It has the same path in the container.
    InPlace,
    /// The same, for a link to a directory, which gives way to whatever the image has there.
    LinkToDir,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DriverFile {
    pub kind: Kind,
    /// The pattern that found it.
    pub pattern: String,
    /// Its path beneath the directory in which that was looked for.
    pub name: PathBuf,
    /// On the host, without links.
    pub path: PathBuf,
    /// The libraries that it names, if it is a manifest for the loader of Vulkan, EGL or OpenCL.
    pub mentions: Vec<PathBuf>,
    /// The dynamic loader that it names, if it is a program.
    pub interpreter: Option<PathBuf>,
    /// If the container gets a link in its place, where that leads.
    pub points_to: Option<PathBuf>,
}

impl DriverFile {
    /// The file or directory that the host has at `path`, and the container gets at `name`.
    pub fn in_place(name: impl Into<PathBuf>, path: PathBuf) -> Self {
        Self {
            kind: Kind::InPlace,
            pattern: String::new(),
            name: name.into(),
            path,
            mentions: Vec::new(),
            interpreter: None,
            points_to: None,
        }
    }
}
