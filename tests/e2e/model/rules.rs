//! The model: what the manual says that each operation does. No I/O, and no clock.
//!
//! It does not choose GPUs. It is told which a request got, once `queue.rs` has allowed them.

use std::collections::{BTreeMap, BTreeSet};

use super::accounts::Accounts;
use super::limits::{Extension, Since, Timer};
use super::operation::{
    Activity, Asker, Config, GPU_COUNT, Gpus, Limit, Name, Operation, Owner, Request, WHOLE, Wanted,
};

/// The number of an operation in its sequence. It is the model's only time.
pub type Step = usize;

#[derive(Clone, Default)]
pub struct Model {
    pub step: Step,
    pub config: Config,
    pub gpus: [Gpu; GPU_COUNT],
    /// The containers and `run`s that are running, also those without a GPU.
    pub holders: BTreeMap<Name, Holder>,
    /// The commands of `attach` that are running, each with its container.
    pub commands: BTreeMap<Name, Name>,
    /// The requests that have no answer yet, in the order of their arrival.
    pub queue: Vec<Waiter>,
    /// What each `run` that was granted has asked for, also after its end.
    pub runs: BTreeMap<Name, Request>,
    /// The jobs that are past a limit of their quota, and have been warned of it.
    pub warned: BTreeSet<Name>,
    /// When the config was last changed.
    pub configured: Step,
    pub accounts: Accounts,
    /// The processes without a lease, also after their end.
    pub outsiders: BTreeMap<Name, Outsider>,
}

#[derive(Clone, Default)]
pub struct Gpu {
    pub is_lost: bool,
    pub is_idle: bool,
    pub is_drained: bool,
    pub reserved_for: Option<String>,
    pub booking: Option<Booking>,
    pub outsider: Option<Name>,
}

#[derive(Clone)]
pub struct Outsider {
    pub gpu: usize,
    pub began: Step,
    /// The first `enforce` that it lived to see. An `evict` may have recorded it sooner.
    pub recorded: Option<Step>,
    pub ended: Option<Step>,
}

/// A reservation for a time that only [`Operation::BeginSlot`] brings about.
#[derive(Clone)]
pub struct Booking {
    pub owner: String,
    pub made: Step,
    pub has_begun: bool,
}

#[derive(Clone)]
pub struct Holder {
    /// The `run` that it has joined, or else its own name.
    pub job: Name,
    pub owner: String,
    pub is_run: bool,
    pub is_suspended: bool,
    /// Whether it is a `run` whose `rungpuctl` has been killed.
    pub is_orphan: bool,
    /// Its own `RUNGPU_TIME` or `--time`.
    pub timer: Option<Timer>,
    /// The last that root has given its job.
    pub extension: Option<Extension>,
    pub leases: BTreeMap<usize, Lease>,
}

/// One GPU of a holder.
#[derive(Clone)]
pub struct Lease {
    pub hold: Hold,
    pub since: Since,
    pub is_attached: bool,
    /// That of the `run` or the `attach` that asked for it.
    pub timer: Option<Timer>,
    pub extension: Option<Extension>,
    /// Whether a count has taken it as a part of a `run`'s GPUs. No other such count gets it.
    pub is_counted: bool,
    /// The commands of `attach` that it stays for. Without any, it stays until it is detached.
    commands: BTreeSet<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    Exclusive,
    Shared,
    /// In GiB.
    Share(u32),
}

#[derive(Clone)]
pub struct Waiter {
    pub request: Request,
    pub owner: String,
    /// Whether its request is that of a `run` that has ended.
    is_anew: bool,
    pub overtakers: usize,
}

impl Hold {
    /// What a GPU that is held so counts as, in parts of [`WHOLE`].
    pub fn weight(self) -> u32 {
        match self {
            Self::Share(size) => size,
            Self::Exclusive | Self::Shared => WHOLE,
        }
    }
}

impl Holder {
    pub fn gpus(&self) -> Gpus {
        self.leases.keys().copied().collect()
    }
}

impl Model {
    pub fn is_running(&self, name: Name) -> bool {
        self.holders.contains_key(&name)
            || self.commands.contains_key(&name)
            || self.gpus.iter().any(|gpu| gpu.outsider == Some(name))
    }

    pub fn is_occupied(&self, gpu: usize) -> bool {
        self.gpus[gpu].outsider.is_some()
    }

    pub fn gpus_of(&self, name: Name) -> Gpus {
        self.holders.get(&name).map(Holder::gpus).unwrap_or_default()
    }

