//! Which operations the model has an answer for, and which of an admin's commands must be refused.

use std::collections::BTreeSet;

use super::operation::{Asker, Limit, Name, Operation, Request, Wanted};
use super::rules::{Booking, Holder, Model, Waiter};

/// A waiter that has been overtaken eight times changes its place, which the model leaves out.
const MAX_OVERTAKERS: usize = 7;

impl Model {
    /// Whether the operation can be done now, and the manual says what it then does.
    pub fn admits(&self, operation: &Operation) -> bool {
        if !self.warned.is_empty() && operation.may_change_a_limit() {
            return false;
        }
        match operation {
            Operation::Stop(name)
            | Operation::Interrupt(name)
            | Operation::Orphan(name)
            | Operation::Suspend(name)
                if self.is_suspended(*name) =>
            {
                false
            }
            Operation::Suspend(name) => self.is_run(*name),
            Operation::Ask(request) => self.admits_request(request),
            Operation::Detach { container, gpus } => {
                let has_them = |holder: &Holder| gpus.iter().all(|it| it.is_subset(&holder.gpus()));
                self.is_at_rest(*container) && has_them(&self.holders[container])
            }
            Operation::Stop(name) => self.holders.contains_key(name) || self.command_may_end(*name),
            Operation::Kill(name) => self.holders.contains_key(name) || self.is_waiting(*name),
            Operation::Interrupt(name) => {
                self.is_run(*name) || self.is_waiting(*name) || self.command_may_end(*name)
            }
            Operation::Orphan(name) => self.is_run(*name) || self.commands.contains_key(name),
            Operation::Evict(name) => {
                !self.gpus_of(*name).is_empty() || self.waiter_of(*name).is_some()
            }
            Operation::Extend(name, _)
            | Operation::Shorten(name, _)
            | Operation::EvictSlurmJob(name) => !self.gpus_of(*name).is_empty(),
            Operation::Lose(gpu) => {
                let sound = self.gpus.iter().filter(|gpu| !gpu.is_lost).count();
                sound > 2 && !self.is_occupied(*gpu)
            }
            Operation::Occupy(_, gpu) => !self.is_occupied(*gpu) && !self.gpus[*gpu].is_lost,
            Operation::Vacate(gpu) => self.is_occupied(*gpu),
            Operation::Recover(gpu) => self.gpus[*gpu].is_lost,
            Operation::Enforce => self.admits_enforce(),
            // A waiter would go by another quota meanwhile. A warning shows that `enforce` has
            // found the group before.
            Operation::EnforceInOutage => {
                self.queue.is_empty() && !self.warned.is_empty() && self.admits_enforce()
            }
            Operation::BeginSlot(gpu) => {
                let gpu = &self.gpus[*gpu];
                gpu.booking.is_some() && !gpu.is_drained && gpu.reserved_for.is_none()
            }
            Operation::EvictOwner(_)
            | Operation::SetActivity(..)
            | Operation::Drain(_)
            | Operation::Reserve(..)
            | Operation::Book(..)
            | Operation::Resume(_)
            | Operation::ResumeFor(..)
            | Operation::Configure(_) => true,
        }
    }

    /// A job whose GPUs change between its warning and its end may be warned anew.
    fn admits_enforce(&self) -> bool {
        let due = self.enforcement(&self.warned);
        let on_time = self.enforcement(&BTreeSet::new());
        let changes = |(name, _): (Name, &Holder)| {
            self.waiter_of(name).is_some() || on_time.detached.iter().any(|(it, _)| *it == name)
        };
        due.detached.iter().all(|(container, _)| self.is_at_rest(*container))
            && !self.jobs_past_quota().iter().any(|job| self.parts(*job).any(changes))
    }

