//! From a request to its devices and their lease.

use std::time::Duration;

use anyhow::Result;
use rungpu_linux::file;
use rungpu_linux::life::Life;

use super::advice::QUEUE_OUTSIDE;
use super::outsiders::{self, Regard};
use super::{Assignment, Resolved, memory, resolve};
use crate::config::{Config, Loaded};
use crate::driver::Host;
use crate::gpu::Device;
use crate::logging::TO_USER;
use crate::oci::grant::Grant;
use crate::request::{DeviceList, Hold, OnUnmet, Token};
use crate::share::history;
use crate::share::lease::Owner;
use crate::share::lease::ledger::{Draft, Lease, Ledger, Record};
use crate::share::lease::rules::{Constraints, Want};
use crate::share::lease::wait::{self, Attempt, Granted, Ticket, View};
use crate::share::outside::Readings;
use crate::share::scheduler::LeaseNeed;
use crate::text::Span;
use crate::{makes, select};

#[derive(Default)]
struct Outcome {
    uuids: Vec<String>,
    lease: Option<Lease>,
    without_gpus: Option<Record>,
}

impl Resolved {
    /// Chooses the GPUs, waits for them if need be, and leases them for as long as `life` lasts.
    pub fn assign(mut self, life: Life) -> Result<Assignment> {
        let mut newer_host = None;
        let Outcome { uuids, lease, without_gpus } = self.obtain(life, &mut newer_host)?;
        if let Some(host) = newer_host {
            self.host = host;
        }
        let assignment = Assignment { resolved: self, uuids, lease, without_gpus };
        assignment.get_past_fence()?;
        assignment.warn_of_limits()?;
        Ok(assignment)
    }

    /// The devices that the shim has granted, for a hook that was handed nothing.
    pub(super) fn with_grant(mut self, grant: &Grant, life: Life) -> Result<Assignment> {
        let mut without_gpus = None;
        if grant.devices.is_empty() && grant.lease.is_none() {
            self.selection.devices = DeviceList::NONE;
            without_gpus = self.obtain(life, &mut None)?.without_gpus;
        }
        Ok(Assignment { resolved: self, uuids: grant.devices.clone(), lease: None, without_gpus })
    }

    /// Makes every check before it waits, so a request that can never be met fails at once.
    fn obtain(&self, life: Life, newer_host: &mut Option<Host>) -> Result<Outcome> {
        if let Some(container) = self.start.starting_container()
            && !self.selection.devices.is_none()
            && self.selection.number().is_some()
            && self.reaches_gpus_anyway(container)?
        {
            self.refuse_count()?;
        }
        let draft = self.draft(life)?;
        let owner = draft.terms.owner.clone();
        self.check_owner(&owner)?;
        let view = View { host: &self.host, config: &self.start.config };
        let want = self.want(view, &draft.life, &owner)?;
        self.warn_of_shortfalls(&want);
        let count = want.count.unwrap_or(want.candidates.len());
        let among = Device::list(&want.candidates);
        log::debug!("{} asks for {count} of GPUs {among}, {}", draft.label, want.hold);

        let lease_need = match self.start.allocated_by.scheduled() {
            Some(scheduled) => scheduled.lease_need(self.asking(), &want)?,
            None => LeaseNeed::IfItGetsGpus,
        };
        if lease_need == LeaseNeed::Never {
            let devices = want.candidates.iter().copied().take(count).collect();
            return Ok(Granted { devices, lease: None }.into());
        }
        let ledger = if draft.phase.is_some() { Ledger::open()? } else { Ledger::open_to_read()? };
        if want.candidates.is_empty() && lease_need != LeaseNeed::Always {
            let record = Record::new(Token(file::random()?), &draft, &want, &[]);
            return Ok(Outcome { without_gpus: Some(record), ..Outcome::default() });
        }

        let outcome = match &self.run {
            Some(run) => {
                let constraints = self.constraints(view.config, &owner);
                wait::join(&ledger, run, &draft, &want, &constraints)?.into()
            }
            None => self.queue(&ledger, draft, want, newer_host)?,
        };
        if let Some(lease) = &outcome.lease {
            history::collect_if_overdue(&ledger, lease.token());
        }
        Ok(outcome)
    }

    fn queue(
        &self,
        ledger: &Ledger,
        draft: Draft,
        first: Want,
        newer_host: &mut Option<Host>,
    ) -> Result<Outcome> {
        let life = draft.life.clone();
        let owner = first.owner.clone();
        let mut readings = Readings::default();
        let mut ticket = Ticket::new(ledger.clone(), draft, &first, self.start.caller.waiting)?;
        let view = View { host: &self.host, config: &self.start.config };
        if let Some(outcome) = self.attempt(&mut ticket, &mut readings, first, view)? {
            return Ok(outcome);
        }
        // It has waited, so a GPU may have been lost or taken out of the pool.
        let mut config = self.start.config.clone();
        loop {
            Loaded::read().refresh(&mut config);
            let freshness = resolve::freshness(&self.selection, &self.start.request);
            let host = match makes::discover(self.host.vendor, &config, freshness) {
                Ok(host) => newer_host.insert(host),
                Err(fault) => {
                    ticket.wait_out(fault, &self.constraints(&config, &owner))?;
                    continue;
                }
            };
            let view = View { host, config: &config };
            let want = self.want(view, &life, &owner)?;
            // Another `attach` has given the container the same GPUs.
            if want.candidates.is_empty() {
                return Ok(Outcome::default());
            }
            if let Some(outcome) = self.attempt(&mut ticket, &mut readings, want, view)? {
                return Ok(outcome);
            }
        }
    }

