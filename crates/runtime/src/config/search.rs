//! Where the driver is looked for, beyond the usual places.

use std::path::PathBuf;

use rungpu_linux::ld_cache;
use serde::{Deserialize, Serialize};

/// All are paths in the driver root. The directories come before the usual ones.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SearchPaths {
    pub libraries: Vec<PathBuf>,
    pub programs: Vec<PathBuf>,
    /// Directories like `/usr/share`, with `vulkan`, `glvnd` and so on in them.
    pub data: Vec<PathBuf>,
    pub ld_cache: PathBuf,
}

impl Default for SearchPaths {
    fn default() -> Self {
        Self {
            libraries: Vec::new(),
            programs: Vec::new(),
            data: Vec::new(),
            ld_cache: ld_cache::PATH.into(),
        }
    }
}

impl SearchPaths {
    pub(super) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.libraries.iter().chain(&self.programs).chain(&self.data).chain([&self.ld_cache])
    }
}
