//! Who decides which GPUs a container gets, and what follows from that.

use anyhow::{Result, ensure};

use super::scheduler::Scheduled;
use crate::config::Config;
use crate::request::{Container, DeviceList, Hold, Selection};

#[derive(Clone, Debug, PartialEq)]
pub enum AllocatedBy {
    Rungpu,
    /// It has chosen, so our default counts and holds and our quotas stand aside.
    Kubelet {
        namespace: String,
    },
    /// It has chosen too, and a container gets no more than its job has.
    Scheduler(Scheduled),
}

impl AllocatedBy {
    pub fn of(container: &Container) -> Self {
        match container.pod() {
            Some((namespace, _)) => Self::Kubelet { namespace: namespace.into() },
            None => Self::Rungpu,
        }
    }

    /// The same on a host that may have a scheduler. That takes a look at who has called us.
    pub fn for_container(container: &Container, config: &Config) -> Self {
        match (Self::of(container), config.allocator.scheduler) {
            (Self::Rungpu, Some(scheduler)) => {
                Self::Scheduler(Scheduled::of_container(scheduler, container, config))
            }
            (allocated_by, _) => allocated_by,
        }
    }

    pub fn for_command(config: &Config) -> Self {
        match config.allocator.scheduler {
            Some(scheduler) => Self::Scheduler(Scheduled::of_caller(scheduler)),
            None => Self::Rungpu,
        }
    }

    pub fn scheduled(&self) -> Option<&Scheduled> {
        match self {
            Self::Scheduler(scheduled) => Some(scheduled),
            _ => None,
        }
    }

    /// Whether the config may make a count of a request that has none.
    pub fn gives_counts(&self, config: &Config) -> bool {
        let settings = &config.allocator;
        let has_counts = settings.engine_counts
            || settings.default_count.is_some()
            || settings.image_count.is_some();
        *self == Self::Rungpu && has_counts
    }

    pub fn hold_for(&self, selection: &Selection, config: &Config) -> Result<Hold> {
        if matches!(self, Self::Kubelet { .. }) && selection.is_only_a_list() {
            // It may have allocated in time slices. `all` is one of its own agents.
            let is_agent = selection.devices == DeviceList::All;
            return Ok(if is_agent { Hold::Monitor } else { Hold::Shared });
        }
        let hold = match selection.hold {
            Some(hold) => hold,
            None if selection.memory.is_some() => Hold::Shared,
            None if selection.count.is_some() => Hold::Exclusive,
            None => config.allocator.default_hold,
        };
        let allowed = &config.allocator.allow_holds;
        ensure!(
            allowed.contains(&hold),
            "the hold would be {hold}, but this host allows only: {} (allow-holds in rungpu's \
             config); set RUNGPU_HOLD",
            Vec::from_iter(allowed.iter().map(|hold| hold.name())).join(", ")
        );
        Ok(hold)
    }
}
