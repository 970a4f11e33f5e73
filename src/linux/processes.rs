//! The host's processes, as procfs shows them.

use procfs_core::FromRead;
pub use procfs_core::process::Stat;
use procfs_core::process::StatFlags;

use super::file;
use crate::text;

const SIGKILL_BIT: u64 = 1 << 8;

/// `None` if the process is gone, or hidden from us.
pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_read(&*file::read(format!("/proc/{pid}/stat"), 4096).ok()?).ok()
}

pub fn pids() -> impl Iterator<Item = u32> {
    file::names("/proc").into_iter().filter_map(|name| text::number(&name))
}

pub fn all() -> impl Iterator<Item = (u32, Stat)> {
    pids().filter_map(|pid| Some((pid, stat(pid)?)))
}

/// Whether it is a zombie, with no thread left that could use a device.
pub fn is_dead(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

/// Whether it has SIGKILL pending, or has begun to exit.
pub fn is_dying(stat: &Stat) -> bool {
    stat.signal & SIGKILL_BIT != 0 || stat.flags & StatFlags::PF_EXITING.bits() != 0
}

pub fn name(pid: u32) -> String {
    stat(pid).map_or("?".into(), |stat| stat.comm)
}

pub fn has_gpu_open(pid: u32) -> bool {
    let dir = format!("/proc/{pid}/fd");
    let target = |fd| std::fs::read_link(format!("{dir}/{fd}")).unwrap_or_default();
    file::names(&dir).iter().any(|fd| target(fd).to_string_lossy().starts_with("/dev/nvidia"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_process_cannot_name_itself_dead(
            name in "(\\) Z |[() \n0-9a-z]){0,15}",
            threads in 1..3u32,
            state in "[SZ]",
        ) {
            // One that is being reaped has -1 as its session.
            let line = format!(
                "7 ({name}) {state} 0 -1 -1 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 99{}\n",
                " 0".repeat(30)
            );
            let stat = Stat::from_read(line.as_bytes()).unwrap();
            prop_assert_eq!(is_dead(&stat), state == "Z" && threads == 1);
            prop_assert_eq!((stat.comm, stat.starttime), (name, 99));
        }
    }
}
