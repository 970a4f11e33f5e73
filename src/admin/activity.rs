//! How long each job's GPUs have been idle, from the samples that root takes. They are kept in
//! `/run/rungpu/activity`, which is disposable: without it, every job has just been active.

use std::collections::BTreeMap;
use std::time::Duration;

use rungpu_linux::clock::since_boot;
use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::Device;
use rungpu_runtime::select;
use rungpu_runtime::share::lease::job::Job;
use rungpu_runtime::state;
use rungpu_runtime::state::json::{self, Format};
use serde::{Deserialize, Serialize};

/// Samples that are further apart say nothing of the time between them.
const MAX_GAP: Duration = Duration::from_secs(600);

#[derive(Default, Deserialize, Serialize)]
pub struct Activity {
    /// On the boot clock, as are the times below.
    sampled: Duration,
    /// The jobs that were idle then.
    idle: BTreeMap<String, Idle>,
}

impl Format for Activity {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = 4 << 20;
}

#[derive(Deserialize, Serialize)]
struct Idle {
    since: Duration,
    /// What its GPUs have shown all along.
    gpus: Vec<Reading>,
}

/// What changes when a GPU that computes nothing right now has been used in between.
#[derive(Deserialize, PartialEq, Serialize)]
struct Reading {
    uuid: String,
    memory: Option<u64>,
    last_work: Option<u64>,
}

impl Activity {
    pub fn read() -> Self {
        match json::read::<Self>(state::ACTIVITY) {
            Ok(stored) if since_boot().saturating_sub(stored.sampled) <= MAX_GAP => stored,
            _ => Self::default(),
        }
    }

    /// Adds what `host`, which is fresh from the driver, shows. A job is idle only if each of its
    /// GPUs says that it computes nothing, and reads as it did the last time. A process of its own on
    /// another GPU that works also keeps it from being idle.
    pub fn with_sample(self, jobs: &[Job], host: &Host, now: Duration) -> Self {
        let mut idle = BTreeMap::new();
        for job in jobs {
            let Ok(devices) = select::by_uuids(&job.devices(), host) else { continue };
            if devices.is_empty() || devices.iter().any(|it| it.usage().percent != Some(0)) {
                continue;
            }
            let mut elsewhere = host
                .devices()
                .filter(|device| !devices.contains(device) && device.usage().percent > Some(0));
            if elsewhere
                .any(|device| device.usage().processes.iter().any(|it| job.includes(it.pid)))
            {
                continue;
            }
            let gpus = Vec::from_iter(devices.iter().map(Reading::of));
            let since = match self.idle.get(&job.key()) {
                Some(before) if before.gpus == gpus => before.since,
                _ => now,
            };
            idle.insert(job.key(), Idle { since, gpus });
        }
        Self { sampled: now, idle }
    }

    pub fn save(&self) {
        let _ = json::write(state::ACTIVITY, self);
    }

    /// `None` if it was active at the last sample, or if we cannot tell.
    pub fn idle_since(&self, job: &Job) -> Option<Duration> {
        self.idle.get(&job.key()).map(|idle| idle.since)
    }

    /// For how long a job that has been idle since then is known to be so.
    pub fn idle_time(&self, since: Duration) -> Duration {
        self.sampled.saturating_sub(since)
    }
}

impl Reading {
    fn of(device: &Device) -> Self {
        let usage = device.usage();
        Self { uuid: device.uuid().into(), memory: usage.memory, last_work: usage.last_work }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::samples;
    use rungpu_runtime::gpu::Usage;

    /// Since when a job on both GPUs is idle, after a sample at 10 s and one at 20 s. Between the two,
    /// `change` is applied to one GPU.
    fn idle_since(change: impl FnOnce(&mut Usage)) -> Option<u64> {
        let lease = samples::run(1, "train", &[0, 1]);
        let jobs = [Job::of_one(&lease)];
        let mut host = samples::host();
        let first = Activity::default().with_sample(&jobs, &host, Duration::from_secs(10));
        change(&mut host.gpus[1].usage);
        let second = first.with_sample(&jobs, &host, Duration::from_secs(20));
        second.idle_since(&jobs[0]).map(|since| since.as_secs())
    }

    #[test]
    fn a_job_stays_idle_while_all_its_gpus_read_the_same() {
        assert_eq!(idle_since(|_| {}), Some(10));
    }

    #[test]
    fn work_between_two_samples_starts_the_idle_time_anew() {
        assert_eq!(idle_since(|usage| usage.memory = Some(1)), Some(20));
        assert_eq!(idle_since(|usage| usage.last_work = Some(1)), Some(20));
    }

    #[test]
    fn a_gpu_that_works_or_does_not_say_keeps_its_job_active() {
        assert_eq!(idle_since(|usage| usage.percent = Some(1)), None);
        assert_eq!(idle_since(|usage| usage.percent = None), None);
    }
}
