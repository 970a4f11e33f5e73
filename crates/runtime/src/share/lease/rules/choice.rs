//! Which of the free GPUs a count takes.

use std::cmp::Reverse;
use std::ops::Add;

/// Every set is tried if there are no more than this. Any count on 16 GPUs is within it.
const MAX_SETS: u64 = 13_000;

/// The free GPUs, numbered from 0.
pub struct Free {
    pub load: Vec<Load>,
    /// How well each two are connected.
    pub closeness: Vec<Vec<u64>>,
}

/// What speaks against taking a GPU, or a set of them. Each field outweighs all those after it.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Load {
    /// The GPUs that are not reserved for the owner who asks, and so count in the quota.
    pub not_reserved: u32,
    /// Those on which a process computes without a lease.
    pub with_outsider: u32,
    /// Those that someone else has booked for later.
    pub booked: u32,
    /// Those that a share would be the first on.
    pub broken_into: u32,
    /// For a share, the MiB that are still free. For others, the holders that are there already.
    pub crowding: u64,
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            with_outsider: self.with_outsider + other.with_outsider,
            not_reserved: self.not_reserved + other.not_reserved,
            booked: self.booked + other.booked,
            broken_into: self.broken_into + other.broken_into,
            crowding: self.crowding + other.crowding,
        }
    }
}

/// Better sets are greater: the least loaded, then the closest, then the one with the fewest
/// ties to the GPUs that stay free, which leaves close groups whole for later requests.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
struct Score {
    load: Reverse<Load>,
    closeness: u64,
    /// All ties of its members. Between equally close sets, that differs only by the outward ones.
    ties: Reverse<u64>,
}

/// The best `count` of them, in order.
pub fn choose(free: &Free, count: usize) -> Vec<usize> {
    let ties = free.closeness.iter().map(|row| row.iter().sum()).collect();
    let mut search = Search { free, ties, count, set: Vec::new(), best: None };
    if sets(free.load.len(), count) <= MAX_SETS {
        search.try_all(0, Score::default());
    } else {
        (0..free.load.len()).for_each(|seed| search.grow_from(seed));
    }
    let mut best = search.best.map(|(_, set)| set).unwrap_or_default();
    best.sort_unstable();
    best
}

struct Search<'a> {
    free: &'a Free,
    ties: Vec<u64>,
    count: usize,
    set: Vec<usize>,
    best: Option<(Score, Vec<usize>)>,
}

impl Search<'_> {
    fn try_all(&mut self, from: usize, score: Score) {
        let Some(more) = (self.count - self.set.len()).checked_sub(1) else {
            return self.offer(score);
        };
        for next in from..self.ties.len().saturating_sub(more) {
            let score = self.with(score, next);
            self.set.push(next);
            self.try_all(next + 1, score);
            self.set.pop();
        }
    }

    /// Adds the best next GPU again and again.
    fn grow_from(&mut self, seed: usize) {
        self.set.clear();
        let mut next = Some((self.with(Score::default(), seed), Reverse(seed)));
        while let Some((score, Reverse(gpu))) = next {
            self.set.push(gpu);
            if self.set.len() == self.count {
                return self.offer(score);
            }
            let rest = (0..self.ties.len()).filter(|gpu| !self.set.contains(gpu));
            next = rest.map(|gpu| (self.with(score, gpu), Reverse(gpu))).max();
        }
    }

    fn with(&self, score: Score, gpu: usize) -> Score {
        let at = |values: &[u64], index: usize| values.get(index).copied().unwrap_or(0);
        let row = self.free.closeness.get(gpu).map_or(&[][..], Vec::as_slice);
        Score {
            load: Reverse(score.load.0 + self.free.load.get(gpu).copied().unwrap_or_default()),
            closeness: score.closeness
                + self.set.iter().map(|&member| at(row, member)).sum::<u64>(),
            ties: Reverse(score.ties.0 + at(&self.ties, gpu)),
        }
    }

    fn offer(&mut self, score: Score) {
        if self.best.as_ref().is_none_or(|(best, _)| score > *best) {
            self.best = Some((score, self.set.clone()));
        }
    }
}

