//! What `nvidia-ctk cdi generate` is told about the driver, as changes to the config.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rungpu_runtime::config::{Config, Platform, SearchPaths};
use rungpu_runtime::makes::nvidia::discovery;
use rungpu_runtime::makes::nvidia::source::Source;

pub struct Places {
    pub root: Option<PathBuf>,
    /// These two are paths of the host.
    pub libraries: Vec<PathBuf>,
    pub data: Vec<PathBuf>,
    pub platform: Option<Platform>,
}

impl Places {
    /// The spec will carry each change, and `warm` does not refresh a spec that carries any. So
    /// `platform`, `PATH` and `XDG_DATA_DIRS` are taken only where they make a difference.
    pub fn apply(self, config: &mut Config) -> Result<()> {
        if let Some(root) = self.root {
            config.driver_root = root;
        }
        let libraries = in_root(&self.libraries, &config.driver_root)?;
        config.search.libraries.splice(..0, libraries);
        let data = in_root(&self.data, &config.driver_root)?;
        config.search.data.splice(..0, data);

        let detected = |config: &Config| Source::detect(config).ok().map(|it| it.platform());
        if let Some(platform) = self.platform
            && detected(config) != Some(platform)
        {
            config.platform = platform;
        }
        add_useful_dirs(config, "PATH", |search| &mut search.programs);
        add_useful_dirs(config, "XDG_DATA_DIRS", |search| &mut search.data);
        Ok(())
    }
}

/// Only the driver root is searched, so one that is outside it is looked for in there.
fn in_root(dirs: &[PathBuf], root: &Path) -> Result<Vec<PathBuf>> {
    let mut inside = Vec::new();
    for dir in dirs {
        let dir = std::path::absolute(dir)?;
        match dir.strip_prefix(root) {
            Ok(rest) => inside.push(Path::new("/").join(rest)),
            Err(_) => {
                log::warn!("looking for {} in the driver root, {}", dir.display(), root.display());
                inside.push(dir);
            }
        }
    }
    Ok(inside)
}

/// Adds to `list` each directory of the variable that has a file which is not found otherwise.
fn add_useful_dirs(
    config: &mut Config,
    variable: &str,
    list: fn(&mut SearchPaths) -> &mut Vec<PathBuf>,
) {
    let Some(value) = env::var_os(variable) else { return };
    // If the driver is not found at all, writing the spec says why.
    let count = |config: &Config| discovery::count_files(config).unwrap_or(0);
    let mut found = count(config);
    for dir in env::split_paths(&value).filter(|dir| dir.is_absolute()) {
        list(&mut config.search).push(dir);
        let with_it = count(config);
        if with_it > found {
            found = with_it;
        } else {
            list(&mut config.search).pop();
        }
    }
}
