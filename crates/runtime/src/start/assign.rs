//! From a request to its devices and their lease.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rungpu_linux::device_filter::{self, DeviceNumber};
use rungpu_linux::life::Life;
use rungpu_linux::{file, user};

use super::advice::QUEUE_OUTSIDE;
use super::scheduler::LeaseNeed;
use super::served::Served;
use super::{Assignment, Resolved, memory, resolve};
use crate::config::{Config, Loaded};
use crate::driver::{Host, Refresh};
use crate::gpu::{Device, Minor};
use crate::logging::TO_USER;
use crate::request::{Container, DeviceList, Hold, OnUnmet, Token};
use crate::share::history;
use crate::share::lease::Owner;
use crate::share::lease::ledger::{Draft, Lease, Ledger, Phase, Record, containers};
use crate::share::lease::rules::{Constraints, Want};
use crate::share::lease::wait::{self, Granted, Ticket, View};
use crate::text::Span;
use crate::{makes, select};

/// The UUIDs of the devices, and their lease.
type Outcome = (Vec<String>, Option<Lease>);

impl Resolved {
    /// Chooses the GPUs, waits for them if need be, and leases them for as long as `life` lasts.
    pub fn assign(mut self, life: Life) -> Result<Assignment> {
        if let Some(grant) = self.requested.caller.grant()
            && (!grant.devices.is_empty() || grant.lease.is_some())
        {
            let token = grant.lease.as_deref().map(str::parse).transpose()?;
            let lease = token.map(|token| Lease::of_shim(token, &life)).transpose()?;
            return Ok(Assignment { uuids: grant.devices.clone(), lease, resolved: self });
        }
        let mut newer_host = None;
        let (uuids, lease) = self.obtain(life, &mut newer_host)?;
        if let Some(host) = newer_host {
            self.host = host;
        }
        let assignment = Assignment { resolved: self, uuids, lease };
        assignment.warn_of_limits()?;
        Ok(assignment)
    }

