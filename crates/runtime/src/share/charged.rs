//! Whom a request is charged to.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use rungpu_linux::user;

use super::allocated_by::AllocatedBy;
use super::find_owner;
use super::lease::{self, Basis, Owner};
use crate::config::Config;
use crate::oci::engine::Identity;
use crate::request::{Container, LeaseKey, declared_owner};
use crate::state;
use crate::text::{Quoted, cut};
use crate::typed::owners;

/// All that may say who is behind a request.
#[derive(Clone, Copy)]
pub struct Clues<'a> {
    pub allocated_by: &'a AllocatedBy,
    /// The name in `RUNGPU_OWNER`.
    pub declared: Option<&'a str>,
    pub container: Option<(&'a Container, &'a Identity)>,
    /// Whether the container's client may be waiting for this very start.
    pub may_search: bool,
}

pub struct Charged {
    pub owner: Owner,
    /// The `RUNGPU_LEASE` of the container's client, if a search has just found that.
    pub clients_lease: Option<LeaseKey>,
}

pub fn to_whom(clues: Clues, config: &Config) -> Result<Charged> {
    let identity = clues.container.map(|(_, identity)| identity);
    let mut owner = without_search(clues.allocated_by, clues.declared, identity)?;
    let mut clients_lease = None;
    if config.allocator.find_owner
        && matches!(owner.basis, Basis::Declared | Basis::Unknown)
        && let Some((container, _)) = clues.container
        && let Some(typist) = find_owner::who_typed(container, clues.may_search)
    {
        clients_lease = typist.lease;
        // Root's scripts and services start containers for other people, and say for whom.
        let root_has_declared = typist.name == "root" && owner.basis == Basis::Declared;
        if !root_has_declared {
            owner = Owner { name: typist.name, basis: Basis::Found };
        }
    }
    Ok(Charged { owner, clients_lease })
}

/// The owner of a container whose start has failed, as far as that start had found out.
pub fn of_failure(container: &Container, identity: &Identity, config: &Config) -> Option<Owner> {
    let declared = declared_owner(&container.env).unwrap_or_default();
    let clues = Clues {
        allocated_by: &AllocatedBy::of(container),
        declared: declared.as_deref(),
        container: Some((container, identity)),
        may_search: false,
    };
    Some(to_whom(clues, config).ok()?.owner)
}

fn without_search(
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
    // The self-test is no job of the admin's who runs it, and must not depend on their quota.
    let is_selftest = declared.as_deref() == Some(lease::SELFTEST);
    if !is_by_daemon
        && !is_selftest
        && let Some(name) = lease::behind_sudo()
    {
        return Ok(Owner { name, basis: Basis::User });
    }
    let unknown = Owner::default();
    match declared {
        Some(name) if !unknown.is_called(&name) => Ok(Owner { name, basis: Basis::Declared }),
        _ => Ok(unknown),
    }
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
