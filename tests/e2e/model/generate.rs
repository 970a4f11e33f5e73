//! Chooses the next operation at random, among those that the model admits.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::operation::{
    Activity, Asker, Config, GPU_COUNT, Gpus, Limit, Name, Operation, Owner, Quota, Request,
    Wanted, Way, all_gpus,
};
use super::rules::Model;

/// Makes an operation of one kind, unless there is nothing to do it to.
type Kind = fn(&mut Generator, &Model) -> Option<Operation>;

/// Each kind of operation, and how often it is chosen.
const KINDS: &[(usize, Kind)] = &[
    (10, Generator::start),
    (5, Generator::run),
    (12, Generator::join),
    (3, Generator::join_too_late),
    (20, Generator::attach),
    (8, Generator::detach),
    (8, |it, model| Some(Operation::Stop(it.anyone(model)?))),
    (4, |it, model| Some(Operation::Kill(it.anyone(model)?))),
    (8, |it, model| Some(Operation::Interrupt(it.anyone(model)?))),
    (3, |it, model| Some(Operation::Orphan(it.anyone(model)?))),
    (6, |it, model| Some(Operation::Evict(it.anyone(model)?))),
    (1, |it, _| Some(Operation::EvictOwner(it.owner()))),
    (2, |it, model| Some(Operation::EvictSlurmJob(it.anyone(model)?))),
    (4, |it, model| Some(Operation::Suspend(it.anyone(model)?))),
    (5, Generator::extend),
    (8, Generator::enforce),
    (6, |_, _| Some(Operation::EnforceInOutage)),
    (12, |it, _| Some(Operation::BeginSlot(it.gpu()))),
    (2, Generator::set_activity),
    (1, |it, _| Some(Operation::Drain(it.gpu()))),
    (2, |it, _| Some(Operation::Reserve(it.gpu(), it.owner()))),
    (3, |it, _| Some(Operation::Book(it.gpu(), it.owner()))),
    (5, Generator::resume),
    (2, |it, _| Some(Operation::Configure(it.config()))),
    (1, |it, _| Some(Operation::Lose(it.gpu()))),
    (6, |it, _| Some(Operation::Recover(it.gpu()))),
    (3, |it, model| {
        Some(Operation::Occupy(Name { letter: 'o', number: model.step + 1 }, it.gpu()))
    }),
    (8, |it, _| Some(Operation::Vacate(it.gpu()))),
];

/// A longer queue adds little but time.
const MAX_WAITERS: usize = 4;

pub struct Generator {
    random: TestRng,
    /// Each of [`KINDS`], as often as it is to be chosen in this sequence.
    kinds: Vec<Kind>,
}

impl Generator {
    /// Each sequence favours some kinds of operation. A few features then meet again and again,
    /// which an even mix would seldom bring about.
    pub fn new(seed: u32) -> Self {
        let seed = [seed, 0, 0, 0, 0, 0, 0, 0].map(u32::to_le_bytes).concat();
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        let mut generator = Self { random, kinds: Vec::new() };
        for (weight, kind) in KINDS {
            let favour = generator.pick(&[1, 1, 5]);
            generator.kinds.extend(std::iter::repeat_n(kind, weight * favour));
        }
        generator
    }

    /// Gives the sequence a config, and some idle GPUs.
    pub fn opening(&mut self) -> [Operation; 2] {
        let mut idle = all_gpus();
        idle.retain(|_| !self.one_in(3));
        [Operation::Configure(self.config()), Operation::SetActivity(idle, Activity::Idle)]
    }

    pub fn next(&mut self, model: &Model) -> Operation {
        // What comes of a warning tells most.
        if !model.warned.is_empty() && self.one_in(2) {
            let next = if self.one_in(3) { Operation::EnforceInOutage } else { Operation::Enforce };
            if model.admits(&next) {
                return next;
            }
        }
        loop {
            let kind = self.pick(&self.kinds.clone());
            if let Some(operation) = kind(self, model).filter(|it| model.admits(it)) {
                return operation;
            }
        }
    }

