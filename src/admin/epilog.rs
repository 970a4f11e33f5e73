//! Ending what a Slurm job has left behind, for Slurm's `Epilog`.
//!
//! If this fails, Slurm drains the node. So of the records only root's can make it fail: they are
//! those of the daemons' containers, and root has verified the number in them.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use rungpu_linux::cgroup::CgroupId;
use rungpu_linux::cgroupfs::CGROUPS;
use rungpu_linux::{processes, user};
use rungpu_runtime::share::history;
use rungpu_runtime::share::lease::job;
use rungpu_runtime::share::lease::ledger::ended::Ending;
use rungpu_runtime::share::lease::ledger::{Entry, Ledger};
use rungpu_runtime::state::EPILOG;
use rungpu_runtime::state::json::{self, Format};
use serde::{Deserialize, Serialize};

use super::ending::{self, Enforcer, KILL_PATIENCE, Verdict};
use super::outbox::Outbox;

/// When Slurm last got as far as calling us. A site's own epilog can be any program, so only this
/// tells `doctor` that it does.
#[derive(Deserialize, Serialize)]
struct LastRun {
    at: SystemTime,
}

impl Format for LastRun {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4096;
}

/// `None` if it has not since the boot.
pub fn last_run() -> Option<SystemTime> {
    json::read::<LastRun>(EPILOG).ok().map(|run| run.at)
}

fn note_run() {
    if let Err(error) = json::write(EPILOG, &LastRun { at: SystemTime::now() }) {
        log::debug!("{error:#}");
    }
}

fn is_called_by_slurm() -> bool {
    processes::lineage(std::process::id()).any(|pid| processes::name(pid).starts_with("slurm"))
}

/// Returns once the GPUs of that job's containers are free.
pub fn end_slurm_job(number: u32, why: Option<&str>, enforcer: &Enforcer) -> Result<()> {
    ensure!(user::is_admin(), "only root can end the containers of a Slurm job; use scancel");
    let ledger = Ledger::open()?;
    if !enforcer.is_dry_run && is_called_by_slurm() {
        note_run();
    }
    let reason = match why {
        Some(why) => format!("its Slurm job {number} is over ({why})"),
        None => format!("its Slurm job {number} is over"),
    };
    let mut outbox = Outbox::new(enforcer.loaded, &ledger);
    let ended = end_leases(&ledger, number, &reason, enforcer, &mut outbox);
    outbox.finish();
    ended?;
    if !enforcer.is_dry_run {
        history::collect_if_root(&ledger);
    }
    end_cgroups_beneath_steps(number, enforcer)
}

fn end_leases(
    ledger: &Ledger,
    number: u32,
    reason: &str,
    enforcer: &Enforcer,
    outbox: &mut Outbox,
) -> Result<()> {
    // These go first, so that no `rungpuctl run` is left for another container to join.
    let users = leases_of(ledger, number, |uid| uid != 0)?;
    if let Err(error) = end(ledger, &users, reason, enforcer, outbox) {
        log::warn!("{error:#}");
    }
    loop {
        let roots = leases_of(ledger, number, |uid| uid == 0)?;
        end(ledger, &roots, reason, enforcer, outbox)?;
        if roots.is_empty() || enforcer.is_dry_run {
            return Ok(());
        }
    }
}

/// On cgroup v1 a step's cgroup is its user's, so a rootless runc makes one beneath it for the
/// container. Slurm kills only what is in the step's own, and such a container has no lease.
fn end_cgroups_beneath_steps(number: u32, enforcer: &Enforcer) -> Result<()> {
    let pattern = format!("{CGROUPS}/freezer/slurm*/uid_*/job_{number}/step_*/*/");
    for path in glob::glob(&pattern)?.flatten() {
        let Some(cgroup) = CgroupId::at(&path).filter(CgroupId::is_populated) else { continue };
        let verb = if enforcer.is_dry_run { "Would end" } else { "Ending" };
        enforcer.announce(&format!("{verb} what Slurm has left in {}.", path.display()));
        if !enforcer.is_dry_run {
            kill_members(&cgroup, &path)?;
        }
    }
    Ok(())
}

/// They have had their SIGTERM from Slurm, through the runtime.
fn kill_members(cgroup: &CgroupId, path: &Path) -> Result<()> {
    ensure!(
        processes::kill_all(KILL_PATIENCE, || cgroup.processes()).is_ok(),
        "the processes in {} were killed and have not ended, so they keep the job's GPUs; look in \
         `dmesg`",
        path.display()
    );
    Ok(())
}

/// `is_writer` says whose files are meant.
fn leases_of(ledger: &Ledger, number: u32, is_writer: fn(u32) -> bool) -> Result<Vec<Entry>> {
    let mut entries = ledger.everyone()?;
    entries.retain(|entry| entry.slurm_job() == Some(number) && is_writer(entry.uid));
    Ok(entries)
}

fn end(
    ledger: &Ledger,
    leases: &[Entry],
    reason: &str,
    enforcer: &Enforcer,
    outbox: &mut Outbox,
) -> Result<()> {
    let verdict = |job| Verdict { job, ending: Ending::Evicted, reason: reason.into() };
    let verdicts = job::jobs(leases).into_iter().map(verdict).collect();
    ending::carry_out(ledger, verdicts, enforcer, outbox)
}
