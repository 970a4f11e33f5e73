//! Which jobs a person means, and which they may end or extend.

use anyhow::{Result, bail};
use rungpu_linux::user;
use rungpu_runtime::config::Config;
use rungpu_runtime::driver::Host;
use rungpu_runtime::makes;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::share::lease::job::{self, Job};
use rungpu_runtime::share::lease::naming::Match;
use rungpu_runtime::text::Quoted;

use super::history::History;

/// Those that a person means by this name or id. If some of them are the caller's own, only those
/// are meant.
pub fn find<'a>(jobs: &[Job<'a>], name: &str) -> Result<Vec<Job<'a>>> {
    let (mut found, how) = job::named(jobs, name);
    // Whoever types the name of a job that has ended does not mean the id that begins like it.
    if how == Some(Match::StartOfContainerId) && History::open()?.has_name(name)? {
        found.clear();
    }
    if found.iter().any(is_callers) {
        found.retain(is_callers);
    }
    Ok(found)
}

/// The same, but finding none is an error.
pub fn named<'a>(jobs: &[Job<'a>], name: &str, config: &Config) -> Result<Vec<Job<'a>>> {
    let found = find(jobs, name)?;
    if found.is_empty() {
        ensure_is_no_gpu(jobs, name, &makes::last_known(config))?;
        bail!("no job has the name or id {} (see `rungpuctl status`)", Quoted(name));
    }
    Ok(found)
}

/// For a name that no job has. `status` shows a GPU's index in its first column.
pub fn ensure_is_no_gpu(jobs: &[Job], name: &str, host: &Host) -> Result<()> {
    let Some(gpu) = host.devices().find(|device| device.to_string() == name) else { return Ok(()) };
    let has_it = |job: &&Job| !job.is_waiting() && job.leases().any(|lease| lease.names(&gpu));
    let holders = Vec::from_iter(jobs.iter().filter(has_it));
    if holders.is_empty() {
        bail!("{name} is a GPU and not a job, and no job has it (see `rungpuctl status`)");
    }
    let show =
        |job: &&Job| format!("{} of {} (id {})", job.label(), job.owner().name, job.short_id());
    bail!(
        "{name} is a GPU and not a job; give the name or id of the job that has it: {}",
        Vec::from_iter(holders.iter().take(8).map(show)).join(", ")
    )
}

/// `way_out` follows the advice to give an id.
pub fn only_one<'a>(mut found: Vec<Job<'a>>, name: &str, way_out: &str) -> Result<Job<'a>> {
    if found.len() == 1
        && let Some(job) = found.pop()
    {
        return Ok(job);
    }
    let show = |job: &Job| format!("{} of {}", job.short_id(), job.owner().name);
    bail!(
        "{} jobs have the name or id {}; give one of their ids instead{way_out}: {}",
        found.len(),
        Quoted(name),
        Vec::from_iter(found.iter().take(8).map(show)).join(", ")
    )
}

/// A declared owner gives no rights: the record must be the user's own file. All jobs are root's.
pub fn is_callers(job: &Job) -> bool {
    let us = rustix::process::geteuid().as_raw();
    user::is_admin() || job.leases().any(|lease| lease.uid == us)
}

/// An extension takes no signal, so it is enough that root has found out whose job it is.
pub fn caller_may_extend(job: &Job) -> bool {
    let us = Owner::user(rustix::process::geteuid().as_raw());
    job.owner().is_a_user() && us.key() == job.owner().key()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::samples::{host, run};

    #[test]
    fn a_name_that_two_jobs_have_leads_to_their_ids() {
        let leases = [run(1, "python", &[0]), run(2, "python", &[1])];
        let jobs = job::jobs(&leases);
        let error = only_one(find(&jobs, "python").unwrap(), "python", "").err().unwrap();
        assert!(error.to_string().ends_with(": 0000001 of ann, 0000002 of ann"), "{error}");
        let chosen = only_one(find(&jobs, "0000002").unwrap(), "0000002", "").unwrap();
        assert_eq!(chosen.devices(), ["GPU-1"]);
    }

    #[test]
    fn the_index_of_a_gpu_leads_to_the_job_on_it() {
        let leases = [run(1, "train", &[1])];
        let said = |name| {
            ensure_is_no_gpu(&job::jobs(&leases), name, &host()).map_err(|it| it.to_string())
        };
        assert!(said("1").unwrap_err().ends_with("train of ann (id 0000001)"));
        assert!(said("0").unwrap_err().contains("no job has it"));
        assert_eq!(said("2"), Ok(()));
    }
}
