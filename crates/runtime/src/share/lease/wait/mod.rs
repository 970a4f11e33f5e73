//! Taking a lease, and queueing for one.

#[cfg(test)]
mod agreement;
mod bundle;
mod join;
mod queueing;
mod refusal;
mod rivals;
mod sleep;
mod ticket;
mod view;

pub use join::join;
pub use refusal::Refusal;
pub use sleep::wake;
pub use ticket::{Attempt, Granted, Ticket, Waiting};
pub use view::View;
