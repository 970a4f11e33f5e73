//! `rungpuctl register` and `unregister`.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::engine::{self, Edited, Engine, Registration};
use crate::linux::{file, user};
use crate::oci::runtime;

#[derive(clap::Args)]
pub struct Args {
    pub engine: Engine,
    /// The engine's config file, if it is not in the usual place
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Show the change as a diff, and make none
    #[arg(long)]
    pub dry_run: bool,
    /// The runtime's name in the engine
    #[arg(long, default_value = "rungpu")]
    pub name: String,
}

/// `program` is the name under which the engine is to call the shim.
pub fn register(args: &Args, program: &str, as_default: bool, config: &Config) -> Result<()> {
    let (path, old) = read(args)?;
    let shim = crate::cli::sibling(program)?;
    let usual = runtime::find(&config.runtimes).ok();
    let link = RefCell::new(None);
    // Engines give a runtime no settings of its own, so where the shim would pick another runtime
    // than the engine's, the path by which it is called says which.
    let shim_over = |name: &str| {
        let theirs = runtime::find(&[name]).ok();
        let theirs = theirs.or_else(|| name.starts_with('/').then(|| name.into()));
        let differs =
            |theirs: &PathBuf| usual.as_ref().is_none_or(|usual| !file::is_same(usual, theirs));
        let base = user::config_dir();
        *link.borrow_mut() =
            theirs.filter(differs).map(|theirs| runtime::link_over(&base, &theirs, program));
        link.borrow().as_ref().unwrap_or(&shim).display().to_string()
    };
    let registration = Registration { name: &args.name, as_default, shim_over: &shim_over };
    let edited = args.engine.register(&path, &old, &registration)?;
    // An entry that was there already has kept its own path.
    let is_named = |link: &PathBuf| edited.text.contains(&*link.to_string_lossy());
    if let Some(link) = link.take().filter(|link| !args.dry_run && is_named(link)) {
        make_link(&link, &shim).with_context(|| format!("cannot create {}", link.display()))?;
    }
    let trial = args.engine.trial_command(&args.name);
    finish(args, &path, &old, &edited, "is registered in", Some(trial))
}

pub fn unregister(args: &Args) -> Result<()> {
    let (path, old) = read(args)?;
    let edited = args.engine.unregister(&path, &old, &args.name)?;
    finish(args, &path, &old, &edited, "is not registered in", None)
}

fn make_link(link: &Path, target: &Path) -> std::io::Result<()> {
    fs::create_dir_all(link.parent().unwrap_or(link))?;
    file::create_by_rename(link, |temporary| std::os::unix::fs::symlink(target, temporary))
}

fn read(args: &Args) -> Result<(PathBuf, String)> {
    let is_plain = !args.name.is_empty()
        && args.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(is_plain, "a runtime's name is made of letters, digits, `-` and `_`");
    let path =
        std::path::absolute(args.config.clone().unwrap_or_else(|| args.engine.config_path()))?;
    engine::read(&path).map(|text| (path, text))
}

fn finish(
    args: &Args,
    path: &Path,
    old: &str,
    edited: &Edited,
    outcome: &str,
    trial: Option<String>,
) -> Result<()> {
    let shown = path.display().to_string();
    if args.dry_run {
        let diff = similar::TextDiff::from_lines(old, edited.text.as_str());
        return super::print(&diff.unified_diff().header(&shown, &shown).to_string());
    }
    let changed = edited.text != old;
    if changed && edited.text.is_empty() && !path.is_symlink() {
        fs::remove_file(path).with_context(|| format!("cannot remove {shown}"))?;
    } else if changed {
        file::save(path, edited.text.as_bytes())
            .with_context(|| format!("cannot write {shown}"))?;
    }
    let unchanged = if changed { "" } else { " Nothing was changed." };
    let mut lines = vec![format!("The runtime {} {outcome} {shown}.{unchanged}", args.name)];
    lines.extend(edited.notes.iter().cloned());
    let reload = args.engine.reload_command(path);
    let verb = if reload.is_some() { "Then try" } else { "Try" };
    lines.extend(reload.map(|command| format!("Have the engine read it:\n    {command}")));
    lines.extend(trial.map(|command| format!("{verb} it:\n    {command}")));
    super::print(&(lines.join("\n") + "\n"))
}
