//! What a new lease means for the fence, and for the jobs that had its GPUs before.

use anyhow::{Result, bail};
use rungpu_linux::{devices, user};

use super::Assignment;
use crate::fence::{self, Openings, Question};
use crate::logging::TO_USER;
use crate::request::Hold;
use crate::share::lease::Basis;
use crate::share::lease::ledger::{GROUP, Lease, Ledger};

impl Assignment {
    /// Has the GPUs closed to their last holders, and opened to this one.
    pub(super) fn get_past_fence(&self) -> Result<()> {
        let start = &self.resolved.start;
        if self.uuids.is_empty() || start.caller.is_preview() {
            return Ok(());
        }
        let openings = Openings::read();
        if let Some(lease) = &self.lease
            && needs_update(lease, &openings)?
            && let Err(error) = fence::ask::<()>(&Question::Update, start.config.nvml_timeout)
        {
            log::warn!(target: TO_USER, "cannot bring the fence up to date: {error:#}");
        }
        // A container that is started from a job may well leave that job's cgroup.
        let is_fenced = openings.is_fence_up && user::is_rootless() && !fence::is_in_a_job();
        if is_fenced && start.container().is_some() { self.ensure_gpus_open() } else { Ok(()) }
    }

    /// Otherwise the container would start, and find no GPU.
    fn ensure_gpus_open(&self) -> Result<()> {
        let devices = self.devices()?;
        let Some(closed) = devices.iter().find(|it| devices::is_denied(it.gpu.node())) else {
            return Ok(());
        };
        let why = match &self.lease {
            None => {
                format!("you cannot take a lease; ask your admin to add you to the group {GROUP}")
            }
            Some(lease) => {
                format!("a {} lease does not open it now; see `rungpuctl status`", lease.hold())
            }
        };
        bail!("GPU {closed} is behind the fence (fence in rungpu's config), and {why}")
    }
}

fn needs_update(new: &Lease, openings: &Openings) -> Result<bool> {
    let is_listening = fence::is_listening();
    // The fence outlasts the socket, and the user is then to be told that it is out of date.
    if !is_listening && !openings.is_fence_up {
        return Ok(false);
    }
    let opens_to_a_user = is_listening && openings.is_fence_up && new.owner().basis == Basis::User;
    Ok(opens_to_a_user
        || is_exclusive_but_open_to_another(new, openings)
        || are_open_for_ended_lease(new, openings)?)
}

/// The allocator has granted them, so the other's record no longer holds them, whatever it says.
fn is_exclusive_but_open_to_another(new: &Lease, openings: &Openings) -> bool {
    let others = openings.leases.iter().filter(|opening| opening.token != new.grant());
    let mut open = others.flat_map(|opening| &opening.devices);
    new.hold() == Hold::Exclusive && open.any(|uuid| new.devices().contains(uuid))
}

fn are_open_for_ended_lease(new: &Lease, openings: &Openings) -> Result<bool> {
    let minors = new.minors_of(new.devices());
    let mut earlier = Vec::from_iter(&openings.leases);
    earlier.retain(|opening| minors.iter().any(|minor| opening.minors.contains(&minor.0)));
    if earlier.is_empty() {
        return Ok(false);
    }
    let ledger = Ledger::open_to_read()?;
    let living = ledger.entries(|name| earlier.iter().any(|it| it.token == name.token))?;
    Ok(!earlier.iter().all(|opening| {
        let mut own =
            living.iter().filter(|it| (it.token(), it.uid) == (opening.token, opening.uid));
        own.any(|entry| {
            entry.name.minors == opening.minors
                && opening.devices.iter().all(|uuid| entry.devices().contains(uuid))
        })
    }))
}
