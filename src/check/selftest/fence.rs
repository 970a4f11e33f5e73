//! The steps that ask the kernel what a job and a login can open. Each is taken only where it applies.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, setresuid};
use rungpu_linux::sys::child;
use rungpu_linux::{devices, user};
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::driver::Host;
use rungpu_runtime::fence::Openings;
use rungpu_runtime::gpu::{Device, Gpu};
use rungpu_runtime::share::lease::ledger::Ledger;
use rungpu_runtime::start::Caller;

use super::probe::Check;
use super::{Probe, Skip, Trial, need, take};
use crate::fence::{self, Obstacle, logins};

/// It is among the ids of people, and beyond those that `useradd` gives out.
const NOBODY_IN_PARTICULAR: u32 = 61183;

pub fn run(trial: &mut Trial) {
    let Trial { host, loaded, .. } = *trial;
    let config = loaded.lenient();
    if config.allocator.scheduler.is_some() || host.as_ref().is_ok_and(|host| host.shares_nodes) {
        return;
    }
    if Obstacle::here(config).is_none() {
        trial.steps.check("confined run", || a_job_has_only_its_own(need(host)?, loaded));
    }
    if config.allocator.fence {
        trial.steps.check("fence", || a_login_has_none(need(host)?, config));
    }
}

fn a_job_has_only_its_own(host: &Host, loaded: &Loaded) -> Result<String> {
    let free = take(host.vendor, Caller::preview(), 1, loaded)?;
    Ledger::open()?.require_access().map_err(|why| Skip(why.to_string()))?;
    let own = *host.present(&free.uuids).first().context("no GPU was granted")?;
    let nodes = Vec::from_iter(host.gpus.iter().map(Gpu::node));
    let job = Probe::in_job(loaded, own.uuid(), &nodes)?;
    let open = job.found(Check::Reach)?;
    ensure!(open == [own.gpu.node()], "a job with GPU {own} may open {open:?}");
    Ok(format!("a job with GPU {own} may open that and no other"))
}

fn a_login_has_none(host: &Host, config: &Config) -> Result<String> {
    ensure!(Openings::read().is_fence_up, "it is not up; see `rungpuctl doctor`");
    ensure!(!user::is_rootless(), Skip("only root can try another user's login".into()));
    let cgroup = Path::new(logins::SLICE).join(format!("rungpu-selftest-{}", std::process::id()));
    fs::create_dir(&cgroup).with_context(|| format!("cannot create {}", cgroup.display()))?;
    let open = child::run(|| {
        fs::write(cgroup.join("cgroup.procs"), "0")?;
        let uid = Uid::from_raw(NOBODY_IN_PARTICULAR);
        // The fence goes by the real id. With root's effective one, only the fence can deny a node.
        setresuid(uid, Uid::from_raw(0), Uid::from_raw(0))?;
        Ok(open_gpus(host))
    });
    let _ = fs::remove_dir(&cgroup);

    let mut open = open?;
    let unfenced = host.present(&fence::unfenced(host, config));
    open.retain(|uuid| unfenced.iter().all(|device| device.gpu.uuid != *uuid));
    let open = Device::list(&host.present(&open));
    ensure!(open.is_empty(), "a login without a lease may open GPUs {open}");
    Ok(match Device::list(&unfenced).as_str() {
        "" => "a login without a lease may open no GPU".into(),
        list => format!(
            "a login without a lease may open only {list}, outside the pool or with a display"
        ),
    })
}

/// The UUIDs of the GPUs that no cgroup keeps this process from.
fn open_gpus(host: &Host) -> Vec<String> {
    let open = host.gpus.iter().filter(|gpu| !devices::is_denied(gpu.node()));
    open.map(|gpu| gpu.uuid.clone()).collect()
}
