//! The flow of a start, which every way in shares:
//!
//! ```text
//! Container --read--> Start --resolve--> Resolved --assign--> Assignment --> Delivery --activate--> GPUs
//!                     its request        plus the host        plus GPUs      all but the image
//! ```
//!
//! No step changes what an earlier one has found. A way in differs only in the [`Caller`] that it
//! passes, and in where it stops. The shim stops at the delivery, and hands that to its hook.

pub mod activate;
mod advice;
mod assign;
mod caller;
mod cdi;
pub mod delivery;
pub mod given_nodes;
mod handover;
pub mod memory;
mod misread;
mod notices;
mod outsiders;
mod passed_on;
mod past_fence;
mod planning;
mod read;
mod resolve;
pub mod served;
mod stays_ended;
mod terms;
pub mod update;
mod wanting;

// The ways in.
pub mod checkpoint;
pub mod failures;
pub mod hook;
pub mod restore;
pub mod shim;

pub use caller::Caller;
pub use read::read;

use crate::cdi::Edits;
use crate::config::Config;
use crate::driver::Host;
use crate::makes;
use crate::request::{Container, Hold, Request, Selection, Token};
use crate::share::allocated_by::AllocatedBy;
use crate::share::lease::Owner;
use crate::share::lease::ledger::{Lease, Record, Role};
use crate::share::scheduler::Asking;

/// Who is to get the GPUs.
pub enum Subject {
    /// A container that is being started.
    Container(Box<Container>),
    /// A container that runs already, and is to get further GPUs.
    Running(Box<Container>, Addition),
    /// A program on the host.
    Command {
        name: String,
        /// What a container must know to join its lease.
        secret: Option<Token>,
    },
}

/// What the lease for a running container is added to.
pub struct Addition {
    /// The container's, unless we have never served it.
    pub owner: Option<Owner>,
    pub job: Token,
    pub role: Role,
}

/// A request, with whom it is for and the config that it is under.
pub struct Start {
    subject: Subject,
    pub request: Request,
    pub config: Config,
    caller: Caller,
    allocated_by: AllocatedBy,
    /// All that the specs say of the CDI devices that it names.
    cdi: Edits,
    /// The checkpoint that the container is to be restored from.
    checkpoint: Option<checkpoint::Note>,
}

pub struct Resolved {
    pub start: Start,
    pub host: Host,
    /// What the request comes to on this host: with the GPUs behind its CDI nodes, the counts that
    /// the config gives it, or the GPUs of its checkpoint.
    pub selection: Selection,
    /// Whether its count is what the config makes of `all`.
    has_default_count: bool,
    /// What its CDI devices give beyond GPUs and the driver.
    extras: Edits,
    /// The lease of the `rungpuctl run` that it joins.
    run: Option<Lease>,
}

pub struct Assignment {
    pub resolved: Resolved,
    /// The UUIDs of its GPUs and MIG devices.
    pub uuids: Vec<String>,
    pub lease: Option<Lease>,
    /// For a container that gets the driver and no GPU, the record by which `attach` finds it.
    without_gpus: Option<Record>,
}

impl Start {
    pub fn for_container(
        container: &Container,
        request: Request,
        config: &Config,
        caller: Caller,
    ) -> Self {
        let allocated_by = AllocatedBy::for_container(container, config);
        Self::new(
            Subject::Container(container.clone().into()),
            request,
            config,
            caller,
            allocated_by,
        )
    }

    pub fn for_running(
        container: &Container,
        addition: Addition,
        request: Request,
        config: &Config,
    ) -> Self {
        let allocated_by = AllocatedBy::for_container(container, config);
        let subject = Subject::Running(container.clone().into(), addition);
        Self::new(subject, request, config, Caller::command(), allocated_by)
    }

    pub fn for_command(
        name: String,
        secret: Option<Token>,
        selection: Selection,
        config: &Config,
        caller: Caller,
    ) -> anyhow::Result<Self> {
        let allocated_by = AllocatedBy::for_command(config);
        let usual = match allocated_by.scheduled() {
            Some(scheduled) => scheduled.vendor(config),
            None => makes::first(config),
        };
        let (vendor, selection) = makes::for_list(selection, usual, config)?;
        let request = Request::new(vendor, selection);
        Ok(Self::new(Subject::Command { name, secret }, request, config, caller, allocated_by))
    }

    fn new(
        subject: Subject,
        mut request: Request,
        config: &Config,
        caller: Caller,
        allocated_by: AllocatedBy,
    ) -> Self {
        if let Subject::Container(container) | Subject::Running(container, _) = &subject
            && may_only_watch(container, &request.selection, config)
        {
            request.confine_to_watching(&config.policy);
        }
        let config = if caller.is_preview() { config.without_loading() } else { config.clone() };
        Self {
            subject,
            request,
            config,
            caller,
            allocated_by,
            cdi: Edits::default(),
            checkpoint: None,
        }
    }

    pub fn container(&self) -> Option<&Container> {
        match &self.subject {
            Subject::Container(container) | Subject::Running(container, _) => Some(container),
            Subject::Command { .. } => None,
        }
    }

    /// The container, if it is being started. Only such a one asks by its own variables.
    fn starting_container(&self) -> Option<&Container> {
        match &self.subject {
            Subject::Container(container) => Some(container),
            Subject::Running(..) | Subject::Command { .. } => None,
        }
    }
}

/// A monitor gets past every hold, quota and drain, and an image can call itself one. So it must
/// not be able to compute, unless someone other than the image has vouched for it.
fn may_only_watch(container: &Container, selection: &Selection, config: &Config) -> bool {
    let is_vouched_for = container.privileged
        || container.pod().is_some()
        || config.allocator.default_hold == Hold::Monitor;
    // One that joins a run holds its GPUs as the run does.
    selection.hold == Some(Hold::Monitor) && selection.lease.is_none() && !is_vouched_for
}

impl Resolved {
    /// How the GPUs are held. A container that joins a lease holds them as that lease does.
    pub fn hold(&self) -> anyhow::Result<Hold> {
        self.hold_under(&self.start.config)
    }

    fn asking(&self) -> Asking<'_> {
        Asking {
            request: &self.start.request,
            selection: &self.selection,
            host: &self.host,
            container: self.start.container(),
            run: self.run.as_ref(),
        }
    }

    fn hold_under(&self, config: &Config) -> anyhow::Result<Hold> {
        match &self.run {
            Some(run) => Ok(run.hold()),
            None => self.start.allocated_by.hold_for(&self.selection, config),
        }
    }
}
