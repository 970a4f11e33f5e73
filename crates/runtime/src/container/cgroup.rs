//! Changing which devices a live container can open, without its runtime.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::cgroup::DeviceCgroup;
use rungpu_linux::cgroup_programs::{raise_memlock_limit, swap};
use rungpu_linux::device_filter::{self, Instruction, Rule};
use rungpu_linux::sys::bpf;
use rungpu_linux::{processes, user};

use super::change::Change;
use super::process::Process;
use super::systemd::Scope;
use crate::logging::TO_USER;

/// The cgroup that decides which devices a container can open.
pub struct Cgroup {
    pub path: PathBuf,
    pub unified: bool,
}

impl Cgroup {
    /// `None` if the container has none of its own: a rootless one often stays in its caller's.
    pub fn of(process: &Process) -> Result<Option<Self>> {
        let Some(cgroup) = DeviceCgroup::of(process.pid, &process.cgroups()?) else {
            return Ok(None);
        };
        // A process that has run for a while may have children with mounts of their own, and one
        // may have ended since it was listed.
        let is_its_own = |&pid: &u32| {
            processes::lineage(pid).any(|pid| process.has_member(pid))
                || fs::read_link(format!("/proc/{pid}/ns/pid")).is_err()
        };
        let has_no_others = cgroup.members.iter().all(is_its_own);
        Ok(has_no_others.then_some(Self { path: cgroup.path, unified: cgroup.unified }))
    }

    /// Whether there is any device that it may not open.
    pub fn is_filtered(&self) -> Result<bool> {
        if !self.unified {
            let allowed = fs::read_to_string(self.path.join("devices.list"))?;
            return Ok(!allowed.starts_with("a *:* rwm"));
        }
        let has_program =
            |path: &Path| anyhow::Ok(!bpf::query(File::open(path)?.as_fd())?.ids.is_empty());
        Ok(has_program(&self.path)? || self.scope().map_or(Ok(false), has_program)?)
    }

    /// Under systemd, crun puts the container one level beneath its scope.
    fn scope(&self) -> Option<&Path> {
        let parent = self.path.parent().filter(|_| self.path.ends_with("container"));
        parent.filter(|scope| scope.extension().is_some_and(|suffix| suffix == "scope"))
    }

    /// `rules` are the spec's.
    pub fn change(&self, change: &Change, rules: &[Rule]) -> Result<()> {
        let scope = self.scope();
        // First, because it may attach a new program of its own.
        if let Err(error) = tell_systemd(scope.unwrap_or(&self.path), change, rules) {
            // Its next reload would give the container GPUs that others hold.
            if !change.deny.is_empty() {
                return Err(error.context("cannot take GPUs out of the container's unit"));
            }
            log::warn!(
                target: TO_USER,
            "the container will lose its GPUs at the next `systemctl daemon-reload`: {error:#}"
            );
        }
        let allowed =
            scope.into_iter().chain([&*self.path]).try_for_each(|cgroup| match self.unified {
                true => replace_programs(cgroup, change, rules),
                false => write_rules(cgroup, change),
            });
        match allowed {
            // Then the runtime could not restrict devices either.
            Err(error) if is_denied(&error) && user::is_rootless() => Ok(()),
            allowed => allowed
                .with_context(|| format!("cannot set the allowed GPUs in {}", self.path.display())),
        }
    }
}

fn tell_systemd(cgroup: &Path, change: &Change, rules: &[Rule]) -> Result<()> {
    let Some(scope) = Scope::of(cgroup) else { return Ok(()) };
    // A reload would put back a pinned program as the runtime made it. Pinning ours in its place
    // would not do, since crun refuses an update whose rules do not make the pinned program. So the
    // cgroup gets a copy, which systemd leaves alone because it did not attach it.
    let pinned = scope.pinned_programs()?;
    for program in &pinned {
        attach_copy(cgroup, program, rules)
            .with_context(|| format!("cannot copy the device program {}", program.display()))?;
    }
    // Only now, or a reload could leave the container with no filter at all.
    if !pinned.is_empty() {
        scope.forget_pinned_programs()?;
    }
    scope.change_list(change)
}

fn attach_copy(cgroup: &Path, pinned: &Path, rules: &[Rule]) -> io::Result<()> {
    raise_memlock_limit();
    let original = bpf::open_pinned(pinned)?;
    let copy = bpf::load(&instructions_of(original.as_fd(), rules)?)?;
    bpf::attach(File::open(cgroup)?.as_fd(), copy.as_fd(), bpf::ALLOW_MULTI, None)
}

fn write_rules(cgroup: &Path, change: &Change) -> Result<()> {
    for (file, devices) in [("devices.deny", &change.deny), ("devices.allow", &change.allow)] {
        let mut rules = File::options().write(true).open(cgroup.join(file))?;
        // The kernel takes one rule from each write.
        for number in devices {
            rules.write_all(format!("c {number} rwm").as_bytes())?;
        }
    }
    Ok(())
}

/// Every attached program must allow a device, so attaching one more could grant nothing.
fn replace_programs(cgroup: &Path, change: &Change, rules: &[Rule]) -> Result<()> {
    let cgroup = File::open(cgroup)?;
    let attached = bpf::query(cgroup.as_fd()).context("cannot list its device programs")?;
    raise_memlock_limit();
    for id in attached.ids {
        let old = bpf::open(id).context("cannot open its device program")?;
        let instructions = instructions_of(old.as_fd(), rules)?;
        let denying = device_filter::deciding(false, &change.deny, &instructions);
        let new = bpf::load(&device_filter::deciding(true, &change.allow, &denying));
        let new = new.context("cannot load a device program")?;
        swap(cgroup.as_fd(), old.as_fd(), new.as_fd(), attached.flags)
            .context("cannot replace its device program")?;
    }
    Ok(())
}

/// A hardened kernel does not let a program be read. The runtime made it from the spec's `rules`.
fn instructions_of(program: BorrowedFd, rules: &[Rule]) -> io::Result<Vec<Instruction>> {
    Ok(bpf::instructions(program)?.unwrap_or_else(|| device_filter::from_rules(rules)))
}

fn is_denied(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem))
}