    fn start(&mut self, model: &Model) -> Option<Operation> {
        let asker = Asker::Container { way: self.way(), owner: self.owner() };
        let wanted = match self.below(6) {
            0 | 1 => Wanted::Nothing,
            2 => Wanted::Named(self.gpus()),
            _ => self.wanted_alone(),
        };
        self.ask(model, asker, wanted)
    }

    fn run(&mut self, model: &Model) -> Option<Operation> {
        let asker = Asker::Run { owner: self.owner() };
        let wanted = self.wanted_alone();
        self.ask(model, asker, wanted)
    }

    fn join(&mut self, model: &Model) -> Option<Operation> {
        let run = self.one_of(model.holders.keys().copied().filter(|name| model.is_run(*name)))?;
        let wanted = match self.below(6) {
            0 => Wanted::Named(self.gpus()),
            1 => Wanted::Named(Gpus::from([self.one_of(model.gpus_of(run))?])),
            2 | 3 => Wanted::Count(self.pick(&[1, 1, 2])),
            _ => Wanted::WholeRun,
        };
        let asker = Asker::Joiner { way: self.way(), run };
        self.ask(model, asker, wanted)
    }

    fn join_too_late(&mut self, model: &Model) -> Option<Operation> {
        let run = self.one_of(model.runs.keys().copied().filter(|name| !model.is_run(*name)))?;
        let asker = Asker::Joiner { way: self.way(), run };
        self.ask(model, asker, Wanted::WholeRun)
    }

    fn attach(&mut self, model: &Model) -> Option<Operation> {
        let container = self.one_of(model.holders.keys().copied())?;
        let wanted = match self.below(5) {
            0 => Wanted::Named(Gpus::from([self.one_of(model.gpus_of(container))?])),
            1 | 2 => Wanted::Named(self.gpus()),
            _ => Wanted::Count(self.pick(&[1, 1, 2])),
        };
        let asker = Asker::Attach { container, has_command: self.one_in(2) };
        self.ask(model, asker, wanted)
    }

    fn ask(&mut self, model: &Model, asker: Asker, wanted: Wanted) -> Option<Operation> {
        let letter = match asker {
            Asker::Container { .. } | Asker::Joiner { .. } => 'c',
            Asker::Run { .. } => 'r',
            Asker::Attach { .. } => 'a',
        };
        let time = self.limit();
        let name = Name { letter, number: model.step + 1 };
        let joins = matches!(asker, Asker::Joiner { run, .. } if model.is_run(run));
        let waits = !joins && model.queue.len() < MAX_WAITERS && !self.one_in(6);
        Some(Operation::Ask(Request { name, asker, wanted, time, waits }))
    }

    fn detach(&mut self, model: &Model) -> Option<Operation> {
        let container = self.one_of(model.holders.keys().copied())?;
        let gpu = self.one_of(model.gpus_of(container))?;
        let gpus = if self.one_in(3) { None } else { Some(Gpus::from([gpu])) };
        Some(Operation::Detach { container, gpus })
    }

    fn extend(&mut self, model: &Model) -> Option<Operation> {
        let holder = self.one_of(model.holders.keys().copied())?;
        let limit = self.pick(&[Limit::Short, Limit::Long]);
        if self.one_in(2) {
            Some(Operation::Shorten(holder, limit))
        } else {
            Some(Operation::Extend(holder, limit))
        }
    }

    /// It tells most where a limit passes.
    fn enforce(&mut self, model: &Model) -> Option<Operation> {
        let is_worth_it = model.has_short_limit() || self.one_in(8);
        let has_outsider = model.gpus.iter().any(|gpu| gpu.outsider.is_some());
        (has_outsider || is_worth_it && !model.jobs().is_empty()).then_some(Operation::Enforce)
    }

