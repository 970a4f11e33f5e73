//! Which of a GPU's processes are outside every lease on it, and whose they are.

use std::fmt;
use std::time::Duration;

use rungpu_linux::clock::since_boot;
use rungpu_linux::processes::{self, ProcessCGroup};
use rungpu_linux::user;

use crate::gpu::{Computing, Device, OCCUPYING_MEMORY, Usage};
use crate::request::Token;
use crate::share::lease::Owner;
use crate::share::lease::job::Job;
use crate::share::scheduler::SlurmStep;
use crate::text::{self, Span, cut};

#[derive(Clone, Debug)]
pub struct Outsider {
    pub pid: u32,
    /// When it started, in clock ticks. `None` if procfs hides it from us.
    pub start: Option<u64>,
    /// The name of its program. Its arguments may hold secrets, and are never read.
    pub name: String,
    /// The bytes that it has on the GPU.
    pub memory: Option<u64>,
    /// Whether it keeps the GPU working, and not for graphics.
    pub is_working: bool,
    pub home: Home,
    pub owner: Owner,
    /// The id and the name of the job that it is a process of. That job holds other GPUs.
    pub job: Option<(Token, String)>,
}

/// Where a process runs, as its cgroup says.
#[derive(Clone, Debug, PartialEq)]
pub enum Home {
    /// On the host or in a rootless container, as this user.
    User(u32),
    /// In the rootful container with this id or name, whose users are not the host's.
    Container(String),
    /// In a pod or a Slurm job, which are another allocator's business.
    Scheduled,
    Hidden,
}

/// The outsiders on a device. `usage` is what the driver said of it at the moment `asked`, on the boot
/// clock, and `jobs` are all that run.
pub fn on(device: &Device, usage: &Usage, asked: Duration, jobs: &[Job]) -> Vec<Outsider> {
    let mut outsiders = Vec::new();
    let mut has_holders_process = false;
    let leased = || jobs.iter().filter(|job| !job.is_outside());
    let has_it = |job: &&Job| job.leases().any(|lease| lease.overlaps(device));
    let is_held = leased().filter(has_it).any(|job| !job.leases().all(|lease| lease.is_monitor()));
    for process in &usage.processes {
        // One `rungpuctl run` may have been started by another, so a process can be of several jobs.
        let own_jobs = Vec::from_iter(leased().filter(|job| job.includes(process.pid)));
        if own_jobs.iter().any(has_it) {
            has_holders_process = true;
            continue;
        }
        let Some(outsider) = Outsider::look_up(process, asked, own_jobs.last().copied()) else {
            continue;
        };
        let may_be_holders = outsider.home == Home::Hidden && is_held;
        if may_be_holders {
            has_holders_process = true;
        } else {
            outsiders.push((process, outsider));
        }
    }
    let is_gpu_working = usage.percent > Some(0);
    let has_large_process = usage.processes.iter().any(|it| it.memory >= Some(OCCUPYING_MEMORY));
    let finish = |(process, outsider): (&Computing, Outsider)| {
        // Where the driver does not say whose work it is, it may be a holder's or a larger process's.
        let has_worked = process.has_worked.unwrap_or(!has_holders_process && !has_large_process);
        Outsider { is_working: is_gpu_working && has_worked && !process.draws, ..outsider }
    };
    outsiders.into_iter().map(finish).collect()
}

/// Whether the outsiders on one GPU leave it to no count and no exclusive request.
pub fn occupy<'a>(outsiders: impl IntoIterator<Item = &'a Outsider>) -> bool {
    let mut memory = 0u64;
    for outsider in outsiders {
        if outsider.is_working {
            return true;
        }
        memory = memory.saturating_add(outsider.memory.unwrap_or(0));
    }
    memory >= OCCUPYING_MEMORY
}

impl Outsider {
    /// `None` if the process has ended since the driver was asked.
    fn look_up(process: &Computing, asked: Duration, job: Option<&Job>) -> Option<Self> {
        let pid = process.pid;
        let (start, name, home) = match processes::stat(pid) {
            // One that has begun since then has only got the same pid.
            Some(stat)
                if processes::is_dead(&stat) || processes::start_time(stat.starttime) > asked =>
            {
                return None;
            }
            Some(stat) => (Some(stat.starttime), cut(&stat.comm, 64), Home::of(pid)?),
            None if processes::is_hidden(pid) => (None, "?".into(), Home::Hidden),
            None => return None,
        };
        let owner = match (job, &home) {
            (Some(job), _) => job.owner().clone(),
            (None, Home::User(uid)) if !user::is_unmapped(*uid) => Owner::user(*uid),
            (None, _) => Owner::default(),
        };
        let job = job.map(|job| (job.id(), job.label().to_owned()));
        Some(Self { pid, start, name, memory: process.memory, is_working: false, home, owner, job })
    }

