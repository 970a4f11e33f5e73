//! The states that a status shows. Their names are a promise to scripts.

/// The state of a holder or a waiter.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum LeaseState {
    Damaged,
    Stuck,
    Running,
    Starting,
    Ending,
    Waiting,
    Stopped,
}

impl LeaseState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Damaged => "damaged",
            Self::Stuck => "stuck",
            Self::Running => "running",
            Self::Starting => "starting",
            Self::Ending => "ending",
            Self::Waiting => "waiting",
            Self::Stopped => "stopped",
        }
    }
}

/// What keeps a count from a GPU. Where several apply, the first here is shown.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum GpuState {
    Damaged,
    Stuck,
    Held,
    Ending,
    Drained,
    Reserved,
    Busy,
    Kept,
    Free,
}

impl GpuState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Damaged => "damaged",
            Self::Stuck => "stuck",
            Self::Held => "held",
            Self::Ending => "ending",
            Self::Drained => "drained",
            Self::Reserved => "reserved",
            Self::Busy => "busy",
            Self::Kept => "kept",
            Self::Free => "free",
        }
    }
}

impl LeaseState {
    /// What a lease in this state makes of its GPUs.
    pub fn of_its_gpus(self) -> GpuState {
        match self {
            Self::Damaged => GpuState::Damaged,
            Self::Stuck => GpuState::Stuck,
            Self::Running | Self::Starting => GpuState::Held,
            Self::Ending => GpuState::Ending,
            Self::Waiting => GpuState::Kept,
            Self::Stopped => GpuState::Free,
        }
    }
}
