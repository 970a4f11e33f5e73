//! Whether leases can be recorded, and whether the records agree with what is running.

use std::path::Path;

use rungpu_linux::{processes, user};
use rungpu_runtime::config::Config;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::oci::runtime;
use rungpu_runtime::share::lease::ledger::{Entry, GROUP, Ledger, State, restrictions};
use rungpu_runtime::state::{self, LEASES};
use rungpu_runtime::text;
use rustix::fs::StatVfsMountFlags;

use super::findings::Check;
use super::spelling;
use crate::ways::found::{self, Running};

pub fn check(mut check: Check, vendors: &[Vendor]) {
    let run =
        [LEASES, state::RUN_DIR, "/run"].iter().find_map(|dir| rustix::fs::statvfs(*dir).ok());
    if run.as_ref().is_some_and(|fs| fs.f_flag.contains(StatVfsMountFlags::RDONLY)) {
        let message =
            format!("{} is on a read-only file system, so no lease can be recorded", LEASES);
        check.error(message, format!("findmnt --target {}", state::RUN_DIR));
    } else if run.is_some_and(|fs| fs.f_blocks > 0 && fs.f_bavail == 0) {
        check.error("/run is full, so no lease can be recorded", "du -xsh /run/*");
    }
    let may_write = |ledger: Ledger| ledger.is_writable() || ledger.is_on_read_only_mount();
    if !user::is_admin() && !Ledger::open().is_ok_and(may_write) {
        let message = format!(
            "your counts, shares and `rungpuctl run` will fail, because you may not write to {}; \
             join the group {GROUP}, and log in again",
            LEASES
        );
        let name = state::user_name(user::host_uid());
        check.warning(message, format!("sudo usermod -aG {GROUP} {}", text::shell_word(&name)));
    }
    let entries = match Ledger::open_to_read().and_then(|ledger| ledger.everyone()) {
        Ok(entries) => entries,
        // Removing the directory would hand out GPUs that are in use.
        Err(error) => return check.error(error, format!("ls -la {}", LEASES)),
    };
    let mut unleased = found::served(vendors);
    let is_leased = |pid| {
        entries.iter().flat_map(|entry| &entry.record).any(|record| record.life.includes(pid))
    };
    unleased.retain(|container| !container.gpus.is_empty() && !is_leased(container.pid));
    for Running { pid, gpus } in &unleased {
        let nodes =
            Vec::from_iter(gpus.iter().map(|(vendor, minor)| vendor.node(*minor))).join(", ");
        let message = format!(
            "the container of process {pid} ({}) has {nodes}, but its lease is damaged or missing; \
             restart the container, so that it takes a new one",
            processes::name(*pid)
        );
        check.error(message, format!("ps -o pid,user,cgroup,cmd -p {pid}"));
    }
    for entry in &entries {
        match entry.state {
            State::Damaged => damaged(&mut check, entry, &unleased, vendors),
            State::Stuck(_) => check.warning(
                format!("{} has not ended, and keeps its GPUs", entry.label()),
                "ps -eo pid,stat,wchan,cmd | awk '$2 ~ /D/'",
            ),
            _ => {}
        }
    }
    check.ok(format!("{} leases and waiters", entries.len()));
}

/// The record may be all that keeps a running job's GPUs from being given out again.
fn damaged(check: &mut Check, entry: &Entry, unleased: &[Running], vendors: &[Vendor]) {
    let has_one_open = |pid| {
        let mut open = vendors.iter().flat_map(|vendor| vendor.opened_by(pid));
        open.any(|minor| entry.has_part_of(minor))
    };
    let mut of_containers = unleased.iter().flat_map(|container| &container.gpus);
    let is_in_use = of_containers.any(|(_, minor)| entry.has_part_of(*minor))
        || processes::pids().any(has_one_open);
    let (verdict, fix) = match (user::is_admin(), is_in_use) {
        (false, _) => ("only root can see whether they are in use", "sudo rungpuctl doctor".into()),
        (true, true) => (
            "they are in use, so leave it there until their job has ended",
            "rungpuctl status".into(),
        ),
        (true, false) => ("nothing uses them", format!("rm {}", text::shell_word(&entry.path()))),
    };
    check.error(format!("the damaged record {} keeps its GPUs back; {verdict}", entry.path()), fix);
}

/// What a shared server needs beyond the ledger.
pub fn sharing(mut check: Check, config: &Config) {
    let dir = state::LASTING_DIR;
    if let Some(disk) = [dir, "/var/lib"].iter().find_map(|dir| rustix::fs::statvfs(*dir).ok()) {
        let is_read_only = disk.f_flag.contains(StatVfsMountFlags::RDONLY);
        if is_read_only || disk.f_blocks > 0 && disk.f_bavail == 0 {
            let state = if is_read_only { "read-only" } else { "full" };
            let message = format!(
                "the file system of {dir} is {state}, so drains cannot be changed, and the history \
                 waits in /run; containers start all the same"
            );
            check.warning(message, "df -h /var/lib");
        }
    }
    for pitfall in spelling::quota_pitfalls(config) {
        check.warning(pitfall, "sudoedit /etc/rungpu/config.toml");
    }
    if let Some(program) = config.allocator.notify.first()
        && runtime::find(&[program]).is_err()
    {
        let message = format!("notify names {program}, which is no program, so nobody is notified");
        check.warning(message, format!("ls -l {}", text::shell_word(program)));
    }
    let has_timer = |base| Path::new(base).join("systemd/system/rungpu-enforce.timer").exists();
    if config.limits_time() && !["/usr/lib", "/etc"].into_iter().any(has_timer) {
        let message = "the quotas have time limits, which hold only if something runs `rungpuctl \
                       enforce` every minute; the packages have a timer for that";
        check.warning(message, "apt install ./rungpu_*.deb");
    }
    match restrictions::read() {
        Ok(in_force) => {
            check.ok(format!("{} GPUs are drained or reserved", in_force.current.len()))
        }
        Err(error) => check.error(error, format!("ls -l {dir}")),
    }
}
