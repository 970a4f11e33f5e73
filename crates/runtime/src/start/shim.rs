//! The way in for the shim: it takes the lease, and writes the devices and its hook into the bundle.

use std::path::Path;

use anyhow::{Result, ensure};
use rungpu_linux::life::Life;
use rungpu_linux::user;

use super::checkpoint::Note;
use super::handover::Handover;
use super::{Assignment, Caller, Start, cdi, failures, notices, read};
use crate::config::Loaded;
use crate::container::Rootfs;
use crate::oci::bundle::Bundle;
use crate::oci::edit::Hook;
use crate::oci::grant::Grant;
use crate::oci::runtime::{Action, Call};
use crate::request::{Container, Reading};
use crate::share::lease::ledger::Lease;

/// What the shim has decided for a container.
pub struct Prepared {
    pub(super) grant: Grant,
    pub(super) handover: Handover,
}

/// Makes every check that needs no live container, and only then changes `config.json`. `None` if
/// the container wants nothing of us.
pub fn prepare_bundle(
    call: &Call,
    runtime: &Path,
    loaded: &Loaded,
    reading: Reading,
) -> Result<Option<Prepared>> {
    prepare(call, runtime, loaded, reading)
        .inspect_err(|error| failures::record(&call.id, &call.bundle, &call.spec, loaded, error))
}

fn prepare(
    call: &Call,
    runtime: &Path,
    loaded: &Loaded,
    reading: Reading,
) -> Result<Option<Prepared>> {
    let mut bundle = Bundle::open(&call.bundle, &call.spec)?;
    let was_granted_before = bundle.revoke()?;
    let container = Container { was_granted_before, ..bundle.container(&call.id)? };
    let caller = Caller::shim(reading, call.action, &bundle.spec_path);
    let start = match read(&container, caller, loaded)? {
        Some(start) => if_it_can_be_served(start, &container, call, runtime)?,
        None => None,
    };
    let Some(start) = start else {
        // The runtime of an earlier start may have failed before it ran the hook.
        if was_granted_before {
            Handover::remove_from(&container.bundle);
        }
        bundle.save()?;
        return Ok(None);
    };
    let hook = Hook::ours(loaded)?;

    // The lease is bound to this process, which becomes the runtime: if anything fails from here
    // on, it ends by itself.
    let mut assignment = start.resolve()?.assign(Life::ours()?)?;
    let mut grant = grant_for(&mut assignment, call, &bundle);
    let handover = Handover::of(&assignment)?;
    if !user::is_rootless() {
        handover.node_plan().nodes.link_for_systemd();
    }
    if !grant.is_restore {
        handover.leave_in(&container.bundle);
    }
    grant.notices = notices::for_hook(&container);
    bundle.grant(&container, handover.node_plan(), grant.clone(), hook)?;
    bundle.save()?;
    Ok(Some(Prepared { grant, handover }))
}

/// `None` for a container that is to start as it is.
fn if_it_can_be_served(
    mut start: Start,
    container: &Container,
    call: &Call,
    runtime: &Path,
) -> Result<Option<Start>> {
    let check = || {
        ensure_not_gvisor(runtime)?;
        // The hook would refuse a root that is missing, or is the host's.
        Rootfs::path(container)?;
        // runc looks for a relative one in the bundle.
        let is_restore = call.action == Action::Restore;
        is_restore.then(|| Note::read(&call.bundle.join(&call.image))).transpose()
    };
    let Some(checkpoint) = start.unless_left_alone(check())? else { return Ok(None) };
    start.checkpoint = checkpoint;
    Ok((!start.has_only_unknown_nodes()?).then_some(start))
}

fn ensure_not_gvisor(runtime: &Path) -> Result<()> {
    let runtime = runtime.canonicalize()?;
    let name = runtime.file_name().unwrap_or_default();
    ensure!(
        !name.as_encoded_bytes().starts_with(b"runsc"),
        "rungpu cannot give GPUs to a container under gVisor, whose files are not in a mount \
         namespace of the host; register `runsc --nvproxy` with the engine itself, and install \
         rungpu-nvidia-compat, whose nvidia-container-cli runsc then calls"
    );
    Ok(())
}

fn grant_for(assignment: &mut Assignment, call: &Call, bundle: &Bundle) -> Grant {
    let Assignment { resolved, uuids, lease, .. } = assignment;
    let reading = resolved.start.request.reading;
    let mut grant =
        Grant::new(resolved.host.vendor, reading, bundle.spec_path.clone(), call.log.clone());
    grant.devices = uuids.clone();
    grant.lease = lease.as_ref().map(Lease::token);
    grant.is_restore = call.action == Action::Restore;
    let renamed_list = resolved.renamed_list();
    resolved.extras.env.extend(renamed_list);
    grant.add(&resolved.extras, cdi::foreign_hooks(&resolved.extras));
    // The runtime makes those mounts, so the hook does not.
    resolved.extras.mounts.clear();
    if resolved.selection.assigns() && !grant.devices.is_empty() {
        grant.announce();
    }
    grant
}