    /// Makes every check before it waits, so a request that can never be met fails at once.
    fn obtain(&self, life: Life, newer_host: &mut Option<Host>) -> Result<Outcome> {
        let caller = &self.requested.caller;
        if let Some(container) = self.requested.container()
            && caller.addition().is_none()
            && !self.selection.devices.is_none()
            && self.selection.number().is_some()
            && self.reaches_gpus_anyway(container)?
        {
            self.refuse_count()?;
        }
        let draft = self.draft(life)?;
        let owner = draft.terms.owner.clone();
        self.check_owner(&owner)?;
        let view = View { host: &self.host, config: &self.requested.config };
        let want = self.want(view, &draft.life, &owner)?;
        if !caller.follows_shim() {
            self.warn_of_shortfalls(&want);
        }
        let count = want.count.unwrap_or(want.candidates.len());
        let among = Device::list(&want.candidates);
        log::debug!("{} asks for {count} of GPUs {among}, {}", draft.label, want.hold);

        let lease_need = self.lease_need(&want)?;
        if lease_need == LeaseNeed::Never {
            let uuids = want.candidates.iter().take(count).map(|device| device.uuid().into());
            return Ok((uuids.collect(), None));
        }
        let ledger = if caller.is_preview() { Ledger::open_to_read()? } else { Ledger::open()? };
        if want.candidates.is_empty() && lease_need != LeaseNeed::Always {
            self.remember(&draft, &want);
            return Ok((Vec::new(), None));
        }
        let granted = match &self.run {
            Some(run) => {
                let constraints = self.constraints(view.config, &owner);
                outcome(wait::join(&ledger, run, &draft, &want, &constraints)?)
            }
            None => self.queue(&ledger, draft, want, newer_host)?,
        };
        if let (_, Some(lease)) = &granted {
            history::collect_if_overdue(&ledger, lease.token());
        }
        Ok(granted)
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
        let mut ticket = Ticket::new(ledger.clone(), draft, &first, self.requested.caller.waiting)?;
        let view = View { host: &self.host, config: &self.requested.config };
        if let Some(outcome) = self.attempt(&mut ticket, first, view)? {
            return Ok(outcome);
        }
        // It has waited, so a GPU may have been lost or taken out of the pool.
        let mut config = self.requested.config.clone();
        loop {
            Loaded::read().refresh(&mut config);
            let freshness = resolve::freshness(&self.selection, &self.requested.request);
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
                return Ok((Vec::new(), None));
            }
            if let Some(outcome) = self.attempt(&mut ticket, want, view)? {
                return Ok(outcome);
            }
        }
    }

    /// `None` if it has had to wait.
    fn attempt<'a>(
        &self,
        ticket: &mut Ticket,
        mut want: Want<'a>,
        view: View<'a>,
    ) -> Result<Option<Outcome>> {
        if view.config.allocator.avoid_busy && want.count.is_some() {
            want.busy = busy(view);
        }
        let mut constraints = self.constraints(view.config, &want.owner);
        let attempted = ticket.attempt(&want, &mut constraints, view);
        let Some(granted) = attempted.map_err(|error| self.with_advice(error, view.config))? else {
            return Ok(None);
        };
        warn_of_restrictions(&want, &granted.devices, &constraints);
        Ok(Some(outcome(granted)))
    }

    fn want<'a>(&self, view: View<'a>, life: &Life, owner: &Owner) -> Result<Want<'a>> {
        let Self { selection, .. } = self;
        let request = &self.requested.request;
        let mut candidates = self.candidates(view)?;
        if self.requested.caller.addition().is_some() {
            leave_out_what_it_has(&mut candidates, selection.number(), life)?;
        }
        let max_time = owner.allowance(view.config).time;
        self.keep_to_max_time(&mut candidates, owner, max_time)?;
        if request.nvidia.on_unmet == OnUnmet::Refuse {
            select::check(&request.nvidia.requirements, view.host, &candidates)?;
        }
        let hold =
            if candidates.is_empty() { Hold::Monitor } else { self.hold_under(view.config)? };
        let is_all_by_cdi =
            view.host.gpus.len() > 1 && resolve::is_all_by_cdi(selection, request, view.host);
        let is_all = selection.devices == DeviceList::All || is_all_by_cdi;
        // A share of 80GB is the whole of a card that is sold as that, and has a little less.
        let smallest = candidates.iter().filter_map(Device::memory).min().unwrap_or(u64::MAX);
        let share = selection.memory.map(|size| size.bytes().min(smallest));
        Ok(Want {
            hold,
            candidates,
            // The share of a container that joins is the run's, and says nothing of a count.
            count: if self.run.is_some() { selection.count } else { selection.number() },
            share,
            time: selection.time,
            is_all: is_all && !selection.assigns(),
            only_watches: hold == Hold::Monitor && self.cannot_compute(),
            max_time,
            busy: Vec::new(),
            owner: owner.clone(),
        })
    }

    fn candidates<'a>(&self, View { host, config }: View<'a>) -> Result<Vec<Device<'a>>> {
        let Self { selection, .. } = self;
        let request = &self.requested.request;
        if selection.devices.is_none() {
            return Ok(Vec::new());
        }
        if let Some(run) = &self.run {
            return select::within_lease(selection, request, run.devices(), host);
        }
        match selection.number() {
            Some(count) => select::candidates(selection, request, count, config, host),
            None => select::named(&selection.devices, selection.origin, host),
        }
    }

    /// The ticket adds the restrictions, which it reads each time that it looks.
    fn constraints(&self, config: &Config, owner: &Owner) -> Constraints {
        let caller = &self.requested.caller;
        let asked = self.selection.wait.map(|wait| wait.0);
        Constraints {
            wait: if caller.is_preview() { Some(Duration::ZERO) } else { asked },
            max_wait: caller.waiting.is_capped.then_some(config.allocator.max_wait),
            order: config.allocator.order,
            max_gpus: owner.allowance(config).gpus,
            ..Constraints::default()
        }
    }

    /// Keeps a container that gets the driver and no GPU findable for `attach`.
    fn remember(&self, draft: &Draft, want: &Want) {
        // The shim leaves this to its hook, since only that knows the container's process.
        let knows_its_process = matches!(draft.phase, Some(Phase::Held { .. }));
        if knows_its_process && draft.id.is_some() {
            containers::remember(&Record::new(Token::of_life(&draft.life), draft, want, &[]));
        }
    }

    fn warn_of_shortfalls(&self, want: &Want) {
        let request = &self.requested.request;
        if request.nvidia.on_unmet == OnUnmet::Warn
            && let Err(unmet) =
                select::check(&request.nvidia.requirements, &self.host, &want.candidates)
        {
            log::warn!(target: TO_USER, "{unmet}");
        }
        if want.is_all {
            self.host.warn_of_missing();
        }
        let max_wait = self.requested.config.allocator.max_wait;
        let is_cut_short = self.requested.caller.waiting.is_capped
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

    /// Whether the container can open some GPU in a way that we cannot take from it.
    fn reaches_gpus_anyway(&self, container: &Container) -> Result<bool> {
        let vendor = self.host.vendor;
        let is_ours_to_withdraw =
            |minor: u32| self.requested.request.nodes.contains(&vendor.node(Minor(minor)).into());
        // A render node may be that of another make's graphics.
        let mut given = container.gpu_minors(vendor).filter(|minor| self.host.has_minor(*minor));
        if !given.all(|Minor(minor)| is_ours_to_withdraw(minor)) {
            return Ok(true);
        }
        // Nothing filters a rootless container's devices.
        let is_hosts_dev = |source: &Path| file::is_same(source, Path::new("/dev"));
        if user::is_rootless() && container.bound().any(is_hosts_dev) {
            return Ok(true);
        }
        let Some(major) = vendor.major()? else { return Ok(false) };
        let mut rules = container.device_rules.clone();
        rules.retain(|rule| {
            !(rule.major == Some(major) && rule.minor.is_some_and(is_ours_to_withdraw))
        });
        let mut numbers =
            self.host.gpus.iter().map(|gpu| DeviceNumber { major, minor: gpu.minor.0 });
        Ok(numbers.any(|number| device_filter::allows(&rules, number)))
    }
}

