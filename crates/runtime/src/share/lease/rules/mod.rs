//! Who gets which GPUs. There is no I/O here: [`decide`] sees only the values that it is given.

mod choice;
mod claimant;
pub mod deadline;
mod decide;
mod forecast;
mod queue;
mod restrictions;
#[cfg(test)]
mod tests;
mod want;

pub use claimant::{Arrival, Claimant, Stage, Unit};
pub use decide::{Cause, Decision, Obstacle, STUCK_AFTER, Snapshot, decide};
pub use forecast::{Timed, forecast};
pub use queue::{Place, Turn, Usage, line_up};
pub use restrictions::{Booking, Restriction, Restrictions};
pub use want::{Constraints, Outside, Want};
