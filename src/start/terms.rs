//! What a shared server adds to a request: its owner, its time limit, and the counts that people
//! get without having asked for one.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};

use super::Requested;
use super::caller::Leasing;
use super::resolve::has_every_node;
use crate::driver::Host;
use crate::lease::served::Origin;
use crate::lease::{Basis, Lease, Owner, Terms};
use crate::linux::user;
use crate::oci::engine::{self, Identity};
use crate::request::{
    COUNT, Claim, Container, DeviceList, LEASE, OWNER, Request, hash_secret, parse_owner,
};
use crate::text::{Quoted, cut};

/// The lease that the request joins. If that has ended, the request asks anew for what it was for.
pub fn joined_lease(request: &mut Request) -> Result<Option<Lease>> {
    let Some(key) = request.claim.lease.clone() else { return Ok(None) };
    if let Some(run) = Lease::of_run(&key)? {
        return Ok(Some(run));
    }
    ensure!(
        !key.request.is_empty(),
        "RUNGPU_LEASE names {}, but no `rungpuctl run` holds that (see `rungpuctl status`)",
        key.token
    );
    let again = Request::for_command(&key.request, LEASE)?;
    if request.devices == DeviceList::All || !request.nodes.is_empty() {
        request.devices = again.devices;
    }
    request.claim = Claim { wait: request.claim.wait, ..again.claim };
    Ok(None)
}

/// Applies `engine-counts` and `default-count`.
pub fn apply_default_counts(
    Requested { container, request, config, caller }: &mut Requested,
    host: &Host,
) -> Result<()> {
    let settings = &config.allocator;
    let is_wanted = settings.engine_counts || settings.default_count.is_some();
    if is_wanted
        && !matches!(caller.leasing, Leasing::Add { .. })
        && container.id.is_some()
        && !request.under_kubernetes
        && !request.devices.is_none()
    {
        let asked = engine::gpu_count(container);
        if let Some(Ok(count)) = asked.filter(|_| settings.engine_counts).map(usize::try_from) {
            request.devices = DeviceList::All;
            let claim = &mut request.claim;
            claim.count = claim.count.or(Some(count).filter(|_| claim.lease.is_none()));
        }
        let is_all = request.devices == DeviceList::All
            || asked.is_none_or(|count| count < 0) && has_every_node(request, host);
        if is_all && request.claim.hold.is_none() && !request.claim.assigns() {
            request.claim.count = settings.default_count.map(Into::into);
        }
    }
    ensure!(
        request.claim.matching.is_none() || request.claim.number().is_some(),
        "RUNGPU_MATCH says which GPUs a count may take, but {COUNT} is not set"
    );
    Ok(())
}

/// Who asks, and the terms that do not depend on which GPUs they get.
pub fn holder(
    Requested { container, request, config, caller }: &Requested,
    run: Option<&Lease>,
) -> Result<(String, Owner, Terms)> {
    let identity = engine::identity(container);
    let owner = match (run, &caller.leasing, request.claim.owner.clone()) {
        (Some(run), ..) => run.owner(),
        // It is the container's owner who gets the GPUs, and not the admin who attaches them.
        (_, Leasing::Add { owner: Some(owner), .. }, None) => owner.clone(),
        (_, Leasing::Add { .. }, Some(name)) => Owner { name, basis: Basis::Declared },
        (.., declared) => owner(container, declared, &identity)?,
    };
    let is_unknown = owner.basis == Basis::Unknown;
    if is_unknown && config.allocator.require_owner && !request.devices.is_none() {
        bail!(
            "this host wants to know whose job this is (require-owner in rungpu's config); set \
             {OWNER}=NAME, add the label rungpu.owner=NAME, or start it through `rungpuctl run` \
             under your own account"
        );
    }
    if let Some(time) = request.claim.time
        && let Some(max) = owner.limits(config).time.filter(|max| time > *max)
    {
        let [asked, allowed] = [time, max].map(humantime::format_duration);
        bail!(
            "the time limit asked for is {asked}, but the quota of {} is max-time = {allowed}; ask \
             for less",
            owner.name
        );
    }
    let hint = is_unknown.then(|| hint(container, &identity)).flatten();
    let (bundle, spec) = (container.bundle.clone(), container.spec.clone());
    let can_store = spec.is_absolute() && spec.to_str().is_some();
    let terms = Terms {
        origin: can_store.then_some(Origin { bundle, spec, reading: caller.reading }),
        hint,
        time: request.claim.time.map(|time| time.as_secs()),
        secret: request.secret.map(hash_secret),
        ..Terms::default()
    };
    Ok((identity.name, owner, terms))
}

/// `declared` is the name in `RUNGPU_OWNER`.
pub fn owner(
    container: &Container,
    declared: Option<String>,
    identity: &Identity,
) -> Result<Owner> {
    let with = |basis| move |name| Owner { name, basis };
    if let Some((namespace, _)) = container.pod() {
        return Ok(with(Basis::Namespace)(namespace.into()));
    }
    if !user::is_admin() {
        return Ok(Owner::user(user::host_uid()));
    }
    let login = (!identity.is_by_daemon).then(user::behind_sudo).flatten().map(with(Basis::User));
    let label = identity.labels.get("rungpu.owner").filter(|name| !name.trim().is_empty());
    let label = label.map(|name| {
        parse_owner(name).with_context(|| format!("the label rungpu.owner is {}", Quoted(name)))
    });
    let declared = declared.map(Ok).or(label).transpose()?;
    let declared =
        declared.map(with(Basis::Declared)).filter(|owner| owner.key() != Owner::default().key());
    Ok(login.or(declared).unwrap_or_default())
}

/// Whom to ask about a container: the one user whose directories it has, or its Compose project.
fn hint(container: &Container, identity: &Identity) -> Option<String> {
    let dirs = container.bound().flat_map(|path| path.metadata()).filter(|file| file.is_dir());
    let uids = BTreeSet::from_iter(dirs.map(|dir| dir.uid()).filter(|uid| *uid != 0));
    if let [uid] = Vec::from_iter(uids)[..] {
        return Some(format!("has directories of {}", user::name(uid)));
    }
    Some(format!("Compose project {}", cut(identity.labels.get("com.docker.compose.project")?, 64)))
}