    pub fn with_settings_of(&self, other: &Self) -> Self {
        Self { config: other.config.clone(), gpus: other.gpus.clone(), ..self.clone() }
    }

    pub fn is_run(&self, name: Name) -> bool {
        self.holders.get(&name).is_some_and(|holder| holder.is_run)
    }

    pub fn is_suspended(&self, name: Name) -> bool {
        self.holders.get(&name).is_some_and(|holder| holder.is_suspended)
    }

    pub fn is_waiting(&self, name: Name) -> bool {
        self.queue.iter().any(|waiter| waiter.request.name == name)
    }

    /// The waiter that `status` lists under this name.
    pub fn waiter_of(&self, holder: Name) -> Option<Name> {
        let waiter = self.queue.iter().find(|waiter| waiter.request.holder() == holder)?;
        Some(waiter.request.name)
    }

    /// The waiters that the operation evicts.
    pub fn evicted_waiters(&self, operation: &Operation) -> Vec<Name> {
        match operation {
            Operation::Evict(holder) => Vec::from_iter(self.waiter_of(*holder)),
            Operation::EvictOwner(owner) => {
                let waiters = self.queue.iter().filter(|waiter| waiter.owner == owner.key());
                waiters.map(|waiter| waiter.request.name).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The booking of a GPU, unless it is this owner's.
    pub fn booking_against(&self, gpu: usize, owner: &str) -> Option<&Booking> {
        self.gpus[gpu].booking.as_ref().filter(|booking| booking.owner != owner)
    }

    pub fn apply(&mut self, operation: &Operation) {
        if self.refuses(operation) {
            return;
        }
        match operation {
            Operation::Ask(request) => self.enqueue(request),
            Operation::Detach { container, gpus } => {
                let holder = self.holders.get_mut(container).unwrap();
                let gone = gpus.clone().unwrap_or(holder.gpus());
                holder.leases.retain(|gpu, _| !gone.contains(gpu));
            }
            Operation::Stop(name) | Operation::Kill(name) | Operation::Interrupt(name) => {
                self.end(*name);
            }
            Operation::Orphan(name) => self.orphan(*name),
            Operation::Evict(name) => match self.waiter_of(*name) {
                Some(waiter) => self.end(waiter),
                None => self.end_job(self.holders[name].job),
            },
            Operation::EvictOwner(owner) => {
                for waiter in self.evicted_waiters(operation) {
                    self.end(waiter);
                }
                for job in self.jobs_of(*owner) {
                    self.end_job(job);
                }
            }
            Operation::EvictSlurmJob(name) => self.end_job(self.holders[name].job),
            Operation::Suspend(name) => self.holders.get_mut(name).unwrap().is_suspended = true,
            Operation::Extend(name, limit) => self.extend(self.holders[name].job, *limit, false),
            Operation::Shorten(name, limit) => self.extend(self.holders[name].job, *limit, true),
            Operation::Enforce => {
                let unwarned = &self.jobs_past_quota() - &self.warned;
                self.enforce(&self.warned.clone());
                self.warned = unwarned;
            }
            Operation::EnforceInOutage => self.enforce(&BTreeSet::new()),
            Operation::BeginSlot(gpu) => {
                let gpu = &mut self.gpus[*gpu];
                let booking = gpu.booking.as_mut().unwrap();
                booking.has_begun = true;
                gpu.reserved_for = Some(booking.owner.clone());
            }
            Operation::SetActivity(gpus, activity) => {
                for gpu in gpus {
                    self.gpus[*gpu].is_idle = *activity == Activity::Idle;
                }
            }
            Operation::Drain(gpu) => self.close(*gpu, true, None),
            Operation::Reserve(gpu, owner) => self.close(*gpu, false, Some(*owner)),
            Operation::Book(gpu, owner) => {
                self.gpus[*gpu].booking =
                    Some(Booking { owner: owner.key(), made: self.step, has_begun: false });
            }
            Operation::Resume(gpu) => self.close(*gpu, false, None),
            Operation::ResumeFor(gpu, owner) => {
                let gpu = &mut self.gpus[*gpu];
                gpu.reserved_for.take_if(|its| *its == owner.key());
                gpu.booking.take_if(|booking| booking.owner == owner.key());
            }
            Operation::Configure(config) => {
                self.config = config.clone();
                self.configured = self.step;
            }
            Operation::Lose(gpu) => self.gpus[*gpu].is_lost = true,
            Operation::Recover(gpu) => self.gpus[*gpu].is_lost = false,
            Operation::Occupy(name, gpu) => {
                self.gpus[*gpu].outsider = Some(*name);
                let outsider =
                    Outsider { gpu: *gpu, began: self.step, recorded: None, ended: None };
                self.outsiders.insert(*name, outsider);
            }
            Operation::Vacate(gpu) => {
                let name = self.gpus[*gpu].outsider.take().unwrap();
                self.outsiders.get_mut(&name).unwrap().ended = Some(self.step);
            }
        }
        self.warned = &self.warned & &self.jobs();
        self.accounts.follow(&self.holders, self.step);
    }

    fn close(&mut self, gpu: usize, is_drained: bool, reserved_for: Option<Owner>) {
        if !is_drained {
            self.gpus[gpu].booking.take_if(|booking| booking.has_begun);
        }
        self.gpus[gpu].is_drained = is_drained;
        self.gpus[gpu].reserved_for = reserved_for.map(Owner::key);
    }

    fn enqueue(&mut self, request: &Request) {
        let anew = self.asked_anew(request);
        let is_anew = anew.is_some();
        let request = anew.unwrap_or_else(|| request.clone());
        let owner = match request.asker {
            Asker::Container { owner, .. } | Asker::Run { owner } => owner.key(),
            Asker::Joiner { run: holder, .. } | Asker::Attach { container: holder, .. } => {
                self.holders[&holder].owner.clone()
            }
        };
        self.queue.push(Waiter { request, owner, is_anew, overtakers: 0 });
    }

    /// A container that comes after its `run` has ended asks anew for what that asked for.
    fn asked_anew(&self, request: &Request) -> Option<Request> {
        if let Asker::Joiner { way, run } = request.asker
            && !self.is_run(run)
            && let Request { asker: Asker::Run { owner }, wanted, time, .. } =
                self.runs[&run].clone()
        {
            let asker = Asker::Container { way, owner };
            return Some(Request { asker, wanted, time, ..request.clone() });
        }
        None
    }

    /// Gives a waiter these GPUs.
    pub fn grant(&mut self, name: Name, gpus: &Gpus) {
        let place = self.queue.iter().position(|waiter| waiter.request.name == name).unwrap();
        let waiter = self.queue.remove(place);
        for earlier in &mut self.queue[..place] {
            earlier.overtakers += 1;
        }
        match waiter.request.asker {
            Asker::Attach { container, has_command } => {
                self.attach(&waiter.request, container, has_command, gpus);
            }
            _ => self.start(waiter, gpus),
        }
        self.accounts.follow(&self.holders, self.step);
    }

    fn new_lease(&self, request: &Request) -> Lease {
        Lease {
            hold: request.hold(),
            since: Since::step(self.step),
            is_attached: matches!(request.asker, Asker::Attach { .. }),
            timer: None,
            extension: None,
            is_counted: false,
            commands: BTreeSet::new(),
        }
    }

    fn start(&mut self, Waiter { request, owner, is_anew, .. }: Waiter, gpus: &Gpus) {
        let mut job = request.name;
        let mut lease = self.new_lease(&request);
        if let Asker::Joiner { run, .. } = request.asker {
            let runs_lease = self.holders[&run].leases.values().next().unwrap();
            job = run;
            lease.hold = runs_lease.hold;
            lease.since.earliest = runs_lease.since.earliest;
            lease.timer = self.holders[&run].timer;
            lease.extension = runs_lease.extension;
            lease.is_counted =
                matches!(request.wanted, Wanted::Count(count) if count < self.gpus_of(run).len());
        }
        let mut timer = request.time.map(|limit| Timer { since: lease.since, limit });
        if is_anew {
            lease.timer = timer.take();
        }
        let holder = Holder {
            job,
            owner,
            is_run: matches!(request.asker, Asker::Run { .. }),
            is_suspended: false,
            is_orphan: false,
            timer,
            extension: self.holders.get(&job).and_then(|run| run.extension),
            leases: gpus.iter().map(|gpu| (*gpu, lease.clone())).collect(),
        };
        if holder.is_run {
            self.runs.insert(request.name, request.clone());
        }
        self.holders.insert(request.name, holder);
    }

    fn attach(&mut self, request: &Request, container: Name, has_command: bool, new: &Gpus) {
        let mut lease = self.new_lease(request);
        lease.timer = request.time.map(|limit| Timer { since: lease.since, limit });
        if has_command {
            lease.commands.insert(request.name);
            self.commands.insert(request.name, container);
        }
        let leases = &mut self.holders.get_mut(&container).unwrap().leases;
        for (gpu, old) in leases.iter_mut() {
            let is_named = request.named().is_some_and(|named| named.contains(gpu));
            if is_named && !has_command {
                old.commands.clear();
            } else if is_named && !old.commands.is_empty() {
                old.commands.insert(request.name);
            }
        }
        leases.extend(new.iter().map(|gpu| (*gpu, lease.clone())));
    }

    /// A `run` keeps its GPUs while its command lives. Those of an `attach` stay for good, since
    /// nobody is left to detach them.
    fn orphan(&mut self, name: Name) {
        if let Some(run) = self.holders.get_mut(&name) {
            run.is_orphan = true;
        }
        let leases = self.holders.values_mut().flat_map(|holder| holder.leases.values_mut());
        for lease in leases.filter(|lease| lease.commands.contains(&name)) {
            lease.commands.clear();
        }
    }

    /// Ends one waiter, command, container or `run`.
    pub fn end(&mut self, name: Name) {
        self.queue.retain(|waiter| waiter.request.name != name);
        if let Some(container) = self.commands.remove(&name)
            && let Some(holder) = self.holders.get_mut(&container)
        {
            holder.leases.retain(|_, lease| {
                let has_asked = lease.commands.remove(&name);
                !has_asked || !lease.commands.is_empty()
            });
        }
        if let Some(holder) = self.holders.remove(&name)
            && let Some(attach) = self.waiter_of(name)
        {
            self.accounts.allow_last_grant(&holder.owner, self.step);
            self.end(attach);
        }
    }

    /// A container whose GPUs have all been detached is in nobody's way, and runs on.
    fn end_job(&mut self, job: Name) {
        let with_gpus = self.parts(job).filter(|(_, holder)| !holder.leases.is_empty());
        for name in Vec::from_iter(with_gpus.map(|(name, _)| name)) {
            self.end(name);
        }
    }

    fn extend(&mut self, job: Name, limit: Limit, shortens: bool) {
        let mut new =
            Extension { timer: Timer { since: Since::step(self.step), limit }, replaces: shortens };
        let earlier = self.parts(job).find_map(|(_, holder)| holder.extension);
        if let Some(earlier) = earlier.filter(|_| !shortens) {
            let leases = Vec::from_iter(self.parts(job).flat_map(|(_, part)| part.leases.values()));
            new.timer = earlier.timer.or_later(new.timer);
            new.replaces = earlier.replaces && leases.iter().all(|lease| lease.extension.is_some());
        }
        // It restarts the idle time, and moves a quota's end.
        self.warned.remove(&job);
        let extension = Some(new);
        for holder in self.holders.values_mut().filter(|holder| holder.job == job) {
            holder.extension = extension;
            for lease in holder.leases.values_mut() {
                lease.extension = extension;
            }
        }
    }

    /// A quota acts only on the jobs in `warned`.
    fn enforce(&mut self, warned: &BTreeSet<Name>) {
        for outsider in self.outsiders.values_mut().filter(|it| it.ended.is_none()) {
            outsider.recorded.get_or_insert(self.step);
        }
        let jobs = self.jobs();
        for holder in self.holders.values_mut().filter(|holder| !jobs.contains(&holder.job)) {
            holder.extension = None;
        }
        let due = self.enforcement(warned);
        for (container, gpu) in due.detached {
            self.holders.get_mut(&container).unwrap().leases.remove(&gpu);
        }
        for job in due.ended_jobs {
            self.end_job(job);
        }
    }

    /// The jobs that have a GPU.
    pub fn jobs(&self) -> BTreeSet<Name> {
        let with_gpus = self.holders.values().filter(|holder| !holder.leases.is_empty());
        with_gpus.map(|holder| holder.job).collect()
    }

    pub fn jobs_of(&self, owner: Owner) -> BTreeSet<Name> {
        let mut jobs = self.jobs();
        jobs.retain(|job| self.parts(*job).any(|(_, part)| part.owner == owner.key()));
        jobs
    }

    pub fn parts(&self, job: Name) -> impl Iterator<Item = (Name, &Holder)> {
        let parts = self.holders.iter().filter(move |(_, holder)| holder.job == job);
        parts.map(|(name, holder)| (*name, holder))
    }
}

impl Request {
    pub fn hold(&self) -> Hold {
        match self.wanted {
            Wanted::Named(_) => Hold::Shared,
            Wanted::Share(size) => Hold::Share(size),
            _ => Hold::Exclusive,
        }
    }
}
