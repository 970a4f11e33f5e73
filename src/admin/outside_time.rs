//! The time for which each owner has used GPUs without a lease.
//!
//! Several outside jobs of one owner may be on one GPU, and so may that owner's lease, as when they
//! debug their job from a second terminal. Such time is charged only once.

use std::collections::BTreeMap;
use std::ops::Range;

use rungpu_runtime::config::WHOLE;
use rungpu_runtime::share::history::Line;

/// By owner in lower case, and then by the GPU's UUID.
#[derive(Default)]
pub struct OutsideTime(BTreeMap<String, BTreeMap<String, OnGpu>>);

/// In seconds since 1970.
#[derive(Default)]
struct OnGpu {
    outside: Vec<Range<u64>>,
    leased: Vec<Range<u64>>,
}

impl OutsideTime {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add_outside(&mut self, line: &Line, span: Range<u64>) {
        let gpus = self.0.entry(line.owner.to_lowercase()).or_default();
        for uuid in &line.gpus {
            gpus.entry(uuid.clone()).or_default().outside.push(span.clone());
        }
    }

    /// All outside lines must have been added, since only the leases on their GPUs are kept.
    pub fn add_leased(&mut self, line: &Line, span: Range<u64>) {
        // A share pays for only a part of the GPU, and a monitor for none.
        if line.weight < WHOLE {
            return;
        }
        let Some(gpus) = self.0.get_mut(&line.owner.to_lowercase()) else { return };
        for uuid in &line.gpus {
            if let Some(gpu) = gpus.get_mut(uuid) {
                gpu.leased.push(span.clone());
            }
        }
    }

    /// The GPU-seconds that no lease of this owner's has paid for.
    pub fn seconds_of(&self, owner: &str) -> u64 {
        let gpus = self.0.get(&owner.to_lowercase()).into_iter().flat_map(BTreeMap::values);
        let unpaid = |gpu: &OnGpu| {
            covered_by(gpu.outside.iter().chain(&gpu.leased)) - covered_by(&gpu.leased)
        };
        gpus.map(unpaid).fold(0, u64::saturating_add)
    }
}

/// How many seconds are in at least one of the spans.
fn covered_by<'a>(spans: impl IntoIterator<Item = &'a Range<u64>>) -> u64 {
    let mut spans = Vec::from_iter(spans);
    spans.sort_by_key(|span| span.start);
    let mut covered = 0;
    let mut counted_until = 0;
    for span in spans {
        covered += span.end.saturating_sub(span.start.max(counted_until));
        counted_until = counted_until.max(span.end);
    }
    covered
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_second_counts_once(ends in vec((0..30u64, 0..30u64), 0..8)) {
            let spans = Vec::from_iter(ends.into_iter().map(|(start, end)| start..end));
            let seconds = (0..30).filter(|second| spans.iter().any(|span| span.contains(second)));
            prop_assert_eq!(covered_by(&spans), seconds.count() as u64);
        }
    }
}
