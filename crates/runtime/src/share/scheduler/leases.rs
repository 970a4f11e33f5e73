//! What is recorded of a request in a job.

use anyhow::{Context, Result};

use super::slurm::SlurmStep;
use super::{Asking, Scheduled, Tie};
use crate::config::Scheduler;
use crate::logging::TO_USER;
use crate::request::COUNT;
use crate::share::lease::ledger::{Lease, Ledger};
use crate::share::lease::rules::Want;

#[derive(Clone, Copy, PartialEq)]
pub enum LeaseNeed {
    /// The scheduler limits it and ends it.
    Never,
    IfItGetsGpus,
    /// The epilog finds a daemon's container by its lease, even in a job without GPUs.
    Always,
}

impl Scheduled {
    pub fn lease_need(&self, asking: Asking, want: &Want) -> Result<LeaseNeed> {
        if asking.container.is_none() || asking.run.is_some() {
            return Ok(LeaseNeed::Always);
        }
        if !matches!(self.tie, Tie::Cgroup(_)) {
            return Ok(LeaseNeed::IfItGetsGpus);
        }
        // Inside its job, it needs a lease only to be kept apart from the job's other containers.
        let takes_a_part = want.count.is_some_and(|count| count < want.candidates.len());
        if !takes_a_part && want.share.is_none() {
            return Ok(LeaseNeed::Never);
        }
        if Ledger::open()?.is_writable() {
            return Ok(LeaseNeed::IfItGetsGpus);
        }
        log::warn!(
                   target: TO_USER,
                   "another container of this job may get the same GPUs, since only the group `rungpu` \
                    can keep counts apart; name them in {} instead of {COUNT}",
        asking.host.vendor.names().variable
               );
        Ok(LeaseNeed::Never)
    }

    /// The number of its Slurm job. For a container that joins a run we look for ourselves, since
    /// the run's record is its user's word.
    pub fn slurm_job(&self, run: Option<&Lease>) -> Result<Option<u32>> {
        match (&self.tie, run) {
            (Tie::Cgroup(Some(step)), _) => Ok(step.job_number()),
            (Tie::Lease, Some(run)) if self.scheduler == Scheduler::Slurm => {
                let number_of = |(pid, _start)| SlurmStep::of(pid)?.job_number();
                let number = run.life().living().into_iter().find_map(number_of).context(
                    "the `rungpuctl run` of RUNGPU_LEASE is in no Slurm job that we can find, so \
                     nothing would end this container; start it inside a job",
                )?;
                Ok(Some(number))
            }
            _ => Ok(None),
        }
    }
}
