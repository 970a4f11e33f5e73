//! Whether a job is warned or ended at a limit. Nothing else decides that.
//!
//! - Doubt spares the job.
//! - A quota's limit that is new or shorter counts from when it was first seen on the job, and ends
//!   it no later than the old one would have.
//! - A quota ends nobody who was not warned, and a warning that comes late delays the end.
//! - A job's own time, the time that root has set and a booking end it on time.
//!
//! All moments are on the boot clock, and are passed in.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The end of a job that has no limit.
pub const NEVER: Duration = Duration::MAX;
/// An end that follows from the wall clock, or from two readings of a clock, wavers by up to this.
const WAVERING: Duration = Duration::from_secs(1);

/// The values that one limit of a quota has had on one lease, the longest first.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Seen(Vec<Sighting>);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
struct Sighting {
    allowed: Duration,
    since: Duration,
    /// Until when `extend` had said that the job may run.
    promised: Duration,
}

/// When a limit runs out, and how.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub at: Duration,
    /// How long before that the job is to be warned.
    lead: Duration,
    /// Whether it is a quota's, and so waits for its warning.
    pub is_quotas: bool,
    /// Whether something that it depends on could not be read.
    pub is_in_doubt: bool,
}

/// A warning that has been given.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Warned {
    /// The deadline that it was about.
    deadline: Duration,
    /// The end that it named.
    end: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Leave,
    Warn(Warned),
    End,
}

impl Seen {
    /// For a lease that was granted under this limit, or under none.
    pub fn at_grant(allowed: Option<Duration>) -> Self {
        Self::default().then(allowed, Duration::ZERO, Duration::ZERO)
    }

    /// The same once the limit has been seen to be `allowed`.
    pub fn then(mut self, allowed: Option<Duration>, now: Duration, promised: Duration) -> Self {
        let Some(allowed) = allowed else { return Self::default() };
        self.0.push(Sighting { allowed, since: now, promised });
        for sighting in &mut self.0 {
            sighting.allowed = sighting.allowed.max(allowed);
        }
        self.0.dedup_by_key(|sighting| sighting.allowed);
        self
    }

    /// The limit as it was last seen.
    pub fn allowed(&self) -> Option<Duration> {
        self.0.last().map(|sighting| sighting.allowed)
    }

    /// When it runs out for a job that has run, or been idle, since `began`.
    pub fn runs_out(&self, began: Duration) -> Duration {
        let end = |it: &Sighting| began.max(it.since).saturating_add(it.allowed).max(it.promised);
        self.0.iter().map(end).min().unwrap_or(NEVER)
    }
}

impl Deadline {
    pub fn on_time(at: Duration, warn_before: Duration) -> Self {
        Self { at, lead: warn_before, is_quotas: false, is_in_doubt: false }
    }

    pub fn of_quota(at: Duration, allowed: Duration, warn_before: Duration) -> Self {
        Self { at, lead: warn_before.min(allowed), is_quotas: true, is_in_doubt: false }
    }

    /// Whether the warning was about this deadline. One that has moved gets another.
    pub fn was_subject_of(&self, warned: &Warned) -> bool {
        if self.is_quotas {
            warned.deadline == self.at
        } else {
            warned.deadline.abs_diff(self.at) <= WAVERING
        }
    }

    /// The earliest moment at which it ends the job.
    pub fn end(&self, now: Duration, warned: Option<Warned>) -> Duration {
        match warned.filter(|warned| self.was_subject_of(warned)) {
            _ if !self.is_quotas => self.at,
            Some(warned) => warned.end,
            None => self.at.max(now.saturating_add(self.lead)),
        }
    }

