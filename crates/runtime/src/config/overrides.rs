//! What the hook of a CDI spec must know of the driver, and would not find in the host's config.
//!
//! The spec's writer had it from flags, variables or another config file. The spec stores it as the
//! hook's arguments, so their names must stay.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{Config, Platform};
use crate::installation::ROOT_FLAG;

const NO_COMPAT: &str = "--no-cuda-compat";

/// The arguments that make the `host`'s config into the `wanted` one.
pub fn to_arguments(host: &Config, wanted: &Config) -> Vec<String> {
    let mut arguments = Vec::new();
    let mut add = |flag: &str, path: &Path| arguments.push(format!("{flag}{}", path.display()));
    for (flag, usual, path) in [
        (ROOT_FLAG, &host.driver_root, &wanted.driver_root),
        ("--csv-dir=", &host.csv_dir, &wanted.csv_dir),
        ("--ld-cache=", &host.search.ld_cache, &wanted.search.ld_cache),
    ] {
        if path != usual {
            add(flag, path);
        }
    }
    for (flag, usual, dirs) in [
        ("--libraries=", &host.search.libraries, &wanted.search.libraries),
        ("--programs=", &host.search.programs, &wanted.search.programs),
        ("--data=", &host.search.data, &wanted.search.data),
    ] {
        for dir in dirs.iter().filter(|dir| !usual.contains(dir)) {
            add(flag, dir);
        }
    }
    if wanted.platform != host.platform {
        arguments.push(format!("--platform={}", wanted.platform.name()));
    }
    if host.cuda_compat && !wanted.cuda_compat {
        arguments.push(NO_COMPAT.into());
    }
    arguments
}

pub fn apply(arguments: &[impl AsRef<str>], config: &mut Config) -> Result<()> {
    // Each directory goes to the front, so the last one is put there first.
    for argument in arguments.iter().map(AsRef::as_ref).rev() {
        let (flag, value) =
            argument.split_at(argument.find('=').map_or(argument.len(), |at| at + 1));
        let path = PathBuf::from(value);
        match flag {
            ROOT_FLAG if value.is_empty() => {}
            ROOT_FLAG => config.driver_root = std::path::absolute(path)?,
            "--csv-dir=" => config.csv_dir = path,
            "--ld-cache=" => config.search.ld_cache = path,
            "--libraries=" => config.search.libraries.insert(0, path),
            "--programs=" => config.search.programs.insert(0, path),
            "--data=" => config.search.data.insert(0, path),
            "--platform=" => {
                let named = Platform::ALL.into_iter().find(|platform| platform.name() == value);
                config.platform = named.with_context(|| {
                    format!("the CDI spec names the unknown platform {value:?}; write it again")
                })?;
            }
            NO_COMPAT => config.cuda_compat = false,
            _ => bail!(
                "the CDI spec gives rungpu-hook the unknown argument {argument:?}; write it again"
            ),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::SearchPaths;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_hook_gets_the_config_that_the_writer_had(
            paths in prop::collection::vec("/[a-z =,:-]{1,8}", 7),
            platform in prop::sample::select(&Platform::ALL[..]),
            cuda_compat: bool,
        ) {
            let paths = Vec::from_iter(paths.into_iter().map(PathBuf::from));
            let search = SearchPaths {
                libraries: paths[0..2].to_vec(),
                programs: paths[2..3].to_vec(),
                data: paths[3..4].to_vec(),
                ld_cache: paths[4].clone(),
            };
            let wanted = Config {
                driver_root: paths[5].clone(),
                csv_dir: paths[6].clone(),
                search,
                platform,
                cuda_compat,
                ..Config::default()
            };
            let mut host = Config::default();
            apply(&to_arguments(&host, &wanted), &mut host).unwrap();
            prop_assert_eq!(host, wanted);
        }
    }
}
