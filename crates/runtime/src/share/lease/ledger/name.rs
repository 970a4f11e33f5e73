//! The name of a record: `<token>.<phase>-<number>.<hold>.<minors>`.
//!
//! It says enough to tell that a record is no concern of ours without opening it, and which GPUs
//! to keep back if it cannot be read. Every later release must keep this format.
//!
//! A token's first 56 bits say whether it is a share, and have a hash of its owner. Its other 72
//! are random, as all bits are in a token of the first release.

use std::path::Path;
use std::time::Duration;
use std::{fmt, io};

use rungpu_linux::file;
use siphasher::sip::SipHasher13;

use crate::request::{Hold, Token};
use crate::share::lease::owner::Owner;
use crate::share::lease::rules::{Arrival, Unit};
use crate::text;

/// The first 24 bits of a token that has an owner in it.
const MARKER: u128 = 0x7a_9c51;
const MARKER_SHIFT: u32 = 104;
/// Then come 31 bits of the owner's hash, the bit that says whether it is a share, and the rest.
const OWNER_SHIFT: u32 = 73;
const SHARE_BIT: u128 = 1 << 72;
const RANDOM_BITS: u128 = SHARE_BIT - 1;

/// Follows the token in the name of the file that says since when a holder has been ending.
pub const ENDING: &str = ".ending";

/// What the tokens of one owner have in common.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct OwnerTag(u128);

#[derive(Clone, Debug)]
pub struct Name {
    pub token: Token,
    pub phase: Phase,
    pub hold: Hold,
    /// The GPUs that it holds all or part of, or waits for. They are known by their device
    /// minors, since those are what a cgroup allows.
    pub minors: Vec<u32>,
    /// It is not if it begins with a token, but is otherwise not of our format.
    pub is_understood: bool,
    /// Whether it is a waiter that the ledger marks as overtaken too often.
    pub is_overdue: bool,
    text: String,
}

/// In the order in which a request goes through them.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Phase {
    /// In the queue since this many nanoseconds after boot.
    Waiting { arrival: u64 },
    /// Granted to a shim. Until its hook has run, no other start may use the bundle with this hash.
    /// Names spell this phase `reserved`.
    Starting { bundle: u64 },
    /// Records never change. A lease that passes to another life gets the next generation.
    Held { generation: u64 },
}

impl Phase {
    pub const FIRST: Self = Self::Held { generation: 0 };

    pub fn waiting(arrival: Arrival) -> Self {
        Self::Waiting { arrival: arrival.time.as_nanos().try_into().unwrap_or(u64::MAX) }
    }

    /// For the bundle that has this `config.json`, however its path is spelled.
    pub fn starting_from(spec: &Path) -> Self {
        let real = spec.canonicalize().unwrap_or_else(|_| spec.into());
        Self::Starting { bundle: SipHasher13::new().hash(real.as_os_str().as_encoded_bytes()) }
    }

    pub fn next(self) -> Self {
        match self {
            Self::Held { generation } => Self::Held { generation: generation.wrapping_add(1) },
            _ => Self::FIRST,
        }
    }
}

impl Name {
    pub fn new(token: Token, hold: Hold, phase: Phase, units: &[Unit]) -> Self {
        let mut minors = Vec::from_iter(units.iter().map(|unit| unit.minor));
        minors.sort_unstable();
        minors.dedup();
        let (word, number) = match phase {
            Phase::Waiting { arrival } => ("waiting", arrival),
            Phase::Starting { bundle } => ("reserved", bundle),
            Phase::Held { generation } => ("held", generation),
        };
        let text =
            format!("{token}.{word}-{number}.{hold}.{}", text::ranges(minors.iter().copied()));
        Self { token, phase, hold, minors, is_understood: true, is_overdue: false, text }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let token = Token::parse(parts.next()?)?;
        let (phase, number) = parts.next()?.split_once('-')?;
        let phase = match (phase, text::number(number)?) {
            ("waiting", arrival) => Phase::Waiting { arrival },
            ("reserved", bundle) => Phase::Starting { bundle },
            ("held", generation) => Phase::Held { generation },
            _ => return None,
        };
        let hold = parts.next()?.parse().ok()?;
        let mut minors = Vec::new();
        // Only in a scheduler's job can a lease have no GPU.
        for run in parts.next()?.split_terminator(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            minors.extend((text::number::<u8>(first)?..=text::number(last)?).map(u32::from));
        }
        if parts.next().is_some() || !minors.is_sorted_by(|a, b| a < b) {
            return None;
        }
        let text = text.into();
        Some(Self { token, phase, hold, minors, is_understood: true, is_overdue: false, text })
    }

