//! When discovery stops waiting for the driver.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Deadline {
    /// The whole time that the config allows.
    pub limit: Duration,
    /// The part of it that had gone by at `since`.
    spent: Duration,
    since: Instant,
}

impl Deadline {
    /// `spent` is how much of the limit has gone by already.
    pub fn new(limit: Duration, spent: Duration) -> Self {
        Self { limit, spent, since: Instant::now() }
    }

    pub fn left(self) -> Duration {
        self.limit.saturating_sub(self.spent + self.since.elapsed())
    }
}
