//! The commands of `bpf(2)` that replace a cgroup's device program.
//!
//! Each struct is a prefix of its member of `union bpf_attr`, with no padding: the kernel takes
//! the rest as zero. Where it writes back beyond that prefix, the struct has room.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::device_filter::Instruction;

const PROG_LOAD: i32 = 5;
const OBJ_GET: i32 = 7;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
pub const ALLOW_MULTI: u32 = 1 << 1;
const REPLACE: u32 = 1 << 2;
/// The most programs of one type that the kernel attaches to a cgroup.
const MAX_PROGRAMS: u32 = 64;
const NAME_SIZE: usize = 16;

/// The device programs of a cgroup.
pub struct Attached {
    pub ids: Vec<u32>,
    pub flags: u32,
}

#[repr(C)]
struct GetInfo {
    bpf_fd: RawFd,
    info_len: u32,
    info: u64,
}

pub fn query(cgroup: BorrowedFd) -> io::Result<Attached> {
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        target_fd: RawFd,
        attach_type: u32,
        query_flags: u32,
        attach_flags: u32,
        prog_ids: u64,
        prog_cnt: u32,
        /// Up to `revision`, which newer kernels write whatever size they are given.
        rest: [u32; 9],
    }
    let mut ids = vec![0u32; MAX_PROGRAMS as usize];
    let mut query = Query {
        target_fd: cgroup.as_raw_fd(),
        attach_type: ATTACH_TYPE_CGROUP_DEVICE,
        prog_ids: ids.as_mut_ptr() as u64,
        prog_cnt: MAX_PROGRAMS,
        ..Default::default()
    };
    // SAFETY: `prog_ids` has room for `prog_cnt` ids.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    ids.truncate(query.prog_cnt as usize);
    Ok(Attached { ids, flags: query.attach_flags })
}

pub fn open(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attribute holds no pointer, and the command returns a new descriptor.
    unsafe { bpf(PROG_GET_FD_BY_ID, &mut [id]).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// The program that is pinned at `path`, in a bpffs.
pub fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attribute = [path.as_ptr() as u64];
    // SAFETY: the attribute points to a C string that outlives the call, and the command returns
    // a new descriptor.
    unsafe { bpf(OBJ_GET, &mut attribute).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// A program's instructions, or `None` where the kernel hides them (`bpf_jit_harden`).
pub fn instructions(program: BorrowedFd) -> io::Result<Option<Vec<Instruction>>> {
    #[repr(C)]
    #[derive(Default)]
    struct Info {
        identity: [u32; 4],
        jited_prog_len: u32,
        xlated_prog_len: u32,
        jited_prog_insns: u64,
        xlated_prog_insns: u64,
    }
    let read_into = |buffer: &mut [Instruction]| -> io::Result<Info> {
        let mut info = Info {
            xlated_prog_len: length(size_of_val(buffer))?,
            xlated_prog_insns: buffer.as_mut_ptr() as u64,
            ..Default::default()
        };
        let mut request = GetInfo {
            bpf_fd: program.as_raw_fd(),
            info_len: length(size_of::<Info>())?,
            info: &raw mut info as u64,
        };
        // SAFETY: `info` and `buffer` outlive the call, and each comes with its size.
        unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
        Ok(info)
    };
    let size = read_into(&mut [])?.xlated_prog_len as usize;
    let mut buffer = vec![Instruction::default(); size / size_of::<Instruction>()];
    let hidden = buffer.is_empty() || read_into(&mut buffer)?.xlated_prog_insns == 0;
    Ok((!hidden).then_some(buffer))
}

pub fn has_name(program: BorrowedFd, name: &str) -> io::Result<bool> {
    #[repr(C)]
    #[derive(Default)]
    struct Info {
        /// The kernel fills no buffer whose length in here is zero.
        before_name: [u64; 8],
        name: [u8; NAME_SIZE],
    }
    let mut info = Info::default();
    let mut request = GetInfo {
        bpf_fd: program.as_raw_fd(),
        info_len: length(size_of::<Info>())?,
        info: &raw mut info as u64,
    };
    // SAFETY: `info` outlives the call, comes with its size, and holds no pointer.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(info.name == padded(name))
}

pub fn load(program: &[Instruction]) -> io::Result<OwnedFd> {
    load_as("", program)
}

/// A name has letters and `_`, and at most 15 of them.
pub fn load_as(name: &str, program: &[Instruction]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        prog_type: u32,
        insn_cnt: u32,
        insns: u64,
        license: u64,
        /// From `log_level` to `prog_flags`.
        unused: [u32; 6],
        prog_name: [u8; NAME_SIZE],
    }
    let mut load = Load {
        prog_type: PROG_TYPE_CGROUP_DEVICE,
        insn_cnt: length(program.len())?,
        insns: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
        unused: [0; 6],
        prog_name: padded(name),
    };
    // SAFETY: the kernel reads `insn_cnt` instructions and a C string, and returns a new
    // descriptor that nothing else owns.
    unsafe { bpf(PROG_LOAD, &mut load).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Attaches `program`, in one step in the place of `replaced` if that is given (Linux 5.6).
pub fn attach(
    cgroup: BorrowedFd,
    program: BorrowedFd,
    flags: u32,
    replaced: Option<BorrowedFd>,
) -> io::Result<()> {
    let flags = flags | replaced.map_or(0, |_| REPLACE);
    change(PROG_ATTACH, cgroup, program, flags, replaced)
}

pub fn detach(cgroup: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    change(PROG_DETACH, cgroup, program, 0, None)
}

fn change(
    command: i32,
    cgroup: BorrowedFd,
    program: BorrowedFd,
    flags: u32,
    replaced: Option<BorrowedFd>,
) -> io::Result<()> {
    #[repr(C)]
    struct Attach {
        target_fd: RawFd,
        attach_bpf_fd: RawFd,
        attach_type: u32,
        attach_flags: u32,
        replace_bpf_fd: RawFd,
    }
    let mut attach = Attach {
        target_fd: cgroup.as_raw_fd(),
        attach_bpf_fd: program.as_raw_fd(),
        attach_type: ATTACH_TYPE_CGROUP_DEVICE,
        attach_flags: flags,
        replace_bpf_fd: replaced.map_or(0, |fd| fd.as_raw_fd()),
    };
    // SAFETY: the attribute holds no pointer, and these commands write nothing back.
    unsafe { bpf(command, &mut attach) }.map(drop)
}

fn padded(name: &str) -> [u8; NAME_SIZE] {
    std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0))
}

fn length(length: usize) -> io::Result<u32> {
    u32::try_from(length).map_err(io::Error::other)
}

/// # Safety
///
/// `attribute` has the layout that `command` expects, and its pointers are valid for it.
unsafe fn bpf<T>(command: i32, attribute: &mut T) -> io::Result<RawFd> {
    let pointer = std::ptr::from_mut(attribute);
    // SAFETY: the caller vouches for the content, and the size is that of the value.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, pointer, size_of::<T>()) };
    RawFd::try_from(super::checked(result)?).map_err(io::Error::other)
}