impl Assignment {
    pub fn devices(&self) -> Result<Vec<Device<'_>>> {
        select::by_uuids(&self.uuids, &self.resolved.host)
    }

    /// Says what this host cannot do for the container.
    fn warn_of_limits(&self) -> Result<()> {
        let Resolved { requested, host, .. } = &self.resolved;
        memory::warn_if_ignored(requested.request.nvidia.memory_limits, host, &self.devices()?);
        // `rungpuctl run` sets CUDA_VISIBLE_DEVICES itself.
        if requested.container().is_some()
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

fn leave_out_what_it_has(
    candidates: &mut Vec<Device>,
    count: Option<usize>,
    container: &Life,
) -> Result<()> {
    let held = Served::devices_of(container)?;
    candidates.retain(|device| !held.iter().any(|uuid| uuid == device.uuid()));
    let count = count.unwrap_or(0);
    ensure!(
        count <= candidates.len(),
        "{count} more GPUs requested, but this host has only {} that the container lacks",
        candidates.len()
    );
    Ok(())
}

/// The GPUs that a count is to avoid. Not knowing is no reason to refuse a start.
fn busy<'a>(view: View<'a>) -> Vec<Device<'a>> {
    let now = match makes::discover(view.host.vendor, view.config, Refresh::Always) {
        Ok(now) => now,
        Err(error) => {
            log::warn!("cannot tell which GPUs are busy: {error:#}");
            return Vec::new();
        }
    };
    let is_busy = |device: &Device| {
        now.device(device.uuid()).is_some_and(|now| !now.usage().processes.is_empty())
    };
    view.host.devices().filter(is_busy).collect()
}

fn outcome(granted: Granted) -> Outcome {
    (granted.devices.iter().map(|device| device.uuid().into()).collect(), granted.lease)
}
