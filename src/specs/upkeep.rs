//! Keeping our specs in order among those that the host has.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rungpu_linux::file;
use rungpu_runtime::cdi::Spec;
use rungpu_runtime::cdi::{installed, is_spec_name};
use rungpu_runtime::gpu::Vendor;

use super::generate::{is_usual, vendor_of};

/// Fails if `spec`, written to `path`, would define a name that another file beside it has.
/// `dirs` are those that engines read. Anywhere else, two specs may well stand side by side.
pub fn ensure_no_clash(spec: &Spec, path: &Path, dirs: &[PathBuf]) -> Result<()> {
    let path = std::path::absolute(path)?;
    let Some(dir) = path.parent().filter(|_| is_spec_name(&path)) else { return Ok(()) };
    let same_dir = Vec::from_iter(dirs.iter().filter(|read| file::is_same(dir, read)).cloned());
    for (other, theirs) in installed(&same_dir) {
        if let Ok(theirs) = theirs
            && !file::is_same(&path, &other)
            && let Some(name) = theirs.clash(spec)
        {
            let other = other.display();
            bail!(
                "{other} already defines {name}, and engines ignore a name that stands twice in \
                 one directory; replace that file with `--output {other}`, or remove it first"
            );
        }
    }
    Ok(())
}

pub fn save(spec: &Spec, path: &Path) -> Result<()> {
    file::save(path, spec.to_text()?.as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The specs that we bring up to date: those that we wrote and nobody has changed.
pub fn kept_by_us(dirs: &[PathBuf]) -> Vec<(PathBuf, Vendor)> {
    let mut kept = Vec::new();
    for (path, spec) in installed(dirs) {
        if let Ok(spec) = spec
            && let Some(vendor) = vendor_of(&spec)
            && is_usual(&spec)
        {
            kept.push((path, vendor));
        }
    }
    kept
}