    /// A newer release may have written this, for any GPU. So it counts as sharing them all.
    pub fn not_understood(text: &str) -> Option<Self> {
        let (token, _) = text.split_at_checked(32).filter(|(_, rest)| *rest != ENDING)?;

        Some(Self {
            token: Token::parse(token)?,
            phase: Phase::FIRST,
            hold: Hold::Shared,
            minors: (0..=255).collect(),
            is_understood: false,
            is_overdue: false,
            text: text.into(),
        })
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. })
    }

    /// Holders sort before all waiters.
    pub fn arrival(&self) -> Arrival {
        let time = match self.phase {
            Phase::Waiting { arrival } => Duration::from_nanos(arrival),
            _ => Duration::ZERO,
        };
        Arrival { time, token: self.token }
    }

    /// Whether it is a later record of the same lease.
    pub fn succeeds(&self, old: &Self) -> bool {
        self.token == old.token && self.phase > old.phase
    }

    pub fn has_any_of(&self, units: &[Unit]) -> bool {
        units.iter().any(|unit| self.minors.contains(&unit.minor))
    }

    /// Whether the two may stand in each other's way. Only their records can tell for MIG.
    pub fn may_conflict(&self, other: &Self) -> bool {
        if self.hold == Hold::Monitor || other.hold == Hold::Monitor {
            return false;
        }
        let holds_clash =
            self.hold.conflicts_with(other.hold) || self.is_share() || other.is_share();
        holds_clash && self.minors.iter().any(|minor| other.minors.contains(minor))
    }

    /// Whether the two may be charged to one owner.
    pub fn may_share_owner(&self, other: &Self) -> bool {
        self.owner_tag().zip(other.owner_tag()).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// A token of the first release has none.
    pub fn owner_tag(&self) -> Option<OwnerTag> {
        let Token(bits) = self.token;
        (bits >> MARKER_SHIFT == MARKER).then_some(OwnerTag(bits >> OWNER_SHIFT))
    }

    fn is_share(&self) -> bool {
        self.owner_tag().is_some() && self.token.0 & SHARE_BIT != 0
    }

    pub fn starts_from_same_bundle(&self, other: &Self) -> bool {
        matches!(self.phase, Phase::Starting { .. })
            && self.phase == other.phase
            && self.token != other.token
    }
}

pub fn new_token(owner: &Owner, is_share: bool) -> io::Result<Token> {
    let owner_hash = u128::from(SipHasher13::new().hash(owner.key().as_bytes()) >> 33);
    let share = if is_share { SHARE_BIT } else { 0 };
    let random = file::random()? & RANDOM_BITS;
    Ok(Token(MARKER << MARKER_SHIFT | owner_hash << OWNER_SHIFT | share | random))
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_is_read_as_it_was_written(
            text in "[0-9a-f]{32}\\.(waiting|reserved|held)-[1-9][0-9]{0,18}\\.\
                     (exclusive|shared|monitor)\\.(0|1-3)(,5|,7-8)?(,10-254)?",
        ) {
            let name = Name::parse(&text).unwrap();
            let units = Vec::from_iter(name.minors.iter().map(|&minor| Unit { minor, mig: None }));
            prop_assert_eq!(Name::new(name.token, name.hold, name.phase, &units).to_string(), text);
        }

        #[test]
        fn no_name_lists_a_gpu_twice(minors in "[0-9,-]{0,12}") {
            let name = Name::parse(&format!("{}.held-0.shared.{minors}", Token(1)));
            prop_assert!(name.is_none_or(|name| name.minors.len() <= 256));
        }
    }
}
