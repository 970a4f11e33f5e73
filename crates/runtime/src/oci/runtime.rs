//! runc's command line, and the real runtime that gets it.
//!
//! The arguments are only scanned. They are passed on untouched, so a flag that we do not know
//! works as long as it takes no value, or has it after `=`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use rungpu_linux::file::{self, STANDARD_PATH};

use super::bundle::SPEC_NAME;
use crate::logging;

/// The flags of runc and crun that take a value: the global ones, then those of `create`, `run`,
/// `checkpoint` and `restore`.
const WITH_VALUE: &str = "root log log-format log-level criu rootless cgroup-manager bundle b \
                          config f console-socket pid-file pidfd-socket preserve-fds image-path \
                          work-path manage-cgroups-mode empty-ns lsm-profile lsm-mount-context \
                          network-lock parent-path status-fd page-server";

#[derive(Debug, PartialEq)]
pub struct Call {
    pub action: Action,
    /// The container's id.
    pub id: String,
    pub bundle: PathBuf,
    /// The configuration's name, relative to the bundle.
    pub spec: PathBuf,
    pub log: logging::Options,
    /// The directory of a checkpoint.
    pub image: PathBuf,
    /// Whether the runtime returns while the container goes on.
    pub detaches: bool,
    /// How many of the arguments come before the command.
    pub global_flags: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Create,
    Run,
    Checkpoint,
    Restore,
    Update,
    Delete,
    Other,
}

impl Call {
    pub fn scan(args: &[OsString]) -> Self {
        let mut call = Self {
            action: Action::Other,
            id: String::new(),
            bundle: ".".into(),
            spec: SPEC_NAME.into(),
            log: logging::Options::default(),
            image: "checkpoint".into(),
            detaches: false,
            global_flags: 0,
        };
        let (total, mut args) = (args.len(), args.iter().map(OsString::as_os_str));
        while let Some(arg) = args.next() {
            let Some((name, attached)) = flag(arg) else {
                if call.action == Action::Other {
                    call.global_flags = total - args.len() - 1;
                }
                call.action = match (call.action, arg.as_bytes()) {
                    (Action::Other, b"create") => Action::Create,
                    (Action::Other, b"run") => Action::Run,
                    (Action::Other, b"checkpoint") => Action::Checkpoint,
                    (Action::Other, b"restore") => Action::Restore,
                    // Its flags are not those of the others. `update.rs` scans them.
                    (Action::Other, b"update") => {
                        call.action = Action::Update;
                        break;
                    }
                    (Action::Other, b"delete") => {
                        call.action = Action::Delete;
                        break;
                    }
                    (Action::Other, _) => break,
                    (action, _) => {
                        call.id = arg.to_string_lossy().into_owned();
                        action
                    }
                };
                continue;
            };
            let takes_value = WITH_VALUE.split(' ').any(|known| known == name);
            let value = attached.or_else(|| takes_value.then(|| args.next())?);
            match (name, value) {
                ("bundle" | "b", Some(dir)) if dir.is_empty() => call.bundle = ".".into(),
                ("bundle" | "b", Some(dir)) => call.bundle = dir.into(),
                ("config" | "f", Some(spec)) => call.spec = spec.into(),
                ("image-path", Some(dir)) => call.image = dir.into(),
                ("detach" | "d", value) => {
                    call.detaches = value.is_none_or(|value| value == "true")
                }
                ("log", Some(path)) => call.log.file = log_file(path),
                ("log-format", Some(format)) => call.log.json = format == "json",
                ("debug", value) => call.log.debug = value.is_none_or(|value| value == "true"),
                ("help" | "h" | "version" | "v", _) => {
                    call.action = Action::Other;
                    break;
                }
                _ => {}
            }
        }
        // crun, whose flag this is, looks for a file that is named so before it enters the bundle.
        if call.spec != Path::new(SPEC_NAME) {
            call.spec = std::path::absolute(&call.spec).unwrap_or(call.spec);
        }
        call
    }
}

