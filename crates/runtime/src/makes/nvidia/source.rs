//! Which kind of driver this host has. Each kind has its own way to a [`Host`](crate::driver::Host).

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{jetson, module, wsl};
use crate::config::{Config, Platform};
use crate::version::Version;

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub enum Source {
    /// NVIDIA's kernel module for Linux, of this version.
    Module(Version),
    /// The driver of the Windows host, as WSL2 shows it.
    Wsl,
    /// A board whose driver is listed in CSV files.
    Jetson,
}

impl Source {
    /// Loads the kernel module, if that is what the host has.
    pub fn detect(config: &Config) -> Result<Self> {
        match config.platform {
            Platform::Linux => module::version(config).map(Self::Module),
            Platform::Wsl2 => Ok(Self::Wsl),
            Platform::Jetson => Ok(Self::Jetson),
            Platform::Auto if Path::new(wsl::NODE).exists() => Ok(Self::Wsl),
            // Grace servers are Tegra too, but have no lists.
            Platform::Auto if jetson::has_lists(config) && jetson::is_tegra() => Ok(Self::Jetson),
            Platform::Auto => match module::version(config) {
                Err(_) if Path::new(wsl::LIBDIR).exists() => bail!(wsl::no_node()),
                Err(_) if Path::new(jetson::RELEASE).exists() => {
                    bail!(jetson::no_lists(config))
                }
                version => version.map(Self::Module),
            },
        }
    }

    pub fn platform(&self) -> Platform {
        match self {
            Self::Module(_) => Platform::Linux,
            Self::Wsl => Platform::Wsl2,
            Self::Jetson => Platform::Jetson,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Module(version) => version.fmt(f),
            Self::Wsl => {
                write!(f, "WSL2, where all GPUs are behind {} and are not isolated", wsl::NODE)
            }
            Self::Jetson => f.write_str("Jetson, with the driver that its CSV files list"),
        }
    }
}
