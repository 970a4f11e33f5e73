//! Which clients are not accounted for by other containers.
//!
//! Each client has one container, but clients with the same command line could have each other's.
//! So we do not guess the pairs. We pair as many as can be, and ask who could be left without one.

use std::collections::{BTreeMap, BTreeSet};

/// Clients and containers are known by their numbers.
struct Pairing<'a> {
    /// For each client, the containers that it may have made.
    choices: &'a [Vec<usize>],
    /// For each container that has been paired, its client.
    makers: BTreeMap<usize, usize>,
}

/// The clients that some largest pairing leaves out.
pub fn may_be_left_over(choices: &[Vec<usize>]) -> BTreeSet<usize> {
    let mut pairing = Pairing { choices, makers: BTreeMap::new() };
    let mut to_visit = Vec::new();
    for client in 0..choices.len() {
        if !pairing.add(client, &mut BTreeSet::new()) {
            to_visit.push(client);
        }
    }
    // One that is left over could take another's container, and leave that one over instead.
    let mut left_over = BTreeSet::new();
    while let Some(client) = to_visit.pop() {
        if left_over.insert(client) {
            let containers = pairing.choices_of(client).iter();
            to_visit.extend(containers.filter_map(|container| pairing.makers.get(container)));
        }
    }
    left_over
}

impl<'a> Pairing<'a> {
    fn choices_of(&self, client: usize) -> &'a [usize] {
        self.choices.get(client).map_or(&[], Vec::as_slice)
    }

    /// Gives the client a container, if need be by moving other clients to other ones.
    fn add(&mut self, client: usize, tried: &mut BTreeSet<usize>) -> bool {
        let containers = self.choices_of(client);
        if let Some(&free) = containers.iter().find(|it| !self.makers.contains_key(it)) {
            self.makers.insert(free, client);
            return true;
        }
        for &container in containers {
            if tried.insert(container)
                && let Some(&other) = self.makers.get(&container)
                && self.add(other, tried)
            {
                self.makers.insert(container, client);
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    /// The size of the largest pairing, by trying them all.
    fn most_pairs(choices: &[Vec<usize>], taken: &[usize]) -> usize {
        let Some((first, rest)) = choices.split_first() else { return 0 };
        let free = first.iter().filter(|container| !taken.contains(container));
        let with_first =
            free.map(|&container| 1 + most_pairs(rest, &[taken, &[container]].concat()));
        with_first.fold(most_pairs(rest, taken), usize::max)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn they_are_those_without_whom_as_many_are_paired(
            choices in vec(btree_set(0..5usize, 0..4).prop_map(Vec::from_iter), 0..7),
        ) {
            let is_spare = |&client: &usize| {
                let mut others = choices.clone();
                others.remove(client);
                most_pairs(&others, &[]) == most_pairs(&choices, &[])
            };
            let expected = BTreeSet::from_iter((0..choices.len()).filter(is_spare));
            prop_assert_eq!(may_be_left_over(&choices), expected);
        }
    }
}