    /// `python[4242]`, which is also its name as a job.
    pub fn label(&self) -> String {
        format!("{}[{}]", self.name, self.pid)
    }

    pub fn age(&self) -> Option<Duration> {
        Some(since_boot().saturating_sub(processes::start_time(self.start?)))
    }
}

/// `python[4242] of ann (20480 MiB, 3h old)`.
impl fmt::Display for Outsider {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {}", self.label(), self.owner.name)?;
        if let Some((_, label)) = &self.job {
            write!(f, "'s job {label}")?;
        }
        match (self.memory, self.age()) {
            (Some(bytes), Some(age)) => write!(f, " ({} MiB, {} old)", bytes >> 20, Span(age)),
            (Some(bytes), None) => write!(f, " ({} MiB)", bytes >> 20),
            (None, _) => Ok(()),
        }
    }
}

impl Home {
    fn of(pid: u32) -> Option<Self> {
        Some(Self::by(&processes::cgroups(pid)?, processes::status(pid)?.ruid))
    }

    fn by(cgroups: &[ProcessCGroup], uid: u32) -> Self {
        let paths = || cgroups.iter().map(|cgroup| cgroup.pathname.as_str());
        // Users name the cgroups beneath their own slice as they like. A rootless container there may
        // run as one of its user's further ids.
        let login_of = |path: &str| {
            let slice = path.strip_prefix("/user.slice/user-")?;
            text::number(slice.split_once(".slice")?.0)
        };
        let container = paths().find_map(container_id);
        if let Some(login) = paths().find_map(login_of) {
            return Self::User(if container.is_some() { login } else { uid });
        }
        if paths().any(|path| path.contains("/kubepods")) || SlurmStep::among(cgroups).is_some() {
            return Self::Scheduled;
        }
        let container = container.or_else(|| paths().find_map(system_container));
        container.map_or(Self::User(uid), |id| Self::Container(id.into()))
    }
}

/// Engines name a container's cgroup after its id.
fn container_id(cgroup: &str) -> Option<&str> {
    cgroup.split(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64)
}

/// LXC and systemd-nspawn name the cgroup of a container after the container.
fn system_container(cgroup: &str) -> Option<&str> {
    let mut names = cgroup.split('/').skip(1);
    match names.next()? {
        "lxc" | "lxc.payload" | "machine.slice" => names.next(),
        first => Some(first).filter(|name| name.starts_with("lxc.payload.")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_says_whose_a_process_is() {
        let id = "ab".repeat(32);
        let users = "/user.slice/user-1000.slice";
        for (cgroup, home) in [
            (format!("{users}/session-3.scope"), Home::User(7)),
            ("/system.slice/ollama.service".into(), Home::User(7)),
            (format!("/system.slice/docker-{id}.scope"), Home::Container(id.clone())),
            (format!("/docker/{id}"), Home::Container(id.clone())),
            (format!("/docker/{id}{users}/session-3.scope"), Home::Container(id.clone())),
            (format!("{users}/user@1000.service/user.slice/libpod-{id}.scope"), Home::User(1000)),
            (format!("{users}/user@1000.service/kubepods.slice"), Home::User(7)),
            (format!("/lxc.payload.box{users}"), Home::Container("lxc.payload.box".into())),
            ("/lxc/101/ns/system.slice".into(), Home::Container("101".into())),
            (
                "/machine.slice/machine-a.scope/payload".into(),
                Home::Container("machine-a.scope".into()),
            ),
            (format!("{users}/user@1000.service/lxc.payload.box"), Home::User(7)),
            (format!("/kubepods.slice/pod1.slice/cri-containerd-{id}.scope"), Home::Scheduled),
            ("/system.slice/slurmstepd.scope/job_1/step_0/user/task_0".into(), Home::Scheduled),
        ] {
            let cgroups = processes::parse_cgroups(format!("0::{cgroup}\n").as_bytes()).unwrap();
            assert_eq!(Home::by(&cgroups, 7), home, "{cgroup}");
        }
    }
}
