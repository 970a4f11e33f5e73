//! Who asks for a lease, and the terms that do not depend on which GPUs they get.

use std::time::Duration;

use anyhow::{Result, ensure};
use rungpu_linux::life::Life;

use super::caller::Leasing;
use super::{Resolved, Subject, owner};
use crate::gpu::Device;
use crate::oci::engine::{self, Identity, restarts};
use crate::request::{Capabilities, DeviceList, LEASE, hash_secret, time_limit};
use crate::share::lease::ledger::{Draft, Origin, Phase, Role, Terms, restrictions};
use crate::share::lease::rules::Restriction;
use crate::share::lease::{Basis, Owner};

impl Resolved {
    /// The record of a lease for as long as `life` lasts, as far as that is known now.
    pub(super) fn draft(&self, life: Life) -> Result<Draft> {
        let phase = match &self.requested.caller.leasing {
            Leasing::Preview => None,
            Leasing::Reserve(spec) => Some(Phase::starting_from(spec)),
            Leasing::Hold | Leasing::Add(_) | Leasing::Adopt(_) => Some(Phase::FIRST),
        };
        let slurm_job = self.slurm_job()?;
        let terms_for = |owner| Terms {
            time: self.selection.time.map(|time| time.as_secs()),
            slurm_job,
            ..Terms::new(self.host.vendor, owner)
        };
        let container = match &self.requested.subject {
            Subject::Container(container) => container,
            Subject::Command { name, secret } => {
                let terms =
                    Terms { secret: secret.map(hash_secret), ..terms_for(self.owner(None)?) };
                return Ok(Draft {
                    label: name.clone(),
                    id: None,
                    job: None,
                    role: Role::Run,
                    life,
                    terms,
                    phase,
                });
            }
        };

        let identity = engine::identity(container);
        let mut terms = terms_for(self.owner(Some(&identity))?);
        if terms.owner.basis == Basis::Unknown {
            terms.hint = owner::hint(container, &identity);
        }
        let can_be_stored = container.spec.is_absolute() && container.spec.to_str().is_some();
        if can_be_stored {
            terms.origin = Some(Origin {
                bundle: container.bundle.clone(),
                spec: container.spec.clone(),
                reading: self.requested.request.reading,
            });
        }
        let (job, role) = if let Some(addition) = self.requested.caller.addition() {
            terms.container_time = time_limit(&container.env).ok().flatten().map(|it| it.as_secs());
            (Some(addition.job), addition.role)
        } else if self.run.is_some() {
            (None, Role::Joined)
        } else {
            (None, Role::Container)
        };
        Ok(Draft { label: identity.name, id: container.id.clone(), job, role, life, terms, phase })
    }

    fn owner(&self, identity: Option<&Identity>) -> Result<Owner> {
        let declared = self.selection.owner.as_deref();
        if let Some(run) = &self.run {
            self.ensure_may_join(&run.owner(), identity)?;
            return Ok(run.owner());
        }
        // It is the container's owner who gets the GPUs, and not the admin who attaches them.
        if let Some(addition) = self.requested.caller.addition() {
            let named = declared.map(|name| Owner { name: name.into(), basis: Basis::Declared });
            if let Some(owner) = named.or_else(|| addition.owner.clone()) {
                return Ok(owner);
            }
        }
        let wants_own_gpus = !self.selection.devices.is_none() && !self.cannot_compute();
        owner::of_request(&self.requested, declared, identity, wants_own_gpus)
    }

    /// An image can have a `RUNGPU_LEASE` in it, as after `docker commit`.
    fn ensure_may_join(&self, run: &Owner, identity: Option<&Identity>) -> Result<()> {
        let is_a_person = |it: &Owner| it.is_a_user() && !it.is_called("root");
        if !is_a_person(run) {
            return Ok(());
        }
        let own = owner::of_joiner(&self.requested, identity)?;
        ensure!(
            !is_a_person(&own) || own.key() == run.key(),
            "{LEASE} is a lease of {}, and this container was started by {}; if the variable comes \
             from the image, as after `docker commit`, add `-e {LEASE}=`",
            run.name,
            own.name
        );
        Ok(())
    }

    /// Fails if the config wants to know the owner, and we do not.
    pub(super) fn check_owner(&self, owner: &Owner) -> Result<()> {
        let is_unknown =
            self.requested.config.allocator.require_owner && owner.basis == Basis::Unknown;
        if !is_unknown || self.selection.devices.is_none() || self.requested.request.only_watches {
            return Ok(());
        }
        // It is too late to tell who made a container that has run before.
        let is_restart = self.requested.caller.addition().is_none()
            && self.requested.container().is_some_and(restarts::has_run);
        if is_restart { Ok(()) } else { self.refuse_unknown_owner() }
    }

    /// A request for longer than its quota allows gets only GPUs that are reserved for all that time.
    pub(super) fn keep_to_max_time(
        &self,
        candidates: &mut Vec<Device>,
        owner: &Owner,
        max_time: Option<Duration>,
    ) -> Result<()> {
        let Some(asked) = self.selection.time else { return Ok(()) };
        let Some(allowed) = max_time.filter(|allowed| asked > *allowed) else {
            return Ok(());
        };
        let needed = match self.selection.number() {
            Some(count) => count,
            None if self.selection.devices == DeviceList::All => 1,
            None => candidates.len().max(1),
        };
        let restrictions = restrictions::read()?;
        let lasts = |it: &Restriction| it.is_for(owner) && it.time_left >= Some(asked);
        candidates.retain(|device| restrictions.of(device).is_some_and(lasts));
        let [asked, allowed] = [asked, allowed].map(humantime::format_duration);
        ensure!(
            candidates.len() >= needed,
            "the time limit asked for is {asked}, but the quota of {} is max-time = {allowed}; \
             ask for less, or ask your admin to reserve GPUs for you for longer than that",
            owner.name
        );
        Ok(())
    }

    pub(super) fn cannot_compute(&self) -> bool {
        let request = &self.requested.request;
        request.only_watches || request.nvidia.capabilities == Capabilities::UTILITY
    }
}
