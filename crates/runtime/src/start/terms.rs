//! Who asks for a lease, and the terms that do not depend on which GPUs they get.

use std::time::Duration;

use anyhow::{Result, ensure};
use rungpu_linux::life::Life;

use super::{Resolved, Start, Subject};
use crate::config::Config;
use crate::gpu::Device;
use crate::oci::engine::{self, Identity, restarts};
use crate::request::{Capabilities, Container, DeviceList, LEASE, hash_secret, time_limit};
use crate::share::charged::{self, Charged, Clues};
use crate::share::lease::ledger::{Draft, Lease, Origin, Role, Terms, restrictions};
use crate::share::lease::rules::Restriction;
use crate::share::lease::{Basis, Owner};
use crate::share::misspelt;
use crate::share::scheduler::Scheduled;

impl Resolved {
    /// The record of a lease for as long as `life` lasts, as far as that is known now.
    pub(super) fn draft(&self, life: Life) -> Result<Draft> {
        let phase = self.start.caller.phase;
        let slurm_job = match self.start.allocated_by.scheduled() {
            Some(scheduled) => scheduled.slurm_job(self.run.as_ref())?,
            None => None,
        };
        let terms_for = |owner| Terms {
            time: self.selection.time.map(|time| time.as_secs()),
            slurm_job,
            ..Terms::new(self.host.vendor, owner)
        };
        let container = match &self.start.subject {
            Subject::Container(container) | Subject::Running(container, _) => container,
            Subject::Command { name, secret } => {
                let scheduled = self.start.allocated_by.scheduled();
                let imex_channels = scheduled.map(Scheduled::own_imex_channels).unwrap_or_default();
                let terms = Terms {
                    secret: secret.map(hash_secret),
                    imex_channels,
                    ..terms_for(self.owner(None)?)
                };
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
        let mut terms = terms_for(self.owner(Some((container, &identity)))?);
        if terms.owner.basis == Basis::Unknown {
            terms.hint = charged::hint(container, &identity);
        }
        let can_be_stored = container.spec.is_absolute() && container.spec.to_str().is_some();
        if can_be_stored {
            terms.origin = Some(Origin {
                bundle: container.bundle.clone(),
                spec: container.spec.clone(),
                reading: self.start.request.reading,
            });
        }
        let (job, role) = if let Subject::Running(_, addition) = &self.start.subject {
            terms.container_time = time_limit(&container.env).ok().flatten().map(|it| it.as_secs());
            (Some(addition.job), addition.role)
        } else if self.run.is_some() {
            (None, Role::Joined)
        } else {
            (None, Role::Container)
        };
        Ok(Draft { label: identity.name, id: container.id.clone(), job, role, life, terms, phase })
    }

    fn owner(&self, container: Option<(&Container, &Identity)>) -> Result<Owner> {
        let Start { subject, config, allocated_by, caller, .. } = &self.start;
        let declared = self.selection.owner.as_deref();
        let may_search = matches!(subject, Subject::Container(_)) && !caller.is_preview();
        let clues = Clues { allocated_by, declared, container, may_search };
        if let Some(run) = &self.run {
            ensure_may_join(&run.owner(), Clues { declared: None, ..clues }, config)?;
            return Ok(run.owner());
        }
        // It is the container's owner who gets the GPUs, and not the admin who attaches them.
        if let Subject::Running(_, addition) = subject {
            let named = declared.map(|name| Owner { name: name.into(), basis: Basis::Declared });
            if let Some(owner) = named.or_else(|| addition.owner.clone()) {
                return Ok(owner);
            }
        }

        let Charged { owner, clients_lease } = charged::to_whom(clues, config)?;
        let wants_own_gpus = !self.selection.devices.is_none() && !self.cannot_compute();
        if let Some(key) = clients_lease.filter(|_| wants_own_gpus) {
            ensure!(
                !matches!(Lease::of_run(&key), Ok(Some(_))),
                "this container is started by a `rungpuctl run`, whose GPUs would stay idle while it \
                 takes others; add `-e {LEASE}` after `docker run`, or for GPUs of its own put `env -u \
                 {LEASE}` before it"
            );
        }
        if config.allocator.find_owner && owner.basis == Basis::Declared {
            misspelt::warn_if_nobody(&owner.name, config);
        }
        Ok(owner)
    }

    /// Fails if the config wants to know the owner, and we do not.
    pub(super) fn check_owner(&self, owner: &Owner) -> Result<()> {
        let is_unknown = self.start.config.allocator.require_owner && owner.basis == Basis::Unknown;
        if !is_unknown || self.selection.devices.is_none() || self.start.request.only_watches {
            return Ok(());
        }
        // It is too late to tell who made a container that has run before.
        let is_restart = self.start.starting_container().is_some_and(restarts::has_run);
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
        let request = &self.start.request;
        request.only_watches || request.nvidia.capabilities == Capabilities::UTILITY
    }
}

/// An image can have a `RUNGPU_LEASE` in it, as after `docker commit`.
fn ensure_may_join(run: &Owner, clues: Clues, config: &Config) -> Result<()> {
    let is_a_person = |it: &Owner| it.is_a_user() && !it.is_called("root");
    if !is_a_person(run) {
        return Ok(());
    }
    let own = charged::to_whom(clues, config)?.owner;
    ensure!(
        !is_a_person(&own) || own.key() == run.key(),
        "{LEASE} is a lease of {}, and this container was started by {}; if the variable comes from \
         the image, as after `docker commit`, add `-e {LEASE}=`",
        run.name,
        own.name
    );
    Ok(())
}
