use std::time::Duration;

use super::{Limiter, Outcome, Source};
use crate::config::Config;
use crate::gpu::Gpu;
use crate::share::lease::job;
use crate::share::lease::ledger::extensions::Extension;
use crate::share::lease::ledger::watch::Watch;
use crate::share::lease::ledger::{Entry, Role};
use crate::share::lease::rules::deadline::Action;
use crate::share::lease::rules::{Booking, Restrictions};
use crate::share::lease::samples::container;

const fn hours(number: u64) -> Duration {
    Duration::from_secs(number * 3600)
}

/// Every job has begun at boot.
const NOW: Duration = hours(5);

#[derive(Default)]
struct Server {
    config: Config,
    restrictions: Restrictions,
}

impl Server {
    fn with_quota(keys: &str) -> Self {
        let config = toml::from_str(&format!("[[quota]]\nowners = ['*']\n{keys}")).unwrap();
        Self { config, ..Self::default() }
    }

    fn limiter(&self, extensions: Vec<Extension>) -> Limiter<'_> {
        let Self { config, restrictions } = self;
        Limiter { config, restrictions, extensions, watch: Watch::default(), now: NOW }
    }
}

/// The source of the job's first limit, and the time that is left of it.
fn first_limit(limiter: &Limiter, lease: &Entry) -> Option<(Source, Duration)> {
    let limits = limiter.limits_of(&job::Job::of_one(lease));
    limits.times.first().map(|limit| (limit.source.clone(), limit.left))
}

fn asking(number: u64) -> Entry {
    container(1, "ann", &[0]).with(|record| record.terms.time = Some(hours(number).as_secs()))
}

fn granted_under(number: u64) -> Entry {
    container(1, "ann", &[0]).with(|record| record.terms.max_time = Some(hours(number).as_secs()))
}

#[test]
fn a_jobs_own_time_ends_it_on_time_without_a_warning() {
    let server = Server::default();
    let limiter = server.limiter(Vec::new());
    assert_eq!(first_limit(&limiter, &container(1, "ann", &[0])), None);
    assert_eq!(first_limit(&limiter, &asking(8)), Some((Source::Asked, hours(3))));
    assert_eq!(limiter.limits_of(&job::Job::of_one(&asking(4))).times[0].action, Action::End);
}

#[test]
fn a_quota_counts_from_the_start_only_if_the_job_was_granted_under_it() {
    let server = Server::with_quota("max-time = '8h'");
    let left = |lease: Entry| first_limit(&server.limiter(Vec::new()), &lease).unwrap().1;
    assert_eq!(left(granted_under(8)), hours(3));
    assert_eq!(left(container(1, "ann", &[0])), hours(8));
    assert_eq!(left(granted_under(100)), hours(8));
    assert_eq!(left(granted_under(10)), hours(5), "it ends no later than under the old one");
}

#[test]
fn a_job_that_is_past_its_quota_is_warned_first() {
    let server = Server::with_quota("max-time = '2h'");
    let limits = server.limiter(Vec::new()).limits_of(&job::Job::of_one(&granted_under(2)));
    assert!(matches!(limits.times[0].action, Action::Warn(_)));
    assert_eq!(limits.times[0].left, server.config.allocator.warn_before());
}

#[test]
fn an_extension_shortens_a_job_only_if_root_has_said_so() {
    let server = Server::default();
    let lease = asking(8);
    let extended = |until, may_shorten| {
        let extension = Extension::roots(lease.job_id(), hours(1), hours(until), may_shorten);
        first_limit(&server.limiter(vec![extension]), &lease).unwrap()
    };
    assert_eq!(extended(20, false), (Source::Root, hours(15)));
    assert_eq!(extended(6, false), (Source::Asked, hours(3)));
    assert_eq!(extended(6, true), (Source::Root, hours(1)));
}

#[test]
fn a_booking_ends_only_anothers_job_that_began_after_it_was_made() {
    let gpu = Gpu::sample(0).uuid;
    let booked = |owner: &str, age| {
        let booking = Booking {
            gpu: gpu.clone(),
            overlaps: vec![gpu.clone()],
            owner: owner.into(),
            reason: None,
            from: 0,
            until: 0,
            starts_in: hours(1),
            ends_in: hours(2),
            age,
        };
        let mut server = Server::default();
        server.restrictions.bookings.push(booking);
        first_limit(&server.limiter(Vec::new()), &container(1, "ann", &[0]))
    };
    assert_eq!(booked("bob", hours(6)), Some((Source::Booking { owner: "bob".into() }, hours(1))));
    assert_eq!(booked("bob", hours(4)), None);
    assert_eq!(booked("ann", hours(6)), None);
}

#[test]
fn the_time_of_attached_gpus_takes_only_those() {
    let first = container(1, "ann", &[1]);
    let attached = asking(6).in_job_of(&first, Role::Attached);
    let server = Server::default();
    let limits = server.limiter(Vec::new()).limits_of(&job::jobs([&first, &attached])[0]);
    let uuids = attached.devices().to_vec();
    assert_eq!(limits.times[0].outcome, Outcome::Detach { uuids, lease: Some(attached.token()) });
    assert!(limits.time_of(&first).is_none());
}

#[test]
fn idleness_counts_from_the_last_extension_and_spares_a_service() {
    let server = Server::with_quota("max-idle = '1h'");
    let lease = container(1, "ann", &[0]);
    let job = job::Job::of_one(&lease);
    let mut limiter = server.limiter(vec![Extension::roots(job.id(), hours(4), hours(9), false)]);
    assert_eq!(limiter.idle_limit(&job, hours(2)).unwrap().used, hours(1));
    limiter.watch.services.insert(lease.key());
    assert!(limiter.idle_limit(&job, hours(2)).is_none());
}
