//! Reading as few records as a decision needs. Their number follows that of GPUs and of owners, and
//! not that of waiters, of whom only the names are looked at.
//!
//! To know what it can leave out, this has to follow the order in `rules/queue.rs`. The tests in
//! `agreement.rs` hold the two together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::config::Order;
use crate::driver::Host;
use crate::request::{Hold, Token};
use crate::share::lease::ledger::{Draft, Entry, Name, OwnerTag, State};
use crate::share::lease::rules::{Claimant, Constraints, Place, Turn, Usage, line_up};

/// One look at the ledger, on behalf of a request.
pub struct LedgerView<'a> {
    /// Reads the record of a name, if that is alive.
    pub read: &'a dyn Fn(&Name) -> Option<Entry>,
    /// All that the ledger lists.
    pub names: &'a [Name],
    /// The name that the request has, or would have, as a waiter.
    pub own: &'a Name,
    pub me: &'a Claimant,
    pub draft: &'a Draft,
    pub constraints: &'a Constraints,
    pub host: &'a Host,
}

impl LedgerView<'_> {
    /// Every holder and waiter, for a refusal that names them.
    pub fn everyone(&self) -> Vec<Entry> {
        self.others(|_| true).into_iter().filter_map(|name| self.examine(name)).collect()
    }

    /// Enough records to grant the request rightly, or to show that it must wait.
    pub fn rivals(&self) -> Vec<Entry> {
        // No waiter stands in the way of one that is shut out. The holders decide its place.
        if self.me.is_shut_out() {
            return self.holders();
        }
        let is_reordered =
            self.constraints.order == Order::Fair && self.names.iter().any(Name::is_waiting);
        if is_reordered {
            return self.owner_by_owner();
        }
        self.nearest_first().unwrap_or_else(|| self.owner_by_owner())
    }

    /// Goes forward through the queue from the request's place, and then through the holders. The
    /// waiter just ahead usually keeps all that the request could use.
    ///
    /// `None` on meeting a waiter with a quota: whether that one holds us up depends on all that
    /// its owner has.
    fn nearest_first(&self) -> Option<Vec<Entry>> {
        let me = self.me;
        // A count that shares takes the least crowded GPUs, so it must know all who are on them.
        let weighs_sharers = me.hold != Hold::Exclusive && me.has_a_choice();
        let mut open = me.units.clone();
        let mut found = Vec::new();
        for name in self.others(|name| name.arrival() < me.arrival).into_iter().rev() {
            let is_sharer = weighs_sharers && !name.is_waiting() && name.has_any_of(&me.units);
            let may_use_our_quota = me.max_gpus.is_some() && name.may_share_owner(self.own);
            let may_block =
                me.is_met_by(&open) && name.may_conflict(self.own) && name.has_any_of(&open);
            if !is_sharer && !may_use_our_quota && !may_block {
                continue;
            }
            let Some(entry) = self.examine(name) else { continue };
            let other = self.claimant(&entry);
            if other.is_waiting() && other.max_gpus.is_some() {
                return None;
            }
            if !other.is_shut_out() {
                open.retain(|unit| !other.blocks(me, unit));
            }
            found.push(entry);
        }
        found.reverse();
        Some(found)
    }

    fn holders(&self) -> Vec<Entry> {
        let names = self.others(|name| !name.is_waiting());
        names.into_iter().filter_map(|name| self.examine(name)).collect()
    }

    /// All holders, and the front of each owner's own line of waiters.
    fn owner_by_owner(&self) -> Vec<Entry> {
        let mut found = self.holders();
        let mut promised = Usage::of(&self.claimants(&found));

        let may_go_first =
            |name: &Name| self.constraints.order == Order::Fair || name.arrival() < self.me.arrival;
        let mut lines: BTreeMap<Option<OwnerTag>, Vec<&Name>> = BTreeMap::new();
        for name in self.others(|name| name.is_waiting() && may_go_first(name)) {
            lines.entry(name.owner_tag()).or_default().push(name);
        }
        for (tag, line) in lines {
            let is_ours = tag == self.own.owner_tag();
            let (front, rest) = self.front_of(&line, is_ours, &mut promised);
            found.extend(front);
            if is_ours {
                // Ours moves up only when the one just before us leaves, so we sleep on that one.
                let mut earlier = rest.iter().rev().filter(|name| name.arrival() < self.me.arrival);
                found.extend(earlier.find_map(|name| self.examine(name)));
            }
        }
        found
    }

    /// Reads one owner's waiters until those behind them can no longer change our answer. Returns
    /// what it has read, and the rest of the line.
    fn front_of<'n>(
        &self,
        line: &'n [&'n Name],
        is_ours: bool,
        promised: &mut Usage,
    ) -> (Vec<Entry>, &'n [&'n Name]) {
        let mut front = Vec::new();
        let mut rest = line;
        while let Some((name, behind)) = rest.split_first() {
            rest = behind;
            let Some(entry) = self.examine(name) else { continue };
            let waiter = self.claimant(&entry);
            front.push(entry);
            let settles_it = match promised.promise(&waiter) {
                // Those behind it are over the quota too. Only we must know better than that, in
                // case we name GPUs that our owner is charged for already.
                Turn::OverQuota => !is_ours || self.me.has_a_choice(),
                Turn::Due if is_ours && self.me.max_gpus.is_some() => false,
                Turn::Due => waiter.blocks_all_of(self.me),
                Turn::ShutOut => false,
            };
            // A name of the first release says nothing of its owner.
            let is_one_owner = name.owner_tag().is_some();
            if settles_it && is_one_owner && !rest.iter().any(|name| name.is_overdue) {
                break;
            }
        }
        (front, rest)
    }

    pub fn claimants<'e>(&self, entries: impl IntoIterator<Item = &'e Entry>) -> Vec<Claimant> {
        entries.into_iter().map(|entry| self.claimant(entry)).collect()
    }

    pub fn claimant(&self, entry: &Entry) -> Claimant {
        self.constraints
            .reserved
            .mark(entry.claimant_under(&self.constraints.restrictions, self.host))
    }

    /// The waiters that are served before us. `seen` is what [`Self::rivals`] has found.
    pub fn ahead(&self, seen: &[Entry]) -> Vec<&Name> {
        let holders = Vec::from_iter(seen.iter().filter(|entry| !entry.is_waiting()));
        let held = Usage::of(&self.claimants(holders.iter().copied()));
        let owners = BTreeMap::from_iter(
            holders.iter().map(|entry| (entry.name.owner_tag(), entry.owner.key())),
        );
        let position = |name: &Name, is_overdue: bool| {
            let owner = owners.get(&name.owner_tag()).map_or("", String::as_str);
            let rank =
                (self.constraints.order == Order::Fair).then(|| held.rank(owner, is_overdue));
            (rank, name.arrival())
        };
        let own = position(self.own, self.me.is_overdue);
        let is_ahead = |name: &&Name| {
            name.is_waiting()
                && name.token != self.own.token
                && position(name, name.is_overdue) < own
        };
        self.names.iter().filter(is_ahead).collect()
    }

    /// The first waiter of another owner that is after our GPUs. `seen` is as for [`Self::ahead`].
    pub fn next_in_line(&self, seen: &[Entry]) -> Option<Token> {
        let claimants = self.claimants(seen);
        let is_next = |Place { waiter, turn }: &Place| {
            *turn == Turn::Due && waiter.owner != self.me.owner && waiter.is_in_the_way_of(self.me)
        };
        let places = line_up(&Vec::from_iter(&claimants), self.constraints.order);
        places.into_iter().find(is_next).map(|place| place.waiter.arrival.token)
    }

    /// The holders that are in the way of the request, and that the decision could do without.
    pub fn further_holders(&self, seen: &[Entry]) -> Vec<Entry> {
        let is_unseen = |name: &Name| seen.iter().all(|entry| entry.name != *name);
        let names = self
            .others(|name| !name.is_waiting() && name.may_conflict(self.own) && is_unseen(name));
        let mut holders = Vec::from_iter(names.into_iter().filter_map(|name| self.examine(name)));
        holders.retain(|entry| entry.claimant().is_in_the_way_of(self.me));
        holders
    }

    /// A number that changes when a holder or a waiter comes, goes or becomes overdue.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for name in self.names {
            (name.token.0, name.is_overdue).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// These of the names that are not our own: the holders, and then the waiters by arrival.
    fn others(&self, is_wanted: impl Fn(&Name) -> bool) -> Vec<&Name> {
        let mut names = Vec::from_iter(self.names);
        // Our lease will have a new token, so a holder with this one is somebody else.
        let is_own = |name: &Name| name.is_waiting() && name.token == self.own.token;
        names.retain(|name| !is_own(name) && is_wanted(name));
        names.sort_by_key(|name| (name.arrival(), Reverse(name.phase)));
        names
    }

    /// The entry, if the request has to reckon with it.
    fn examine(&self, name: &Name) -> Option<Entry> {
        let entry = (self.read)(name)?;
        // A stopped waiter cannot take its turn. It keeps its place, but holds up nobody.
        let is_asleep = entry.is_waiting() && entry.state == State::Stopped;
        // A hook that failed half-way can be run again for the same container.
        let is_earlier_attempt = !self.draft.role.is_attached()
            && entry.record().is_some_and(|record| record.life.is_same_as(&self.draft.life))
            && entry.uid == rustix::process::geteuid().as_raw();
        (!is_asleep && !is_earlier_attempt).then_some(entry)
    }
}
