//! Which Slurm job a process is in. Its cgroup says so, since a user can change any variable.
//!
//! ```text
//! v1   /slurm[_NODE]/uid_UID/job_NUMBER/step_STEP/...
//! v2   /system.slice/[NODE_]slurmstepd.scope/JOB/step_STEP/user/...
//! ```
//!
//! On v2, JOB is `job_NUMBER`, or since Slurm 26.05 an opaque name. But the step's `slurmstepd` is in
//! `step_STEP/slurm`, where only root can put a process, and has the number in its title.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::cgroupfs::CGROUPS;
use rungpu_linux::life::Life;
use rungpu_linux::processes::{self, ProcessCGroup};
use serde::{Deserialize, Serialize};

use crate::request::LEASE;
use crate::text;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum SlurmStep {
    V1 { job: u32 },
    V2 { cgroup: PathBuf },
}

impl SlurmStep {
    /// `pid` can be `self`.
    pub fn of(pid: impl Display) -> Option<Self> {
        Self::among(&processes::cgroups(pid)?)
    }

    pub fn among(memberships: &[ProcessCGroup]) -> Option<Self> {
        memberships.iter().find_map(|cgroup| {
            let names = Vec::from_iter(cgroup.pathname.strip_prefix('/')?.split('/'));
            if cgroup.controllers.is_empty() { Self::in_v2(&names) } else { Self::in_v1(&names) }
        })
    }

    fn in_v1(names: &[&str]) -> Option<Self> {
        let [top, _user, job, step, ..] = names else { return None };
        let is_slurms = *top == "slurm" || top.starts_with("slurm_");
        if !is_slurms || !step.starts_with("step_") {
            return None;
        }
        Some(Self::V1 { job: text::number(job.strip_prefix("job_")?)? })
    }

    fn in_v2(names: &[&str]) -> Option<Self> {
        let scope = names.iter().position(|name| name.ends_with("slurmstepd.scope"))?;
        let to_step = names.get(..scope + 3)?;
        // Beneath their own systemd, users name cgroups as they like.
        let is_users_own = to_step.iter().any(|name| name.starts_with("user@"));
        if is_users_own || !to_step.last()?.starts_with("step_") {
            return None;
        }
        Some(Self::V2 { cgroup: to_step.iter().collect() })
    }

    /// Fails if the runtime has moved a container out of this step.
    pub fn ensure_has(&self, container: &Life) -> Result<()> {
        let pid = container.pid().context("cannot find the container's process")?;
        ensure!(
            Self::of(pid).as_ref() == Some(self),
            "the container's cgroup is outside its Slurm job, so it would outlive the job; remove \
             linux.cgroupsPath from config.json, or start it under `rungpuctl run` with {LEASE}"
        );
        Ok(())
    }

    /// `None` if the cgroup's path does not have it, and procfs hides root's processes from us.
    pub fn job_number(&self) -> Option<u32> {
        match self {
            Self::V1 { job } => Some(*job),
            Self::V2 { cgroup } => {
                let job = cgroup.parent().and_then(Path::file_name).and_then(|name| name.to_str());
                if let Some(number) = job.and_then(|job| text::number(job.strip_prefix("job_")?)) {
                    return Some(number);
                }
                let procs = Path::new(CGROUPS).join(cgroup).join("slurm/cgroup.procs");
                let title = |pid| Some(processes::command_line(text::number(pid)?)?.join(" "));
                let pids = fs::read_to_string(procs).ok()?;
                pids.lines().filter_map(title).find_map(|title| number_in_title(&title))
            }
        }
    }
}

/// A title is `slurmstepd: [12.batch]`.
fn number_in_title(title: &str) -> Option<u32> {
    let (number, _step) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    text::number(number)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn step_in(memberships: &str) -> Option<SlurmStep> {
        SlurmStep::among(&processes::parse_cgroups(memberships.as_bytes()).unwrap())
    }

    #[test]
    fn the_cgroups_of_each_release_are_recognized() {
        let v2 = |cgroup: &str| Some(SlurmStep::V2 { cgroup: cgroup.into() });
        for (memberships, step) in [
            (
                "4:memory:/\n5:devices:/slurm/uid_7/job_12/step_batch\n",
                Some(SlurmStep::V1 { job: 12 }),
            ),
            (
                "6:freezer:/slurm_n1/uid_7/job_3/step_0/task_0/c\n0::/",
                Some(SlurmStep::V1 { job: 3 }),
            ),
            (
                "0::/system.slice/slurmstepd.scope/job_12/step_extern/user/task_special",
                v2("system.slice/slurmstepd.scope/job_12/step_extern"),
            ),
            (
                "5:devices:/\n0::/hpc.slice/n1_slurmstepd.scope/s53XMB0J5DCK00/step_0/user/task_0",
                v2("hpc.slice/n1_slurmstepd.scope/s53XMB0J5DCK00/step_0"),
            ),
            ("0::/system.slice/slurmstepd.scope/system", None),
            ("0::/system.slice/slurmd.service", None),
            ("5:devices:/slurm/uid_7/job_12", None),
            ("5:devices:/docker/uid_7/job_12/step_0", None),
            ("0::/user.slice/user-7.slice/user@7.service/slurmstepd.scope/job_1/step_0/user", None),
        ] {
            assert_eq!(step_in(memberships), step, "{memberships}");
        }
    }

    #[test]
    fn a_number_in_the_path_needs_no_look_at_roots_processes() {
        let number = |job: &str| {
            step_in(&format!("0::/system.slice/slurmstepd.scope/{job}/step_0/user"))?.job_number()
        };
        assert_eq!([number("job_12"), number("s53XMB0J5DCK00")], [Some(12), None]);
    }

    #[test]
    fn only_a_steps_title_has_a_number() {
        let titles = ["[12.batch]\0\0", "[12.0+1 stepmgr]", "[12:namespace]", "infinity"];
        let numbers = titles.map(|title| number_in_title(&format!("slurmstepd: {title}")));
        assert_eq!(numbers, [Some(12), Some(12), None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_cgroups_beneath_a_step_change_nothing(
            job: u32,
            beneath in "(/(job_1|step_0|slurmstepd.scope|user@1.service|[a-z:]{1,4})){0,5}",
        ) {
            let v1 = format!("5:devices:/slurm/uid_7/job_{job}/step_0{beneath}");
            prop_assert_eq!(step_in(&v1), Some(SlurmStep::V1 { job }));
            let cgroup = format!("system.slice/slurmstepd.scope/job_{job}/step_0");
            let v2 = format!("0::/{cgroup}{beneath}");
            prop_assert_eq!(step_in(&v2), Some(SlurmStep::V2 { cgroup: cgroup.into() }));
        }
    }
}
