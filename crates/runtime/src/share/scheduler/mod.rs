//! Under a scheduler. It has chosen, and a container gets its job's GPUs and never more.
//!
//! [`Scheduled`] says how a request belongs to a job, `gpus` what the request then comes to, and
//! `leases` what is recorded of it.

mod channels;
mod gpus;
mod leases;
mod slurm;

use anyhow::{Result, bail};
use rungpu_linux::device_filter::READ;
use rungpu_linux::processes;

use super::lease::ledger::Lease;
use crate::config::{Config, Scheduler};
use crate::driver::{Host, Refresh};
use crate::gpu::Vendor;
use crate::makes;
use crate::oci::engine;
use crate::request::{Container, DeviceList, LEASE, Reading, Request, Selection};

pub use leases::LeaseNeed;
pub use slurm::SlurmStep;

/// `srun --container` and `sbatch --container` set this.
const SLURMS_CONTAINER: &str = "SLURM_CONTAINER";

#[derive(Clone, Debug, PartialEq)]
pub struct Scheduled {
    scheduler: Scheduler,
    tie: Tie,
}

/// A request, on the host that it is for.
#[derive(Clone, Copy)]
pub struct Asking<'a> {
    pub request: &'a Request,
    pub selection: &'a Selection,
    pub host: &'a Host,
    /// `None` for a command.
    pub container: Option<&'a Container>,
    /// The `rungpuctl run` that it joins.
    pub run: Option<&'a Lease>,
}

/// What makes a request a job's. The first of these that applies counts.
#[derive(Clone, Debug, PartialEq)]
enum Tie {
    /// It names the lease of a `rungpuctl run`.
    Lease,
    /// The scheduler has had the engine give it the nodes of its GPUs.
    Nodes(Vendor),
    /// We have been started inside the job, which is this step if it is Slurm's.
    Cgroup(Option<SlurmStep>),
    None,
}

impl Scheduled {
    pub fn of_container(scheduler: Scheduler, container: &Container, config: &Config) -> Self {
        let tie = if container.env.filled(LEASE).is_some() {
            Tie::Lease
        } else if scheduler == Scheduler::Other
            && let Some(vendor) = of_given_nodes(container, config)
        {
            Tie::Nodes(vendor)
        } else if scheduler == Scheduler::Other && engine::identity(container).is_by_daemon {
            Tie::None
        } else {
            return Self::of_caller(scheduler);
        };
        Self { scheduler, tie }
    }

    pub fn of_caller(scheduler: Scheduler) -> Self {
        let tie = match scheduler {
            Scheduler::Slurm => {
                SlurmStep::of("self").map_or(Tie::None, |step| Tie::Cgroup(Some(step)))
            }
            Scheduler::Other => Tie::Cgroup(None),
        };
        Self { scheduler, tie }
    }

    /// What a container asks for, given what its own variables ask for.
    pub fn request(
        &self,
        own: Option<Request>,
        container: &Container,
        reading: Reading,
        config: &Config,
    ) -> Result<Option<Request>> {
        let is_of_other_make =
            |own: &Request| matches!(self.tie, Tie::Nodes(given) if given != own.vendor);
        let request = match own.filter(|own| !is_of_other_make(own)) {
            Some(own) => own,
            None if self.implies_all(container) => self.all_for(container, reading, config)?,
            None => return Ok(None),
        };
        // A cluster has one `oci.conf` and the same images for its nodes with GPUs and without.
        let takes_what_there_is = matches!(self.tie, Tie::Cgroup(_))
            && request.selection.devices == DeviceList::All
            && request.selection.number().is_none();
        if takes_what_there_is && !makes::of(request.vendor).has_driver(config) {
            return Ok(None);
        }
        Ok(Some(request))
    }

    /// That of the job's GPUs, for a request that names none.
    pub fn vendor(&self, config: &Config) -> Vendor {
        let served = makes::served(config);
        let has_gpus_of = |vendor: &Vendor| {
            let host = makes::discover(*vendor, &config.without_loading(), Refresh::Never);
            host.is_ok_and(|host| !gpus::allowed_by_cgroup(&host).is_empty())
        };
        let of_job = match self.tie {
            Tie::Nodes(vendor) => Some(vendor),
            Tie::Cgroup(_) if served.len() > 1 => served.into_iter().find(has_gpus_of),
            _ => None,
        };
        of_job.unwrap_or_else(|| makes::first(config))
    }

    fn all_for(&self, container: &Container, reading: Reading, config: &Config) -> Result<Request> {
        let all = Selection::read(DeviceList::All, "the scheduler", &container.env)?;
        makes::of(self.vendor(config)).request_for(container, all, reading, &config.policy)
    }

    fn implies_all(&self, container: &Container) -> bool {
        match self.tie {
            Tie::Nodes(_) => true,
            // Slurm puts the job's variables in the place of the image's.
            Tie::Cgroup(Some(_)) => {
                let is_void = Vendor::ALL.iter().any(|vendor| container.has_void_list(*vendor));
                container.env.filled(SLURMS_CONTAINER).is_some() && !is_void
            }
            _ => false,
        }
    }

    /// The step of a Slurm job that we were called in.
    pub fn step(&self) -> Option<&SlurmStep> {
        match &self.tie {
            Tie::Cgroup(step) => step.as_ref(),
            _ => None,
        }
    }

    /// For a request that wants GPUs, and belongs to no job.
    fn refuse(&self, container: Option<&Container>) -> Result<()> {
        let with_lease = "`rungpuctl run -- docker run -e RUNGPU_LEASE ...`";
        if self.scheduler == Scheduler::Other {
            bail!(
                "a scheduler gives out this host's GPUs (scheduler in rungpu's config), and a \
                 daemon's container is in none of its jobs; inside a job, use {with_lease}"
            );
        }
        let advice = match container {
            None => "run it under `srun --gpus 1` or `sbatch`".into(),
            Some(container) if engine::identity(container).is_by_daemon => {
                format!("a daemon's containers never are, so inside a job use {with_lease}")
            }
            Some(_) if is_called_by_podman() => {
                "start it inside a job and without sudo; Podman stays \
                 there only with cgroup_manager = \"cgroupfs\" in containers.conf, and with \
                 DBUS_SESSION_BUS_ADDRESS=disabled: in its variables"
                    .into()
            }
            Some(_) => "start it under `srun --gpus 1` or `sbatch`".into(),
        };
        let what = if container.is_some() { "container" } else { "command" };
        bail!(
            "Slurm gives out this host's GPUs (scheduler in rungpu's config), and this {what} is \
             in no job; {advice}"
        )
    }
}

/// The vendor whose GPUs it was given by `--device`.
/// CDI gives nodes too but voids the list, and `--privileged` allows every device.
fn of_given_nodes(container: &Container, config: &Config) -> Option<Vendor> {
    let mut rules = container.device_rules.iter();
    let opens_any = rules.any(|rule| rule.allow && rule.major.is_none() && rule.access & READ != 0);
    if opens_any || container.nodes.is_empty() {
        return None;
    }
    let served = makes::served(config);
    if served.iter().any(|vendor| container.has_void_list(*vendor)) {
        return None;
    }
    served.into_iter().find(|vendor| container.has_gpu_nodes(*vendor))
}

fn is_called_by_podman() -> bool {
    processes::lineage(std::process::id()).any(|pid| processes::name(pid) == "conmon")
}