    fn admits_request(&self, request: &Request) -> bool {
        let could_overtake = |waiter: &Waiter| waiter.overtakers + self.queue.len();
        if self.queue.iter().any(|waiter| could_overtake(waiter) > MAX_OVERTAKERS) {
            return false;
        }
        // An engine turns a CDI name into nodes, and a lost GPU's node stops the start.
        let has_cdi_devices =
            request.wanted != Wanted::Nothing && self.gpus.iter().all(|gpu| !gpu.is_lost);
        match request.asker {
            Asker::Container { way, .. } => !way.has_nodes() || has_cdi_devices,
            Asker::Run { .. } => true,
            Asker::Joiner { way, run } if !self.is_run(run) => {
                let asks_nothing_else =
                    request.wanted == Wanted::WholeRun && request.time.is_none();
                self.runs.contains_key(&run)
                    && asks_nothing_else
                    && (!way.has_nodes() || has_cdi_devices)
            }
            Asker::Joiner { way, run } => {
                let is_sound = |gpu: &usize| !self.gpus[*gpu].is_lost;
                // Counts wait for each other outside the queue, which the model leaves out.
                let may_wait = request.waits && matches!(request.wanted, Wanted::Count(_));
                !may_wait
                    && self.holders[&run].gpus().iter().all(is_sound)
                    && (!way.has_nodes() || has_cdi_devices)
            }
            Asker::Attach { container, .. } => {
                self.is_at_rest(container) && self.admits_attach(request, container)
            }
        }
    }

    /// Whether it is a running container for which no `attach` waits. The manual does not say what
    /// a waiting `attach` asks for once its container's GPUs have changed.
    fn is_at_rest(&self, name: Name) -> bool {
        self.holders.contains_key(&name) && !self.is_run(name) && self.waiter_of(name).is_none()
    }

    fn command_may_end(&self, name: Name) -> bool {
        self.commands.get(&name).is_some_and(|container| self.waiter_of(*container).is_none())
    }

    /// The manual does not say what `--time` means for a GPU that the container has already, or
    /// whether root's extension of a container's own time outlives all of its job's GPUs.
    fn admits_attach(&self, request: &Request, container: Name) -> bool {
        let holder = &self.holders[&container];
        let has_some_already = request.named().is_some_and(|it| !it.is_disjoint(&holder.gpus()));
        if request.time.is_some() && has_some_already {
            return false;
        }
        // It is refused once that time has passed, and no check may rest on being quick.
        if holder.leases.is_empty() && holder.timer.is_some_and(|timer| timer.limit == Limit::Short)
        {
            return false;
        }
        let is_extended = holder.timer.is_some() && holder.extension.is_some();
        !is_extended || self.jobs().contains(&holder.job)
    }

    /// Whether it is an admin's command that must fail, and change nothing.
    pub fn refuses(&self, operation: &Operation) -> bool {
        match operation {
            Operation::EvictOwner(owner) => {
                self.jobs_of(*owner).is_empty() && self.evicted_waiters(operation).is_empty()
            }
            Operation::Extend(name, limit) | Operation::Shorten(name, limit) => {
                let is_too_soon =
                    |booking: &Booking| booking.has_begun || *limit > Limit::UntilSlot;
                let is_booked = |(_, part): (Name, &Holder)| {
                    part.gpus()
                        .iter()
                        .any(|gpu| self.booking_against(*gpu, &part.owner).is_some_and(is_too_soon))
                };
                self.parts(self.holders[name].job).any(is_booked)
            }
            Operation::Reserve(gpu, _) => self.gpus[*gpu].is_drained,
            // Any two bookings of one GPU overlap.
            Operation::Book(gpu, _) => self.gpus[*gpu].booking.is_some(),
            _ => false,
        }
    }
}

impl Operation {
    /// Whether it could move the deadline that a job has been warned of, in a way that the model
    /// does not follow.
    fn may_change_a_limit(&self) -> bool {
        match self {
            Self::Ask(request) => {
                matches!(request.asker, Asker::Joiner { .. } | Asker::Attach { .. })
            }
            Self::Detach { .. }
            | Self::Stop(_)
            | Self::Kill(_)
            | Self::Interrupt(_)
            | Self::SetActivity(..)
            | Self::Configure(_)
            | Self::Lose(_)
            | Self::Recover(_) => true,
            _ => false,
        }
    }
}
