//! Keeping a container's GPUs through the runtime's `update`.
//!
//! Podman sends its own list of devices with every update, and that has none of ours. runc ignores
//! the list, but crun applies it. So for a container that we have served, crun does not get to see it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rungpu_linux::device_filter::Rule;
use rungpu_linux::file;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::oci::bundle::{Bundle, SPEC_NAME};
use crate::oci::runtime::Call;
use crate::oci::state::State;
use crate::oci::update::{self, STDIN, Update};
use crate::{container, text};

/// That of `config.json`, of which the resources are a part.
const MAX_SIZE: usize = 16 << 20;

/// The command that carries out the update in `args`. What is wrong with that is left for the
/// runtime to say.
pub fn command(runtime: &Path, call: &Call, args: &[OsString]) -> Result<Command> {
    let mut command = Command::new(runtime);
    let mut args = args.to_vec();
    if let Some(update) = Update::scan(&args, call.global_flags)
        && let Some(resources) = resources_to_pass(runtime, call, &args, &update)?
    {
        // crun would take `-` for /dev/stdin, which not every host has.
        args.splice(update.file_arguments, ["--resources=/proc/self/fd/0".into()]);
        command.stdin(in_memory(&resources).context("cannot pass the resources on")?);
    }
    command.args(args);
    Ok(command)
}

/// `None` if the runtime can read them for itself.
fn resources_to_pass(
    runtime: &Path,
    call: &Call,
    args: &[OsString],
    update: &Update,
) -> Result<Option<Vec<u8>>> {
    let is_stdin = update.file == Path::new(STDIN);
    let resources = if is_stdin {
        file::read_limited(io::stdin(), MAX_SIZE)
    } else if let Ok(source) = File::open(&update.file) {
        file::read_limited(source, MAX_SIZE)
    } else {
        return Ok(None);
    };
    let resources = resources
        .with_context(|| format!("cannot read the resources in {}", update.file.display()))?;

    let mut text = text::decode(&resources).into_owned();
    if let Some(rules) = update::device_rules(&text)
        && let Some(state) = state_of(&update.id, runtime, args.iter().take(call.global_flags))
        && container::has_our_mounts(state.pid)
    {
        if !has_these_rules(&state.bundle, &rules) {
            log::warn!(
                "the list of devices in this update is not applied, because it would change which \
                 GPUs the container has; use `rungpuctl attach` or `detach` for those, and restart \
                 the container for other devices"
            );
        }
        update::remove_device_rules(&mut text);
        return Ok(Some(text.into_bytes()));
    }
    let can_be_read_again = !is_stdin && update.file.is_file();
    Ok((!can_be_read_again).then_some(resources))
}

/// `None` if the runtime does not know the container.
fn state_of<'a>(
    id: &OsStr,
    runtime: &Path,
    global_flags: impl Iterator<Item = &'a OsString>,
) -> Option<State> {
    let output = Command::new(runtime).args(global_flags).arg("state").arg(id).output().ok()?;
    State::read(&*output.stdout).ok()
}

/// Whether `rules` only repeat those of the bundle, with the shim's edits or without them.
fn has_these_rules(bundle: &Path, rules: &[Rule]) -> bool {
    let Ok(mut bundle) = Bundle::open(bundle, Path::new(SPEC_NAME)) else { return false };
    let has_them = |bundle: &Bundle| bundle.container("").is_ok_and(|it| it.device_rules == rules);
    has_them(&bundle) || bundle.revoke().is_ok() && has_them(&bundle)
}

fn in_memory(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("resources", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    file.rewind()?;
    Ok(file)
}