/// The number of ways to take `count` of `total`, or more than [`MAX_SETS`].
fn sets(total: usize, count: usize) -> u64 {
    // Taking all but a few can be done in as many ways as taking a few.
    let count = count.min(total.saturating_sub(count)) as u64;
    let total = total as u64;
    let mut sets = 1;
    for taken in 0..count {
        if sets > MAX_SETS {
            break;
        }
        sets = sets * (total - taken) / (taken + 1);
    }
    sets
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Link;
    use proptest::prelude::*;

    fn pcie(a: usize, b: usize, per_socket: usize) -> u8 {
        [a / per_socket == b / per_socket, a / 4 == b / 4, a / 2 == b / 2]
            .into_iter()
            .map(u8::from)
            .sum()
    }

    /// The hybrid cube mesh of a DGX-1 with V100s: the number of NVLinks between each two GPUs.
    fn dgx_1(a: usize, b: usize) -> Link {
        let links = [
            "01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202",
            "00012120",
        ];
        Link { nvlinks: links[a].as_bytes()[b] - b'0', pcie: pcie(a, b, 4) }
    }

    fn nvswitch(a: usize, b: usize) -> Link {
        Link { nvlinks: 6, pcie: pcie(a, b, 8) }
    }

    fn pcie_only(a: usize, b: usize) -> Link {
        Link { nvlinks: 0, pcie: pcie(a, b, 8) }
    }

    fn free(gpus: &[usize], link: fn(usize, usize) -> Link) -> Free {
        let row = |&a: &usize| {
            gpus.iter().map(|&b| if a == b { 0 } else { link(a, b).closeness() }).collect()
        };
        Free { load: vec![Load::default(); gpus.len()], closeness: gpus.iter().map(row).collect() }
    }

    /// The closeness within a set, given as bits, and the closeness that it leaves behind.
    fn worth(free: &Free, set: u32) -> [u64; 2] {
        let pairs = || (0..free.load.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        [set, !set].map(|set| {
            pairs()
                .filter(|(a, b)| set >> a & set >> b & 1 == 1)
                .map(|(a, b)| free.closeness[a][b])
                .sum()
        })
    }

    fn assert_best(free: &Free, count: usize) {
        let chosen = choose(free, count).iter().fold(0u32, |set, gpu| set | 1 << gpu);
        assert_eq!(chosen.count_ones() as usize, count);
        let all = (0..1u32 << free.load.len()).filter(|set| set.count_ones() as usize == count);
        assert_eq!(Some(worth(free, chosen)), all.map(|set| worth(free, set)).max());
    }

    #[test]
    fn every_count_on_an_idle_host_is_the_exhaustive_best() {
        let gpus = Vec::from_iter(0..16);
        for free in [free(&gpus[..8], dgx_1), free(&gpus, nvswitch), free(&gpus, pcie_only)] {
            (1..=free.load.len()).for_each(|count| assert_best(&free, count));
        }
    }

    #[test]
    fn one_gpu_comes_from_the_group_that_is_broken_already() {
        assert_eq!(choose(&free(&[0, 1, 2, 3, 4, 5, 7], pcie_only), 1), [6]);
    }

    #[test]
    fn a_loaded_gpu_is_taken_last_however_close() {
        let free = Free {
            load: [1, 0, 0].map(|crowding| Load { crowding, ..Load::default() }).into(),
            ..free(&[0, 1, 15], pcie_only)
        };
        assert_eq!((choose(&free, 2), choose(&free, 3)), (vec![1, 2], vec![0, 1, 2]));
    }

    #[test]
    fn among_too_many_to_try_a_whole_group_is_still_found() {
        let gpus = Vec::from_iter((0..56).filter(|gpu| gpu % 8 != 0 || *gpu == 40));
        let chosen: Vec<usize> =
            choose(&free(&gpus, pcie_only), 8).iter().map(|&n| gpus[n]).collect();
        assert_eq!(chosen, Vec::from_iter(40..48));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_count_on_a_busy_host_is_the_exhaustive_best(
            gpus in prop::sample::subsequence(Vec::from_iter(0..16usize), 1..=12),
            count: prop::sample::Index,
        ) {
            let of_eight: Vec<usize> = gpus.iter().copied().filter(|&gpu| gpu < 8).collect();
            for free in [free(&of_eight, dgx_1), free(&gpus, nvswitch), free(&gpus, pcie_only)] {
                if !free.load.is_empty() {
                    assert_best(&free, 1 + count.index(free.load.len()));
                }
            }
        }
    }
}
