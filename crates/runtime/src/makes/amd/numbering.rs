//! Which index each GPU has. No I/O.
//!
//! The order is that of AMD's container toolkit: cards by PCI address, and the partitions of a card
//! by render minor. An index must mean the same GPU for everybody and at all times. So a partition
//! that KFD hides from this process, or whose files are damaged, keeps its place.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::sysfs::{Card, Drm, Mode, Node, Sysfs};

/// The kernel divides no card into more.
const MAX_PARTITIONS: usize = 8;

/// How many compute dies the cards that can be divided have.
const DIES: [usize; 3] = [4, 6, 8];

/// A whole card or one partition, and what is known of it.
pub struct Place<'a> {
    pub card: &'a Card,
    /// Its number within the card, if that is divided.
    pub partition: Option<usize>,
    pub render_minor: Option<u32>,
    pub drm: Option<Drm>,
    pub node: Option<&'a Node>,
}

/// A card, with the render minor of each partition that it has or could have.
struct Layout<'a> {
    card: &'a Card,
    nodes: Vec<&'a Node>,
    minors: Vec<u32>,
}

/// How many partitions those cards have whose mode does not say so.
#[derive(Clone, Copy)]
struct Counts {
    by_die: usize,
    being_reset: usize,
}

/// In the order of their indexes. Fails if it cannot be told how many a card has.
pub fn places(sysfs: &Sysfs) -> Result<Vec<Place<'_>>> {
    let layouts = Vec::from_iter(sysfs.cards.iter().map(|card| Layout::of(card, sysfs)));
    let has_reset = sysfs.cards.iter().any(|card| card.mode == Mode::BeingReset);
    let counts = if has_reset && !sysfs.unread_nodes.is_empty() {
        counts_during_a_reset(&layouts, sysfs)?
    } else {
        Counts { by_die: dies_per_card(&layouts, sysfs)?, being_reset: 0 }
    };
    let mut places = Vec::new();
    for layout in &layouts {
        let card = layout.card;
        if let Mode::Unknown(why) = &card.mode
            && !sysfs.unread_nodes.is_empty()
        {
            bail!("cannot tell how many partitions the AMD GPU {} has: {why}", card.bus_id);
        }
        let count = layout.count(counts);
        for partition in 0..count {
            let render_minor = layout.minors.get(partition).copied();
            let mut drms = card.drm.iter().chain(&sysfs.further_partitions);
            let mut nodes = layout.nodes.iter().copied();
            places.push(Place {
                card,
                partition: (count > 1).then_some(partition),
                render_minor,
                drm: drms.find(|drm| Some(drm.render) == render_minor).copied(),
                node: nodes.find(|node| Some(node.properties.render_minor) == render_minor),
            });
        }
    }
    Ok(places)
}

/// How many partitions a card has that is divided into its dies. The cards of one machine are alike.
fn dies_per_card(layouts: &[Layout], sysfs: &Sysfs) -> Result<usize> {
    let divided = layouts.iter().filter(|layout| layout.card.mode == Mode::ByDie);
    let Some(described) = divided.map(Layout::described).max() else { return Ok(0) };
    let total = |by_die| total(layouts, Counts { by_die, being_reset: 0 });
    let nodes = sysfs.nodes.len() + sysfs.unread_nodes.len();
    if total(described) >= nodes && described > 0 {
        return Ok(described);
    }
    // Only a hidden node is sure to be a GPU's. A damaged one may be a processor's.
    let damaged = sysfs.unread_nodes.iter().find(|node| !node.is_forbidden);
    let fitting = (described.max(1)..=MAX_PARTITIONS).find(|dies| total(*dies) == nodes);
    match (fitting, damaged) {
        (Some(dies), None) => Ok(dies),
        (_, Some(node)) => bail!("cannot tell how many partitions the AMD GPUs have: {}", node.why),
        (None, None) => bail!(
            "cannot tell how many partitions the AMD GPUs have: KFD lists {nodes}, which does not \
             fit the cards; look for amdgpu in `dmesg`"
        ),
    }
}

/// KFD goes on listing the partitions of a card that is being reset, so it has those that the other
/// cards do not account for. Cards that are reset together are of one hive, and so divided alike.
fn counts_during_a_reset(layouts: &[Layout], sysfs: &Sysfs) -> Result<Counts> {
    let nodes = sysfs.nodes.len() + sysfs.unread_nodes.len();
    let is_any_by_die = sysfs.cards.iter().any(|card| card.mode == Mode::ByDie);
    let mut fitting = Vec::new();
    for by_die in DIES {
        for being_reset in [1, 2, 3, 4, by_die] {
            let counts = Counts { by_die: if is_any_by_die { by_die } else { 0 }, being_reset };
            if total(layouts, counts) == nodes {
                fitting.push(counts);
            }
        }
    }
    let per_card = |counts| Vec::from_iter(layouts.iter().map(|layout| layout.count(counts)));
    let are_all_gpus = sysfs.unread_nodes.iter().all(|node| node.is_forbidden);
    match fitting.first() {
        Some(&first)
            if are_all_gpus && fitting.iter().all(|it| per_card(*it) == per_card(first)) =>
        {
            Ok(first)
        }
        _ => {
            bail!("cannot tell the indexes of the AMD GPUs while a card is being reset; try again")
        }
    }
}

fn total(layouts: &[Layout], counts: Counts) -> usize {
    layouts.iter().map(|layout| layout.count(counts)).sum()
}

impl<'a> Layout<'a> {
    fn of(card: &'a Card, sysfs: &'a Sysfs) -> Self {
        let first_minors = || sysfs.cards.iter().filter_map(|card| Some(card.drm?.render));
        let own_minor = card.drm.map(|drm| drm.render);
        let is_ours = |node: &&Node| {
            let minor = node.properties.render_minor;
            // Virtual functions are cards of their own, though they have one device in common.
            let is_anothers =
                Some(minor) != own_minor && first_minors().any(|first| first == minor);
            node.properties.location.is_on_device_of(card.bus_id) && !is_anothers
        };
        let nodes = Vec::from_iter(sysfs.nodes.iter().filter(is_ours));
        let described = nodes.iter().map(|node| node.properties.render_minor);
        let mut minors = BTreeSet::from_iter(described.chain(own_minor));

        // The driver takes the minors for all of a card's partitions before it goes to the next card.
        if let Some(&first) = minors.first() {
            let end = first_minors().filter(|minor| *minor > first).min().unwrap_or(u32::MAX);
            let further = sysfs.further_partitions.iter().map(|drm| drm.render);
            minors.extend(further.filter(|minor| (first..end).contains(minor)));
        }
        Self { card, nodes, minors: minors.into_iter().collect() }
    }

    /// The number of partitions up to the last one that KFD describes.
    fn described(&self) -> usize {
        let has_node =
            |minor: &u32| self.nodes.iter().any(|node| node.properties.render_minor == *minor);
        self.minors.iter().rposition(has_node).map_or(0, |last| last + 1)
    }

    fn count(&self, counts: Counts) -> usize {
        let by_mode = match self.card.mode {
            Mode::Into(count) => count,
            // The kernel may have run out of render minors before the last partition.
            Mode::ByDie => counts.by_die.min(self.minors.len()),
            Mode::BeingReset => counts.being_reset.min(self.minors.len()),
            Mode::Unknown(_) => 1,
        };
        by_mode.max(self.described()).max(1)
    }
}