    /// `warned` is the last warning that the job has had of this limit.
    pub fn decide(&self, now: Duration, warned: Option<Warned>) -> Action {
        let end = self.end(now, warned);
        let is_warned = warned.is_some_and(|warned| self.was_subject_of(&warned));
        if self.is_in_doubt {
            Action::Leave
        } else if now >= end {
            Action::End
        } else if !is_warned && now.saturating_add(self.lead) >= self.at {
            Action::Warn(Warned { deadline: self.at, end })
        } else {
            Action::Leave
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NONE: Duration = Duration::ZERO;

    fn minutes(count: u64) -> Duration {
        Duration::from_secs(count * 60)
    }

    fn hours(count: u64) -> Duration {
        minutes(count * 60)
    }

    /// The minutes at which a job is warned and ended, if it is looked at in each of these.
    fn fate(deadline: Deadline, looks: impl IntoIterator<Item = u64>) -> (Vec<u64>, Option<u64>) {
        let mut warnings = Vec::new();
        let mut warned = None;
        for minute in looks {
            match deadline.decide(minutes(minute), warned) {
                Action::Leave => {}
                Action::Warn(warning) => {
                    warnings.push(minute);
                    warned = Some(warning);
                }
                Action::End => return (warnings, Some(minute)),
            }
        }
        (warnings, None)
    }

    fn quota_of(allowed: u64) -> Deadline {
        Deadline::of_quota(minutes(allowed), minutes(allowed), minutes(30))
    }

    #[test]
    fn a_quota_warns_once_and_then_ends_the_job() {
        assert_eq!(fate(quota_of(120), 0..), (vec![90], Some(120)));
    }

    #[test]
    fn a_late_warning_delays_the_end() {
        assert_eq!(fate(quota_of(120), 110..), (vec![110], Some(140)));
        assert_eq!(fate(quota_of(120), 500..), (vec![500], Some(530)));
    }

    #[test]
    fn a_short_limit_is_warned_of_its_whole_length_ahead() {
        assert_eq!(fate(quota_of(10), 1..), (vec![1], Some(11)));
    }

    #[test]
    fn a_jobs_own_time_ends_it_on_time() {
        let own = Deadline::on_time(minutes(120), minutes(30));
        assert_eq!(fate(own, 110..), (vec![110], Some(120)));
        assert_eq!(fate(own, 500..), (vec![], Some(500)));
    }

    #[test]
    fn without_warn_before_a_quota_ends_on_time() {
        let unwarned = Deadline::of_quota(minutes(120), minutes(120), NONE);
        assert_eq!(fate(unwarned, 0..), (vec![], Some(120)));
    }

    #[test]
    fn doubt_spares_the_job() {
        assert_eq!(fate(Deadline { is_in_doubt: true, ..quota_of(120) }, 0..999), (vec![], None));
    }

    #[test]
    fn the_warning_of_one_deadline_does_not_count_for_the_next() {
        let Action::Warn(warned) = quota_of(120).decide(minutes(90), None) else { panic!() };
        assert!(matches!(quota_of(180).decide(minutes(200), Some(warned)), Action::Warn(_)));
    }

    #[test]
    fn a_new_limit_counts_from_when_it_was_first_seen() {
        let seen = Seen::at_grant(None).then(Some(hours(72)), hours(100), NONE);
        assert_eq!(seen.clone().then(Some(hours(72)), hours(150), NONE), seen);
        assert_eq!(seen.runs_out(NONE), hours(172));
        // Idleness that begins later counts from its own beginning.
        assert_eq!(seen.runs_out(hours(110)), hours(182));
    }

    #[test]
    fn a_shorter_limit_ends_the_job_no_later_than_the_old_one() {
        let lowered_at = |now| Seen::at_grant(Some(hours(72))).then(Some(hours(8)), now, NONE);
        assert_eq!(lowered_at(hours(20)).runs_out(NONE), hours(28));
        assert_eq!(lowered_at(hours(70)).runs_out(NONE), hours(72));
    }

    #[test]
    fn a_limit_that_was_shorter_for_a_moment_leaves_no_trace() {
        let granted = Seen::at_grant(Some(hours(168)));
        let lowered = granted.clone().then(Some(hours(72)), hours(100), NONE);
        assert_eq!(lowered.then(Some(hours(168)), hours(101), NONE), granted);
    }

    #[test]
    fn a_shorter_limit_keeps_what_extend_had_promised() {
        let seen = Seen::at_grant(Some(hours(72))).then(Some(hours(1)), hours(2), hours(12));
        assert_eq!(seen.runs_out(NONE), hours(12));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_change_of_a_limit_takes_a_job_by_surprise(
            first in prop::option::of(1..100u64),
            changes in prop::collection::vec((0..50u64, prop::option::of(1..100u64)), 1..8),
        ) {
            let mut seen = Seen::at_grant(first.map(hours));
            let mut now = NONE;
            for (pause, allowed) in changes {
                now += hours(pause);
                let before = seen.runs_out(NONE);
                seen = seen.then(allowed.map(hours), now, NONE);
                let whole_limit = allowed.map_or(NEVER, |allowed| now + hours(allowed));
                prop_assert!(seen.runs_out(NONE) >= before.min(whole_limit));
                prop_assert!(seen.runs_out(NONE) <= whole_limit);
            }
        }
    }
}