/// A flag's name, and its value if that is attached. Go takes one dash or two.
pub(super) fn flag(arg: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let rest = arg.as_bytes().strip_prefix(b"-")?;
    let mut parts = rest.strip_prefix(b"-").unwrap_or(rest).splitn(2, |&byte| byte == b'=');
    let name = std::str::from_utf8(parts.next()?).ok()?;
    Some((name, parts.next().map(OsStr::from_bytes)))
}

/// crun also takes `file:PATH`, `journald:ID` and `syslog:ID`.
fn log_file(value: &OsStr) -> Option<PathBuf> {
    let value = value.as_bytes();
    if value.starts_with(b"journald:") || value.starts_with(b"syslog:") {
        return None;
    }
    std::path::absolute(OsStr::from_bytes(value.strip_prefix(b"file:").unwrap_or(value))).ok()
}

/// Beneath this, the path of a link to the shim is that of the runtime which it stands in for.
const OVER: &str = "/rungpu/over";

/// `/etc/rungpu/over/usr/bin/crun/rungpu`, for `/etc` and `/usr/bin/crun`.
pub fn link_over(base: &Path, runtime: &Path, program: &str) -> PathBuf {
    format!("{}{OVER}{}/{program}", base.display(), runtime.display()).into()
}

/// The runtime that we stand in for, if we were called through such a link.
pub fn named_by(program: &OsStr) -> Option<String> {
    let runtime = program.to_str()?.rsplit_once('/')?.0.split_once(OVER)?.1;
    runtime.starts_with('/').then(|| runtime.to_owned())
}

/// The first of `names` that is installed. That is never this program, which may be installed
/// under the name `runc`.
pub fn find(names: &[impl AsRef<str>]) -> Result<PathBuf> {
    let names = Vec::from_iter(names.iter().map(AsRef::as_ref));
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(env::split_paths(STANDARD_PATH));
    // The working directory may be a bundle.
    let dirs: Vec<PathBuf> = dirs.filter(|dir| dir.is_absolute()).collect();
    let mut candidates = names.iter().flat_map(|name| dirs.iter().map(move |dir| dir.join(name)));
    let usable = |path: &PathBuf| {
        fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
            && !file::is_same(path, Path::new("/proc/self/exe"))
    };
    candidates.find(usable).with_context(|| {
        format!(
            "no container runtime is installed (looked for {}); install runc, or name yours under \
             `runtimes` in rungpu's config",
            names.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn scan(line: &str) -> Call {
        Call::scan(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn only_the_command_is_a_command() {
        for (line, action) in [
            ("--root create --log run state x", Action::Other),
            ("exec x create", Action::Other),
            ("delete run", Action::Delete),
            ("create --help", Action::Other),
            ("--systemd-cgroup create run", Action::Create),
            ("--rootless true run -d create", Action::Run),
            ("--root run update -r create x", Action::Update),
            ("restore --image-path run x", Action::Restore),
        ] {
            assert_eq!(scan(line).action, action, "{line}");
        }
    }

    #[test]
    fn the_log_is_found_as_engines_name_it() {
        let log = scan("--root /r --log /l.json --log-format json create --bundle /b x").log;
        assert_eq!((log.file, log.json), (Some("/l.json".into()), true));
        assert_eq!(scan("--log=journald:x run x").log.file, None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_last_bundle_flag_wins_in_any_spelling(
            flag in "--?(b|bundle)[ =]",
            dir in "create|-b|/[a-z=]{1,5}",
            before in "(--no-pivot |--pid-file -b |-b /old |id )*",
            after in "( --console-socket=/s| --preserve-fds 2| id)*",
        ) {
            let call = scan(&format!("create {before}{flag}{dir}{after}"));
            prop_assert_eq!((call.action, call.bundle), (Action::Create, dir.into()));
        }
    }
}
