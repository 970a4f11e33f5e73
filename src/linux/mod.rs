//! Linux itself: files, paths inside a root, users, processes, system calls and binary formats.
//!
//! Most of what the parsers here read comes from an image. So none of them may panic, and every
//! length that is taken from the input is bounded.

pub mod cgroup;
pub mod cgroupfs;
pub mod clock;
pub mod device_filter;
pub mod devices;
pub mod elf;
pub mod file;
pub mod ld_cache;
pub mod ld_conf;
pub mod life;
pub mod mountinfo;
pub mod pci;
pub mod processes;
pub mod stderr;
pub mod sys;
pub mod tree;
pub mod user;

use std::fs;
use std::sync::LazyLock;

pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    ID.trim()
}
