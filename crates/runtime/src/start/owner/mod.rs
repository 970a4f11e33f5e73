//! Whom a request is charged to.

mod clients;
mod command;
mod docker;
mod matching;
mod misspelt;
mod search;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use rungpu_linux::user;

use super::Requested;
use super::allocator::AllocatedBy;
use crate::config::Config;
use crate::oci::engine::Identity;
use crate::request::{Container, LEASE, declared_owner};
use crate::share::lease::ledger::Lease;
use crate::share::lease::{self, Basis, Owner};
use crate::state;
use crate::text::{Quoted, cut};
use crate::typed::owners;
use docker::Files;
use search::Typist;

pub use misspelt::warn_if_nobody;

/// `declared` is the name in `RUNGPU_OWNER`, and `identity` is that of the container, if it is one.
/// `wants_own_gpus` says whether it would hold any beside those of a `rungpuctl run`.
pub fn of_request(
    requested: &Requested,
    declared: Option<&str>,
    identity: Option<&Identity>,
    wants_own_gpus: bool,
) -> Result<Owner> {
    let owner = find(&requested.allocated_by, declared, identity)?;
    if !requested.config.allocator.find_owner {
        return Ok(owner);
    }
    let mut clients_lease = None;
    let owner = prefer_found(owner, || {
        let typist = who_typed(requested)?;
        clients_lease = typist.lease;
        Some(typist.name)
    });
    if let Some(key) = clients_lease.filter(|_| wants_own_gpus) {
        ensure!(
            !matches!(Lease::of_run(&key), Ok(Some(_))),
            "this container is started by a `rungpuctl run`, whose GPUs would stay idle while it \
             takes others; add `-e {LEASE}` after `docker run`, or for GPUs of its own put `env -u \
             {LEASE}` before it"
        );
    }
    // The shim has said this already.
    if owner.basis == Basis::Declared && !requested.caller.follows_shim() {
        warn_if_nobody(&owner.name, &requested.config);
    }
    Ok(owner)
}

/// Who has started a container that joins a run, as far as we can tell.
pub fn of_joiner(requested: &Requested, identity: Option<&Identity>) -> Result<Owner> {
    let owner = find(&requested.allocated_by, None, identity)?;
    if !requested.config.allocator.find_owner {
        return Ok(owner);
    }
    Ok(prefer_found(owner, || Some(who_typed(requested)?.name)))
}

/// The owner of a container whose start has failed, as far as that start had found out.
pub fn of_failure(container: &Container, identity: &Identity, config: &Config) -> Option<Owner> {
    let declared = declared_owner(&container.env).unwrap_or_default();
    let owner = find(&AllocatedBy::of(container), declared.as_deref(), Some(identity)).ok()?;
    if !config.allocator.find_owner {
        return Some(owner);
    }
    Some(prefer_found(owner, || search::remembered(&Files::of(container)?.dir)))
}

/// The first of these that exists, without a search.
fn find(
    allocated_by: &AllocatedBy,
    declared: Option<&str>,
    identity: Option<&Identity>,
) -> Result<Owner> {
    if let AllocatedBy::Kubelet { namespace } = allocated_by {
        return Ok(Owner { name: namespace.clone(), basis: Basis::Namespace });
    }
    if !user::is_admin() {
        return Ok(Owner::user(user::host_uid()));
    }
    let declared = match declared {
        Some(name) => Some(name.to_owned()),
        None => identity.map(label).transpose()?.flatten(),
    };
    let is_by_daemon = identity.is_some_and(|identity| identity.is_by_daemon);
    if !is_by_daemon && let Some(name) = lease::behind_sudo() {
        return Ok(Owner { name, basis: Basis::User });
    }
    let unknown = Owner::default();
    match declared {
        Some(name) if !unknown.is_called(&name) => Ok(Owner { name, basis: Basis::Declared }),
        _ => Ok(unknown),
    }
}

fn prefer_found(owner: Owner, who_typed: impl FnOnce() -> Option<String>) -> Owner {
    if !matches!(owner.basis, Basis::Declared | Basis::Unknown) {
        return owner;
    }
    match who_typed() {
        // Root's scripts and services start containers for other people, and say for whom.
        Some(name) if name == "root" && owner.basis == Basis::Declared => owner,
        Some(name) => Owner { name, basis: Basis::Found },
        None => owner,
    }
}

fn who_typed(requested: &Requested) -> Option<Typist> {
    let files = Files::of(requested.container()?)?;
    if let Some(name) = search::remembered(&files.dir) {
        return Some(Typist { name, lease: None });
    }
    let caller = &requested.caller;
    let is_start = !caller.is_preview() && !caller.follows_shim() && caller.addition().is_none();
    if !is_start {
        return None;
    }
    search::find_and_remember(&files).unwrap_or_else(|error| {
        log::warn!("cannot look for the container's owner (find-owner): {error:#}");
        None
    })
}

fn label(identity: &Identity) -> Result<Option<String>> {
    let Some(name) = identity.labels.get("rungpu.owner").filter(|name| !name.trim().is_empty())
    else {
        return Ok(None);
    };
    owners::name(name)
        .map(Some)
        .with_context(|| format!("the label rungpu.owner is {}", Quoted(name)))
}

/// Whom to ask about a container: the one user whose directories it has, or its Compose project.
pub fn hint(container: &Container, identity: &Identity) -> Option<String> {
    let dirs = container.bound().flat_map(|path| path.metadata()).filter(|file| file.is_dir());
    let uids = BTreeSet::from_iter(dirs.map(|dir| dir.uid()).filter(|uid| *uid != 0));
    if let [uid] = Vec::from_iter(uids)[..] {
        return Some(format!("has directories of {}", state::user_name(uid)));
    }
    Some(format!("Compose project {}", cut(identity.labels.get("com.docker.compose.project")?, 64)))
}
