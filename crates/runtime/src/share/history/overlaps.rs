//! Charging a job only once for a GPU that it has under several grants, as when it is attached to
//! two of the job's containers.
//!
//! The grant that ends first is charged only until the other began. The other way round would not
//! do, since the first may be written and forgotten before the second ends.

use std::collections::BTreeMap;
use std::time::Duration;

use super::line::GrantKey;
use crate::request::Token;

/// The time for which one lease has had one GPU.
pub struct Stretch<'a> {
    pub grant: &'a GrantKey,
    pub job: Token,
    pub gpu: &'a str,
    pub start: u64,
    pub ended_ago: Duration,
}

/// The stretches of each job on each GPU, the last to end first.
pub struct Overlaps<'a>(BTreeMap<JobOnGpu<'a>, Vec<Stretch<'a>>>);

#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct JobOnGpu<'a> {
    job: Token,
    owner: &'a str,
    gpu: &'a str,
}

impl<'a> Overlaps<'a> {
    pub fn among(mut stretches: Vec<Stretch<'a>>) -> Self {
        stretches.sort_by_key(|stretch| (stretch.ended_ago, stretch.start));
        let mut groups: BTreeMap<JobOnGpu, Vec<Stretch>> = BTreeMap::new();
        for stretch in stretches {
            let key = JobOnGpu::of(stretch.grant, stretch.job, stretch.gpu);
            groups.entry(key).or_default().push(stretch);
        }
        Self(groups)
    }

    /// The date from which another grant of the job is charged for the GPU, if one is.
    pub fn taken_over(&self, grant: &'a GrantKey, job: Token, gpu: &'a str) -> Option<u64> {
        let stretches = self.0.get(&JobOnGpu::of(grant, job, gpu))?;
        let outlasting = stretches.iter().take_while(|stretch| stretch.grant != grant);
        outlasting.map(|stretch| stretch.start).min()
    }
}

impl<'a> JobOnGpu<'a> {
    fn of((_, owner): &'a GrantKey, job: Token, gpu: &'a str) -> Self {
        Self { job, owner, gpu }
    }
}
