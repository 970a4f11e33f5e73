//! containerd's CRI plugin, which is the only one with named runtimes. Its name depends on the
//! version of the config file.

use anyhow::{Result, bail};
use toml_edit::Item;

use crate::engine::layers::Keys;
use crate::engine::toml_file::TomlFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Plugin {
    V1,
    V2,
    /// Also in version 4. Only containerd 2 reads these versions.
    V3,
}

impl Plugin {
    pub const NEWEST_FIRST: [Self; 3] = [Self::V3, Self::V2, Self::V1];

    /// The one that goes with the file's `version`, if it has one.
    pub fn declared_by(file: &TomlFile) -> Result<Option<Self>> {
        Ok(match file.get(&["version"]).map(Item::as_integer) {
            None => None,
            Some(Some(1)) => Some(Self::V1),
            Some(Some(2)) => Some(Self::V2),
            Some(Some(3..)) => Some(Self::V3),
            Some(_) => {
                bail!(
                    "{} was left alone: its version is not a number from 1 up",
                    file.path().display()
                )
            }
        })
    }

    /// The one that the file has a table for.
    pub fn used_by(file: &TomlFile) -> Option<Self> {
        Self::NEWEST_FIRST.into_iter().find(|plugin| file.get(&plugin.table()).is_some())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::V1 => "cri",
            Self::V2 => "io.containerd.grpc.v1.cri",
            Self::V3 => "io.containerd.cri.v1.runtime",
        }
    }

    pub fn version(self) -> i64 {
        self as i64 + 1
    }

    pub fn table(self) -> [&'static str; 2] {
        ["plugins", self.name()]
    }

    pub fn cdi_key(self) -> [&'static str; 3] {
        ["plugins", self.name(), "enable_cdi"]
    }

    pub fn keys(self) -> Keys {
        let key = |last| vec!["plugins", self.name(), "containerd", last];
        Keys {
            default: key("default_runtime_name"),
            runtimes: key("runtimes"),
            program: &["options", "BinaryName"],
        }
    }
}