    fn set_activity(&mut self, model: &Model) -> Option<Operation> {
        let has_max_idle = |quota: Quota| quota.max_idle.is_some();
        if !has_max_idle(model.config.anns_quota) && !has_max_idle(model.config.others_quota) {
            return None;
        }
        let activity =
            self.pick(&[Activity::Idle, Activity::Idle, Activity::Busy, Activity::Unknown]);
        let gpus = if self.one_in(4) { all_gpus() } else { self.gpus() };
        Some(Operation::SetActivity(gpus, activity))
    }

    fn resume(&mut self, model: &Model) -> Option<Operation> {
        let gpu = self.gpu();
        let is_closed = model.gpus[gpu].is_drained || model.gpus[gpu].reserved_for.is_some();
        if !is_closed && model.gpus[gpu].booking.is_none() {
            return None;
        }
        if self.one_in(2) {
            Some(Operation::Resume(gpu))
        } else {
            Some(Operation::ResumeFor(gpu, self.owner()))
        }
    }

    fn config(&mut self) -> Config {
        let mut pool = all_gpus();
        if self.one_in(4) {
            pool = &pool - &self.gpus();
        }
        Config {
            pool,
            is_fair: self.one_in(3),
            has_fence: !self.one_in(4),
            anns_quota: self.quota(),
            others_quota: self.quota(),
        }
    }

    fn quota(&mut self) -> Quota {
        let short = Some(Limit::Short);
        let long = Some(Limit::Long);
        Quota {
            max_gpus: self.pick(&[None, None, None, Some(1), Some(2), Some(3)]),
            max_time: self.pick(&[None, None, None, None, None, long, long, short]),
            max_idle: self.pick(&[None, None, long, short, short]),
        }
    }

    /// What leaves nothing to those who share by name.
    fn wanted_alone(&mut self) -> Wanted {
        match self.below(5) {
            0 => Wanted::Exclusive(self.gpus()),
            1 => Wanted::Share(self.pick(&[20, 40, 60])),
            _ => Wanted::Count(self.pick(&[1, 1, 2, 2, 3])),
        }
    }

    /// Some holder, command or waiter. Waiters are few and soon gone, so they are favoured.
    fn anyone(&mut self, model: &Model) -> Option<Name> {
        let requests = model.queue.iter().map(|waiter| &waiter.request);
        let waiter = self.one_of(requests.flat_map(|request| [request.name, request.holder()]));
        if waiter.is_some() && self.one_in(3) {
            return waiter;
        }
        self.one_of(model.holders.keys().chain(model.commands.keys()).copied())
    }

    fn way(&mut self) -> Way {
        use Way::*;
        self.pick(&[ShimRun, ShimCreate, Hook, HookByHand, Cdi, Nodes, Configure])
    }

    fn owner(&mut self) -> Owner {
        Owner(if self.one_in(20) { "Ann" } else { self.pick(&["ann", "ann", "bob", "bob", "cy"]) })
    }

    fn limit(&mut self) -> Option<Limit> {
        self.pick(&[None, None, None, None, Some(Limit::Short), Some(Limit::Long)])
    }

    /// One GPU or two.
    fn gpus(&mut self) -> Gpus {
        let count = self.pick(&[1, 1, 2]);
        (0..count).map(|_| self.gpu()).collect()
    }

    fn gpu(&mut self) -> usize {
        self.below(GPU_COUNT)
    }

    fn one_of<T: Copy>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items = Vec::from_iter(items);
        (!items.is_empty()).then(|| self.pick(&items))
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random.next_u32() as usize % limit
    }
}

/// Ends what is left, so that the history can be checked in full. `None` once nothing is.
pub fn wind_down(model: &Model) -> Option<Operation> {
    if let Some(waiter) = model.queue.last() {
        return Some(Operation::Kill(waiter.request.name));
    }
    if let Some(gpu) = all_gpus().into_iter().find(|gpu| model.is_occupied(*gpu)) {
        return Some(Operation::Vacate(gpu));
    }
    let name = *model.holders.keys().chain(model.commands.keys()).next()?;
    Some(if model.is_suspended(name) { Operation::Kill(name) } else { Operation::Stop(name) })
}
