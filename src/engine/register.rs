//! Registering the shim with an engine, and taking that back.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rungpu_linux::{file, user};
use rungpu_runtime::config::Config;
use rungpu_runtime::oci::runtime;

use super::saved::{self, Change};
use super::toml_text::TomlText;
use super::{Edited, Engine, Registration, has_containerd_2};

/// Which runtime of which engine is meant.
pub struct Target<'a> {
    pub engine: Engine,
    /// The engine's config file, if it is not in the usual place.
    pub config: Option<&'a Path>,
    pub name: &'a str,
    pub is_dry_run: bool,
}

/// What `nvidia-ctk runtime configure` can ask for beyond a [`Target`].
#[derive(Default)]
pub struct Options {
    pub as_default: bool,
    pub enable_cdi: bool,
    pub drop_in: Option<PathBuf>,
    /// The config as the engine itself prints it.
    pub live: Option<TomlText>,
    /// The program that the engine is to call, if we are not to choose it.
    pub runtime_path: Option<String>,
}

/// `program` is the name under which the engine is to call the shim. Returns the changes, and the
/// link to the shim if they need a new one.
pub fn register(
    target: &Target,
    program: &str,
    options: &Options,
    config: &Config,
) -> Result<(Edited, Option<PathBuf>)> {
    let paths = config_paths(target)?;
    let path = match &paths[..] {
        [path] | [path, _] => path,
        _ => bail!("this host has both k3s and RKE2; name the template of one with --config"),
    };
    let shim = rungpu_runtime::installation::sibling(program)?;
    let link = RefCell::new(None);
    let shim_over = |theirs: &str| {
        options.runtime_path.clone().unwrap_or_else(|| {
            *link.borrow_mut() = link_over(theirs, program, config);
            link.borrow().as_ref().unwrap_or(&shim).display().to_string()
        })
    };
    let is_shim = |path: &str| {
        let wanted =
            options.runtime_path.as_deref().map_or(Ok(shim.clone()), |p| runtime::find(&[p]));
        runtime::find(&[path]).is_ok_and(|found| wanted.is_ok_and(|p| file::is_same(&found, &p)))
    };
    let registration = Registration {
        name: target.name,
        as_default: options.as_default,
        enable_cdi: options.enable_cdi,
        drop_in: options.drop_in.as_deref(),
        live: options.live.as_ref(),
        shim_over: &shim_over,
        is_shim: &is_shim,
        has_containerd_2,
    };
    let mut edited = target.engine.register(path, &registration)?;
    if let Some(other) = paths.get(1).filter(|other| other.exists()) {
        edited.notes.push(format!(
            "The cluster has its own containerd. For the other one, add --config {}.",
            other.display()
        ));
    }

    // A runtime that was there already has kept its own path, and needs no link.
    let is_named = |link: &PathBuf| {
        let link = link.to_string_lossy();
        edited.changes.iter().any(|change| change.diff().contains(&*link))
            || fs::read_to_string(&edited.file).is_ok_and(|text| text.contains(&*link))
    };
    let link = link.take().filter(|link| is_named(link) && !file::is_same(link, &shim));
    if !target.is_dry_run {
        apply_with_link(&edited.changes, link.as_deref(), &shim)?;
    }
    Ok((edited, link))
}

pub fn unregister(target: &Target) -> Result<Edited> {
    let mut all = Vec::new();
    for path in config_paths(target)? {
        all.push(target.engine.unregister(&path, target.name)?);
    }
    let first = all.iter().position(|edited| !edited.changes.is_empty()).unwrap_or(0);
    let mut edited = all.remove(first);
    for other in all {
        edited.changes.extend(other.changes);
        edited.undone.extend(other.undone);
        edited.notes.extend(other.notes);
    }
    if !edited.changes.is_empty() && !edited.is_handed_back {
        edited.notes.push(format!(
            "Containers that were made with the runtime {} cannot be started or restarted without \
             it. Create them again with another runtime.",
            target.name
        ));
    }
    if !target.is_dry_run {
        saved::apply(&edited.changes)?;
    }
    Ok(edited)
}

fn config_paths(target: &Target) -> Result<Vec<PathBuf>> {
    let is_plain = !target.name.is_empty()
        && target.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(is_plain, "a runtime's name is made of letters, digits, `-` and `_`");
    match target.config {
        Some(path) => Ok(vec![std::path::absolute(path)?]),
        None => Ok(target.engine.config_paths()),
    }
}

/// Engines give a runtime no settings of its own. So where the shim would pick another runtime than
/// the engine's, it is called through a link whose path says which.
fn link_over(theirs: &str, program: &str, config: &Config) -> Option<PathBuf> {
    let found = runtime::find(&[theirs]).ok();
    let theirs = found.or_else(|| theirs.starts_with('/').then(|| theirs.into()))?;
    let is_usual =
        runtime::find(&config.runtimes).is_ok_and(|usual| file::is_same(&usual, &theirs));
    (!is_usual).then(|| runtime::link_over(&user::config_dir(), &theirs, program))
}

/// The link comes first, so that no config ever names a program that is not there.
fn apply_with_link(changes: &[Change], link: Option<&Path>, shim: &Path) -> Result<()> {
    let Some(link) = link else { return saved::apply(changes) };
    let is_new = !link.is_symlink();
    fs::create_dir_all(link.parent().unwrap_or(link))
        .and_then(|()| file::create_by_rename(link, |new| std::os::unix::fs::symlink(shim, new)))
        .with_context(|| format!("cannot create {}", link.display()))?;
    saved::apply(changes).inspect_err(|_| drop(is_new.then(|| fs::remove_file(link))))
}
