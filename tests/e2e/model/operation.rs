//! What people do to a shared server, as plain data.

use std::collections::BTreeSet;
use std::fmt;

pub const GPU_COUNT: usize = 4;
/// The memory of each GPU, in GiB. It is also the unit in which quotas are counted here.
pub const WHOLE: u32 = 80;

/// What a process without a lease has of its GPU, in GiB.
pub const OUTSIDERS_MEMORY: u32 = 20;

/// GPUs by their index.
pub type Gpus = BTreeSet<usize>;

pub fn all_gpus() -> Gpus {
    (0..GPU_COUNT).collect()
}

/// `0,2`.
pub fn list(gpus: &Gpus) -> String {
    Vec::from_iter(gpus.iter().map(usize::to_string)).join(",")
}

/// A container (`c007`), a `rungpuctl run` (`r007`), a `rungpuctl attach` (`a007`) or a process without
/// a lease (`o007`). All are of one length, so that none is the start of another.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct Name {
    pub letter: char,
    pub number: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    Ask(Request),
    Detach {
        container: Name,
        /// `None` is all that it has.
        gpus: Option<Gpus>,
    },
    /// A container, or the command of a `run` or an `attach`, exits.
    Stop(Name),
    /// SIGKILL for a container, or for all processes of a `run` or a waiter.
    Kill(Name),
    /// Ctrl-C for a `run`, an `attach` or a waiter.
    Interrupt(Name),
    /// SIGKILL for the `rungpuctl` of a `run` or an `attach` alone. Its command goes on.
    Orphan(Name),
    /// Ctrl-Z for a `run`.
    Suspend(Name),
    Evict(Name),
    EvictOwner(Owner),
    /// Makes the job of that holder one of Slurm's, and runs the epilog's `evict --job`.
    EvictSlurmJob(Name),
    /// Root gives the job of that holder at least this long from now.
    Extend(Name, Limit),
    /// Root gives it exactly this long.
    Shorten(Name, Limit),
    /// Lets each [`Limit::Short`] pass, and runs `rungpuctl enforce`.
    Enforce,
    /// The same while ann's group cannot be looked up.
    EnforceInOutage,
    SetActivity(Gpus, Activity),
    Drain(usize),
    /// From now, and until well before any booking begins.
    Reserve(usize, Owner),
    /// For a slot that is [`Limit::UntilSlot`] away.
    Book(usize, Owner),
    /// The time of that GPU's booking has come.
    BeginSlot(usize),
    Resume(usize),
    ResumeFor(usize, Owner),
    Configure(Config),
    Lose(usize),
    Recover(usize),
    /// A process without a lease begins to compute on that GPU.
    Occupy(Name, usize),
    /// That GPU's process without a lease exits.
    Vacate(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub name: Name,
    pub asker: Asker,
    pub wanted: Wanted,
    pub time: Option<Limit>,
    /// Whether it waits for ever, or not at all.
    pub waits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Asker {
    Container { way: Way, owner: Owner },
    Run { owner: Owner },
    Joiner { way: Way, run: Name },
    Attach { container: Name, has_command: bool },
}

/// The ways of starting a container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    ShimRun,
    ShimCreate,
    Hook,
    HookByHand,
    Cdi,
    /// Through the shim, with the nodes that an engine's `--device` gives.
    Nodes,
    Configure,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    /// `none`.
    Nothing,
    /// These, shared with others who name them.
    Named(Gpus),
    /// These, to itself.
    Exclusive(Gpus),
    Count(usize),
    /// That many GiB of one GPU.
    Share(u32),
    /// All GPUs of the `run` that it joins.
    WholeRun,
}

/// An owner's name as it is typed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner(pub &'static str);

/// No check may rest on something being quick. So a limit either has passed by the time that it is
/// enforced, or never passes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Limit {
    Short,
    /// From the making of a booking to its beginning. No job asks for this one.
    UntilSlot,
    Long,
}

/// What the driver says of a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Busy,
    Idle,
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub pool: Gpus,
    pub is_fair: bool,
    /// It counts only on a host with the units.
    pub has_fence: bool,
    pub anns_quota: Quota,
    pub others_quota: Quota,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    pub max_gpus: Option<u32>,
    pub max_time: Option<Limit>,
    pub max_idle: Option<Limit>,
}

impl Operation {
    /// Whether it changes what a waiter may get, without anything that would wake it.
    pub fn changes_settings(&self) -> bool {
        matches!(
            self,
            Self::Drain(_)
                | Self::Reserve(..)
                | Self::Book(..)
                | Self::BeginSlot(_)
                | Self::Resume(_)
                | Self::ResumeFor(..)
                | Self::Configure(_)
                | Self::Lose(_)
                | Self::Recover(_)
                | Self::Occupy(..)
                | Self::Vacate(_)
        )
    }
}

impl Way {
    /// Whether the container's GPUs are named by their nodes.
    pub fn has_nodes(self) -> bool {
        matches!(self, Self::Cdi | Self::Nodes)
    }
}

impl Request {
    /// The name under which `status` lists it.
    pub fn holder(&self) -> Name {
        match self.asker {
            Asker::Attach { container, .. } => container,
            _ => self.name,
        }
    }

    pub fn named(&self) -> Option<&Gpus> {
        match &self.wanted {
            Wanted::Named(gpus) | Wanted::Exclusive(gpus) => Some(gpus),
            _ => None,
        }
    }
}

impl Owner {
    /// Names that differ only in case are one owner.
    pub fn key(self) -> String {
        self.0.to_lowercase()
    }
}

impl Limit {
    pub fn seconds(self) -> u32 {
        match self {
            Self::Short => 1,
            Self::UntilSlot => 43_200,
            Self::Long => 86_400,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            pool: all_gpus(),
            is_fair: false,
            has_fence: false,
            anns_quota: Quota::default(),
            others_quota: Quota::default(),
        }
    }
}

impl Config {
    pub fn quota(&self, owner: &str) -> Quota {
        if owner == "ann" { self.anns_quota } else { self.others_quota }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{:03}", self.letter, self.number)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ask(request) => write!(out, "{request}"),
            Self::Detach { container, gpus: None } => write!(out, "Detach({container})"),
            Self::Detach { container, gpus: Some(gpus) } => {
                write!(out, "Detach({container}, {gpus:?})")
            }
            Self::Configure(config) => write!(out, "{config}"),
            _ => write!(out, "{self:?}"),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: ", self.name)?;
        match self.asker {
            Asker::Container { way, owner } => write!(out, "{} starts it by {way:?}", owner.0),
            Asker::Run { owner } => write!(out, "{} runs it", owner.0),
            Asker::Joiner { way, run } => write!(out, "it joins {run} by {way:?}"),
            Asker::Attach { container, has_command: false } => write!(out, "attach to {container}"),
            Asker::Attach { container, has_command: true } => {
                write!(out, "attach to {container} for a command")
            }
        }?;
        write!(out, ", {:?}", self.wanted)?;
        if let Some(limit) = self.time {
            write!(out, ", time {limit:?}")?;
        }
        if self.waits {
            write!(out, ", waiting")?;
        }
        Ok(())
    }
}

impl fmt::Display for Config {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Configure(pool {:?}", self.pool)?;
        if self.is_fair {
            write!(out, ", fair")?;
        }
        if self.has_fence {
            write!(out, ", fence")?;
        }
        for (owners, quota) in [("ann", self.anns_quota), ("others", self.others_quota)] {
            if quota != Quota::default() {
                write!(out, ", {owners}: {quota:?}")?;
            }
        }
        write!(out, ")")
    }
}
