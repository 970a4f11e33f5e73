//! Having the kernel keep a `rungpuctl run` to its GPUs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rungpu_linux::{cgroup, devices, processes};
use rungpu_runtime::fence::{self, Openings, Question};
use rungpu_runtime::request::Token;
use rungpu_runtime::start::Assignment;

use crate::fence::Obstacle;

/// Says whether this process, and so all that it starts, can now open only the GPUs of its lease.
pub fn enter(assignment: &Assignment, lease: Token) -> Result<bool> {
    let config = &assignment.resolved.start.config;
    if config.allocator.scheduler.is_some() {
        return Ok(false);
    }
    let is_locked_out = assignment.devices()?.iter().any(|it| devices::is_denied(it.gpu.node()));
    if let Some(obstacle) = Obstacle::here(config) {
        // The filters outlast the socket.
        let is_filtered = Openings::read().is_fence_up || fence::is_in_a_job();
        ensure!(
            !(is_filtered && is_locked_out),
            "this job cannot be given its GPUs, because {}; ask your admin to run `rungpuctl doctor`",
            obstacle.reason()
        );
        return Ok(false);
    }
    let asked = fence::ask::<()>(&Question::Confine { lease }, config.nvml_timeout);
    fence::hang_up();
    let Err(error) = asked else { return Ok(true) };
    // The step may have been killed when it had done all but answer.
    let job_cgroup = fence::job_cgroup_name(lease, rustix::process::geteuid().as_raw());
    if cgroup::own_unified().is_some_and(|own| own.ends_with(job_cgroup)) {
        return Ok(true);
    }
    if is_locked_out || fence::may_hide_gpus() {
        return Err(error).context("this job could not be given its GPUs");
    }
    log::warn!("this job is not confined, so its variables alone keep it to its GPUs: {error:#}");
    Ok(false)
}

/// Has the GPUs of a lease that has ended closed to its user, and to what its job has left running.
pub fn leave() {
    let has_something_to_close = Openings::read().is_fence_up || processes::has_children();
    let outcome = if has_something_to_close {
        fence::ask(&Question::Update, Duration::ZERO)
    } else {
        fence::tell(&Question::Update)
    };
    if let Err(error) = outcome {
        log::debug!("{error:#}");
    }
}
