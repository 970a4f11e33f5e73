//! The host's processes, as procfs shows them.

use std::io::{self, ErrorKind};

use crate::file;
use crate::format::process_stat::Stat;
use crate::format::text;

pub fn stat(pid: u32) -> io::Result<Stat> {
    let bytes = file::read(format!("/proc/{pid}/stat"), 4096)?;
    Stat::parse(&bytes).ok_or_else(|| ErrorKind::InvalidData.into())
}

pub fn all() -> impl Iterator<Item = (u32, Stat)> {
    let pids = file::names("/proc").into_iter().filter_map(|name| text::number(&name));
    pids.filter_map(|pid| Some((pid, stat(pid).ok()?)))
}

pub fn name(pid: u32) -> String {
    stat(pid).map_or("?".into(), |stat| stat.name)
}

pub fn has_gpu_open(pid: u32) -> bool {
    let dir = format!("/proc/{pid}/fd");
    let target = |fd| std::fs::read_link(format!("{dir}/{fd}")).unwrap_or_default();
    file::names(&dir).iter().any(|fd| target(fd).to_string_lossy().starts_with("/dev/nvidia"))
}
