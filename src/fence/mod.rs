//! The kernel's filters on the host: one for each `rungpuctl run`, and the fence around all logins.
//!
//! Whatever changes them takes [`Lock::Fence`], reads the ledger, and makes them agree with that. So
//! whatever was interrupted is mended by the next change, and by `enforce` within a minute.

mod admission;
mod gpus;
mod jobs;
pub mod logins;
pub mod step;
mod wanted;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rungpu_linux::cgroupfs::Cgroupfs;
use rungpu_linux::has_systemd;
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::fence::{self, Openings};
use rungpu_runtime::makes;
use rungpu_runtime::request::Token;
use rungpu_runtime::share::lease::ledger::{Entry, Ledger, restrictions};
use rungpu_runtime::state::Lock;

use admission::Admission;
use gpus::Gpus;
pub use gpus::unfenced;
use jobs::Caller;
use wanted::Wanted;

/// Why no job can be confined on this host, and no fence raised.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    SharedNodes,
    NoSystemd,
    CgroupV1,
    NoSocket,
}

impl Obstacle {
    pub fn here(config: &Config) -> Option<Self> {
        if makes::served(config).into_iter().any(|it| makes::of(it).shares_nodes(config)) {
            Some(Self::SharedNodes)
        } else if !has_systemd() {
            Some(Self::NoSystemd)
        } else if Cgroupfs::filtering() != Some(Cgroupfs::V2) {
            Some(Self::CgroupV1)
        } else {
            (!fence::is_listening()).then_some(Self::NoSocket)
        }
    }

    /// It follows "because".
    pub fn reason(self) -> &'static str {
        match self {
            Self::SharedNodes => "all GPUs of this kind of host are behind the same device nodes",
            Self::NoSystemd => "this host does not run systemd",
            Self::CgroupV1 => "this host does not have cgroup v2",
            Self::NoSocket => "the packages' rungpu-fence.socket is not listening",
        }
    }
}

/// Closes what is open for leases that have ended, and raises or lowers the fence as the config says.
pub fn update(loaded: &Loaded) -> Result<()> {
    // A host on which filters cannot even be listed has none of ours.
    let is_unused = Openings::read() == Openings::default()
        && wanted::remembered().is_none()
        && !logins::is_fenced().unwrap_or(false);
    if is_unused && !should_be_up(loaded)? {
        return Ok(());
    }
    let gpus = Gpus::find(loaded)?;
    let _lock = Lock::Fence.take()?;
    follow_ledger(&Ledger::open()?.holders()?, None, &gpus, loaded).map(drop)
}

/// The same, and then leaves the `rungpuctl run` with this lease only that lease's GPUs.
fn confine(caller: &Caller, lease: Token, loaded: &Loaded) -> Result<()> {
    ensure!(
        loaded.lenient().allocator.scheduler.is_none(),
        "a scheduler confines this host's jobs"
    );
    let cgroup = caller.job_cgroup(lease)?;
    let gpus = Gpus::find(loaded)?;

    let lock = Lock::Fence.take()?;
    let holders = Ledger::open()?.holders()?;
    let job = holders.iter().find(|entry| entry.token() == lease && caller.is_run_of(entry));
    let job = job.context("only the `rungpuctl run` that holds a lease can be confined to it")?;
    let openings = follow_ledger(&holders, Some((job, &cgroup)), &gpus, loaded)?;
    let opening = openings.leases.iter().find(|it| (it.token, it.uid) == (lease, job.uid));
    let opening = opening.filter(|it| it.cgroup.as_ref() == Some(&cgroup));
    let opening =
        opening.context("this job cannot be confined twice, and no user has thousands")?;
    ensure!(
        job.devices().iter().all(|uuid| opening.devices.contains(uuid)),
        "one of its GPUs has meanwhile been lost, drained, reserved or taken by another job"
    );
    jobs::create(&cgroup, &gpus.gates_for_job(&opening.devices))?;
    // Moving a process waits for every processor, and others need not wait for that.
    drop(lock);
    caller.move_to(&cgroup)
}

/// Opens every GPU to all logins, whatever the config says. The jobs stay confined.
pub fn lower() -> Result<()> {
    let _lock = Lock::Fence.take()?;
    logins::unfence()?;
    wanted::remember(None)?;
    Openings { is_fence_up: false, fenced: Vec::new(), ..Openings::read() }.save()
}

fn should_be_up(loaded: &Loaded) -> Result<bool> {
    let config = loaded.lenient();
    let is_wanted = match loaded.error() {
        Some(_) => wanted::remembered().is_some() || logins::is_fenced()?,
        None => config.allocator.fence,
    };
    // Without the step nobody could get past it. But it stays up while the socket is restarted.
    Ok(is_wanted && (Obstacle::here(config).is_none() || logins::is_fenced()?))
}

/// `to_confine` is a job that is about to get that cgroup.
fn follow_ledger(
    holders: &[Entry],
    to_confine: Option<(&Entry, &Path)>,
    gpus: &Gpus,
    loaded: &Loaded,
) -> Result<Openings> {
    let before = Openings::read();
    let is_fence_up = should_be_up(loaded)?;
    let restrictions = restrictions::read().ok();
    let admission = Admission {
        holders,
        before: &before.leases,
        restrictions: restrictions.as_ref(),
        host: &gpus.host,
        is_fence_up,
        to_confine,
    };
    let mut now = Openings { is_fence_up, leases: admission.openings(), ..before.clone() };
    let wanted = match loaded.error() {
        Some(_) => wanted::remembered(),
        None => is_fence_up.then(|| Wanted { unfenced: unfenced(&gpus.host, loaded.lenient()) }),
    };
    // A full disk must not keep the filters from being set.
    if let Err(error) = wanted::remember(wanted.as_ref()) {
        log::warn!("{error:#}");
    }
    let gates = match &wanted {
        Some(wanted) => gpus.gates_for_logins(&now.leases, &wanted.unfenced, &before.fenced),
        // The config is broken, and the disk was full when it was not.
        None if is_fence_up => {
            let mut gates = gpus.gates_for_logins(&now.leases, &[], &before.fenced);
            gates.retain(|gate| before.fenced.contains(&gate.number));
            gates
        }
        None => Vec::new(),
    };
    now.fenced = gates.iter().map(|gate| gate.number).collect();

    for cgroup in before.leases.iter().filter_map(|opening| opening.cgroup.as_ref()) {
        if now.leases.iter().all(|opening| opening.cgroup.as_ref() != Some(cgroup)) {
            jobs::close(cgroup, &gpus.gates_for_job(&[]))?;
            now.ended_jobs.push(cgroup.clone());
        }
    }
    now.ended_jobs.retain(|cgroup| !jobs::remove_if_empty(cgroup));

    if is_fence_up {
        // Starts learn from the file whether a GPU is still open to an earlier holder. So wherever
        // we are killed, it must list all that the filter opens.
        let mut both = now.clone();
        both.leases.extend(before.leases.iter().filter(|old| !now.leases.contains(old)).cloned());
        if both != before {
            both.save()?;
        }
        if let Err(error) = logins::fence(&gates) {
            // Otherwise `doctor` would say that a fence is up which the kernel has refused.
            both.is_fence_up = logins::is_fenced().unwrap_or(before.is_fence_up);
            both.save()?;
            return Err(error);
        }
    } else {
        logins::unfence()?;
    }
    if now != before {
        now.save()?;
    }
    Ok(now)
}
