//! A Slurm job's IMEX channels, through which its GPUs share memory with those of other nodes.

use std::path::Path;

use anyhow::{Result, bail};
use rungpu_linux::{devices, file};

use super::{Scheduled, Tie};
use crate::config::Scheduler;
use crate::makes::nvidia::nodes::IMEX_DIR;
use crate::share::lease::ledger::Lease;
use crate::text;

impl Scheduled {
    /// The channels of a container that asks for these. If it names none, it gets the one that a
    /// program in its job would use, which is the lowest.
    pub fn imex_channels(&self, asked: &[u32], run: Option<&Lease>) -> Result<Vec<u32>> {
        let jobs = match (&self.tie, run) {
            _ if self.scheduler != Scheduler::Slurm => return Ok(asked.into()),
            (Tie::Lease, Some(run)) => run.terms().imex_channels.clone(),
            _ => self.own_imex_channels(),
        };
        if let Some(other) = asked.iter().find(|channel| !jobs.contains(channel)) {
            bail!(
                "the container asks for the IMEX channel {other}, which is not its job's; ask for \
                 none, and it gets the one that Slurm has given the job"
            );
        }
        Ok(if asked.is_empty() { jobs.into_iter().take(1).collect() } else { asked.into() })
    }

    /// Those of the job that we were called in. Slurm shows a job only its own nodes, or has its
    /// cgroup deny the others.
    pub fn own_imex_channels(&self) -> Vec<u32> {
        if self.step().is_none() {
            return Vec::new();
        }
        let mut names = file::names(IMEX_DIR);
        names.retain(|name| devices::may_open(Path::new(IMEX_DIR).join(name)));
        let number = |name: &String| text::number(name.strip_prefix("channel")?);
        let mut channels = Vec::from_iter(names.iter().filter_map(number));
        channels.sort_unstable();
        channels
    }
}