    /// `None` if it has had to wait.
    fn attempt<'a>(
        &self,
        ticket: &mut Ticket,
        readings: &mut Readings,
        mut want: Want<'a>,
        view: View<'a>,
    ) -> Result<Option<Outcome>> {
        let mut constraints = self.constraints(view.config, &want.owner);
        let regard = self.regard_for_outsiders(&want, view);
        if regard != Regard::None {
            want.unasked = want.candidates.clone();
        }
        loop {
            // What has once been fresh stays so for this attempt, however slow the driver is.
            want.unasked.retain(|device| !readings.is_fresh(device));
            want.outside = outsiders::in_the_way(&want, readings, regard)?;
            let attempted = ticket.attempt(&want, &mut constraints, view);
            match attempted.map_err(|error| self.with_advice(error, view.config))? {
                Attempt::MustAsk(chosen) => {
                    readings.renew(&chosen, &want.candidates, view.host, view.config);
                    want.unasked.retain(|device| !chosen.contains(device));
                }
                Attempt::Waited => return Ok(None),
                Attempt::Granted(granted) => {
                    warn_of_restrictions(&want, &granted.devices, &constraints);
                    outsiders::warn_of_company(&want, &granted.devices);
                    return Ok(Some(Outcome::from(*granted)));
                }
            }
        }
    }

    /// The ticket adds the restrictions, which it reads each time that it looks.
    fn constraints(&self, config: &Config, owner: &Owner) -> Constraints {
        let caller = &self.start.caller;
        let asked = self.selection.wait.map(|wait| wait.0);
        Constraints {
            wait: if caller.is_preview() { Some(Duration::ZERO) } else { asked },
            max_wait: caller.waiting.is_capped.then_some(config.allocator.max_wait),
            order: config.allocator.order,
            max_gpus: owner.allowance(config).gpus,
            ..Constraints::default()
        }
    }

    fn warn_of_shortfalls(&self, want: &Want) {
        let request = &self.start.request;
        if request.nvidia.on_unmet == OnUnmet::Warn
            && let Err(unmet) =
                select::check(&request.nvidia.requirements, &self.host, &want.candidates)
        {
            log::warn!(target: TO_USER, "{unmet}");
        }
        if want.is_all {
            self.host.warn_of_missing();
        }
        let max_wait = self.start.config.allocator.max_wait;
        let is_cut_short = self.start.caller.waiting.is_capped
            && self.selection.wait.is_some_and(|wait| wait.0 > max_wait);
        // After a short wait, the refusal says the same soon enough.
        if is_cut_short && max_wait.as_secs() > 0 {
            log::warn!(
                target: TO_USER,
                "under an engine a start waits {} at most (max-wait), whatever RUNGPU_WAIT says; \
                 to queue for longer, use {QUEUE_OUTSIDE}",
                Span(max_wait)
            );
        }
    }
}

impl Assignment {
    pub fn devices(&self) -> Result<Vec<Device<'_>>> {
        select::by_uuids(&self.uuids, &self.resolved.host)
    }

    /// Says what this host cannot do for the container.
    fn warn_of_limits(&self) -> Result<()> {
        let Resolved { start, host, .. } = &self.resolved;
        memory::warn_if_ignored(start.request.nvidia.memory_limits, host, &self.devices()?);
        // `rungpuctl run` sets CUDA_VISIBLE_DEVICES itself.
        if start.container().is_some()
            && let Some(warning) = host.isolation_warning(self.uuids.len())
        {
            log::warn!("{warning}");
        }
        Ok(())
    }
}

fn warn_of_restrictions(want: &Want, granted: &[Device], constraints: &Constraints) {
    if want.is_all {
        for device in want.candidates.iter().filter(|device| !granted.contains(device)) {
            if let Some(why) = want.closure(device, constraints) {
                log::warn!(target: TO_USER, "leaving out GPU {device}, which is {why}");
            }
        }
    }
    // A job with a time of its own gets only GPUs that are free for all of it.
    if want.time.is_some() || want.hold == Hold::Monitor {
        return;
    }
    let booking_of =
        |device| Some((device, constraints.restrictions.next_booking(device, &want.owner)?));
    let first = granted.iter().filter_map(booking_of).min_by_key(|(_, booking)| booking.starts_in);
    if let Some((device, booking)) = first {
        log::warn!(
            target: TO_USER,
            "GPU {device} is booked for {} in {}, so this job's time on it ends then",
            booking.owner,
            Span(booking.starts_in)
        );
    }
}

impl From<Granted<'_>> for Outcome {
    fn from(granted: Granted) -> Self {
        let uuids = granted.devices.iter().map(|device| device.uuid().into()).collect();
        Self { uuids, lease: granted.lease, without_gpus: None }
    }
}
