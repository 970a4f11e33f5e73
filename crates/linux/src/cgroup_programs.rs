//! The device programs that are attached to a cgroup of version 2. Each of them, and each of those of
//! the cgroups above, must allow an access.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::device_filter::Instruction;
use crate::sys::bpf;

/// Attaches a program beside any others, in the place of the one that has this name.
pub fn set(cgroup: BorrowedFd, name: &str, instructions: &[Instruction]) -> io::Result<()> {
    raise_memlock_limit();
    let mut earlier = named(cgroup, name)?;
    let new = bpf::load_as(name, instructions)?;
    match earlier.pop() {
        Some(old) => swap(cgroup, old.as_fd(), new.as_fd(), bpf::ALLOW_MULTI)?,
        None => bpf::attach(cgroup, new.as_fd(), bpf::ALLOW_MULTI, None)?,
    }
    // On an old kernel, a swap that was interrupted leaves two.
    earlier.iter().try_for_each(|old| bpf::detach(cgroup, old.as_fd()))
}

pub fn remove(cgroup: BorrowedFd, name: &str) -> io::Result<()> {
    named(cgroup, name)?.iter().try_for_each(|program| bpf::detach(cgroup, program.as_fd()))
}

pub fn has(cgroup: BorrowedFd, name: &str) -> io::Result<bool> {
    Ok(!named(cgroup, name)?.is_empty())
}

fn named(cgroup: BorrowedFd, name: &str) -> io::Result<Vec<OwnedFd>> {
    let mut found = Vec::new();
    for id in bpf::query(cgroup)?.ids {
        let program = match bpf::open(id) {
            // systemd has just replaced one of its own.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            program => program?,
        };
        if bpf::has_name(program.as_fd(), name)? {
            found.push(program);
        }
    }
    Ok(found)
}

/// At no moment is the cgroup without a filter.
pub fn swap(cgroup: BorrowedFd, old: BorrowedFd, new: BorrowedFd, flags: u32) -> io::Result<()> {
    if flags & bpf::ALLOW_MULTI == 0 {
        return bpf::attach(cgroup, new, flags, None);
    }
    match bpf::attach(cgroup, new, flags, Some(old)) {
        // Before Linux 5.6.
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            bpf::attach(cgroup, new, flags, None)?;
            bpf::detach(cgroup, old)
        }
        swapped => swapped,
    }
}

/// Before Linux 5.11 all of root's programs count against this limit. The runtimes lift it too.
pub fn raise_memlock_limit() {
    let mut limit = getrlimit(Resource::Memlock);
    let unlimited = Rlimit { current: None, maximum: None };
    limit.current = limit.maximum;
    let _ =
        setrlimit(Resource::Memlock, unlimited).or_else(|_| setrlimit(Resource::Memlock, limit));
}
