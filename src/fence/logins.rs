//! The fence: the filter on the cgroup that has every login.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rungpu_linux::cgroup_programs;
use rungpu_linux::cgroupfs::Cgroupfs;
use rungpu_linux::device_filter::{self, Gate};
use rungpu_linux::file;
use rungpu_runtime::state::GREETING;

pub const SLICE: &str = "/sys/fs/cgroup/user.slice";
const PROGRAM: &str = "rungpu_fence";

const HOW_TO_GET_A_GPU: &str = "
On this server you can use only the GPUs that you have asked for.

    rungpuctl top                         shows who has which GPU
    rungpuctl run -n 1                    opens a shell with one
    rungpuctl run -n 2 -- python x.py     runs a program with two

";

pub(super) fn is_fenced() -> Result<bool> {
    let Some(slice) = open_slice() else { return Ok(false) };
    cgroup_programs::has(slice.as_fd(), PROGRAM)
        .with_context(|| format!("cannot list the filters of {SLICE}"))
}

/// One call of the kernel's replaces the filter, so no GPU is ever open to two holders in turn.
pub(super) fn fence(gates: &[Gate]) -> Result<()> {
    if !Path::new(SLICE).exists() {
        let started = file::program("systemctl").args(["start", "user.slice"]).status();
        ensure!(started.is_ok_and(|status| status.success()), "cannot start user.slice");
    }
    let slice = open_slice().with_context(|| format!("cannot open {SLICE}"))?;
    cgroup_programs::set(slice.as_fd(), PROGRAM, &device_filter::gated(gates))
        .with_context(|| format!("cannot attach the fence to {SLICE}"))?;
    if !Path::new(GREETING).exists()
        && let Err(error) = greet()
    {
        log::warn!("logins are not told of the fence: cannot write {GREETING}: {error}");
    }
    Ok(())
}

pub(super) fn unfence() -> Result<()> {
    let _ = fs::remove_file(GREETING);
    let Some(slice) = open_slice() else { return Ok(()) };
    cgroup_programs::remove(slice.as_fd(), PROGRAM)
        .with_context(|| format!("cannot take the fence from {SLICE}"))
}

fn greet() -> std::io::Result<()> {
    let path = Path::new(GREETING);
    file::create_dir(path.parent().unwrap_or(path), 0o755)?;
    file::replace(path, HOW_TO_GET_A_GPU.as_bytes(), None)
}

/// `None` also for the root of a system container, who may not look at filters.
fn open_slice() -> Option<File> {
    let slice = File::open(SLICE).ok().filter(|_| !rungpu_linux::user::is_rootless())?;
    (Cgroupfs::of(&slice) == Some(Cgroupfs::V2)).then_some(slice)
}
