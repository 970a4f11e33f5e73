//! The name of a record: `<token>.<phase>-<number>.<hold>.<minors>`.
//!
//! It says enough to tell that a record is no concern of ours without opening it, and which GPUs
//! to keep back if it cannot be read. Every later release must keep this format.
//!
//! A token's first 56 bits say whether it is a share, and have a hash of its owner. Its other 72
//! are random, as all bits are in a token of the first release.

use std::hash::Hasher;
use std::path::Path;
use std::{fmt, io};

use siphasher::sip::SipHasher13;

use super::owner::Owner;
use super::party::Unit;
use crate::linux::file;
use crate::request::{Hold, Token};
use crate::text;

/// The first 24 bits of a token that has an owner in it.
const TAGGED: u128 = 0x7a_9c51;

/// Follows the token in the name of the file that says since when a holder has been ending.
pub const ENDING: &str = ".ending";

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub token: Token,
    pub phase: Phase,
    pub hold: Hold,
    /// The GPUs that it holds all or part of, or waits for. They are known by their device
    /// minors, since those are what a cgroup allows.
    pub minors: Vec<u32>,
    /// It is not if it begins with a token, but is otherwise not of our format.
    pub is_understood: bool,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// In the queue since this many nanoseconds after boot.
    Waiting { arrival: u64 },
    /// Granted to a shim. Until its hook has run, the bundle with this hash is reserved too.
    Reserved { bundle: u64 },
    /// Records never change. A lease that passes to another life gets the next generation.
    Held { generation: u64 },
}

impl Phase {
    pub const FIRST: Self = Self::Held { generation: 0 };

    /// For the bundle that has this `config.json`, however its path is spelled.
    pub fn reserving(spec: &Path) -> Self {
        Self::Reserved { bundle: path_key(&spec.canonicalize().unwrap_or_else(|_| spec.into())) }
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
            Phase::Reserved { bundle } => ("reserved", bundle),
            Phase::Held { generation } => ("held", generation),
        };
        let text =
            format!("{token}.{word}-{number}.{hold}.{}", text::ranges(minors.iter().copied()));
        Self { token, phase, hold, minors, is_understood: true, text }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let token = Token::parse(parts.next()?)?;
        let (phase, number) = parts.next()?.split_once('-')?;
        let phase = match (phase, text::number(number)?) {
            ("waiting", arrival) => Phase::Waiting { arrival },
            ("reserved", bundle) => Phase::Reserved { bundle },
            ("held", generation) => Phase::Held { generation },
            _ => return None,
        };
        let hold = parts.next()?.parse().ok()?;
        let mut minors = Vec::new();
        for run in parts.next()?.split(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            minors.extend((text::number::<u8>(first)?..=text::number(last)?).map(u32::from));
        }
        let sound = parts.next().is_none() && minors.is_sorted_by(|a, b| a < b);
        sound.then(|| Self { token, phase, hold, minors, is_understood: true, text: text.into() })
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
            text: text.into(),
        })
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. })
    }

    /// Whether the two may stand in each other's way. Only their records can tell for MIG.
    pub fn may_conflict(&self, other: &Self) -> bool {
        let has_share = (self.is_share() || other.is_share())
            && ![self.hold, other.hold].contains(&Hold::Monitor);
        (has_share || self.hold.conflicts_with(other.hold))
            && self.minors.iter().any(|minor| other.minors.contains(minor))
    }

    /// Whether the two may be charged to one owner.
    pub fn may_share_owner(&self, other: &Self) -> bool {
        self.tag().zip(other.tag()).is_none_or(|(ours, theirs)| ours >> 1 == theirs >> 1)
    }

    fn is_share(&self) -> bool {
        self.tag().is_some_and(|tag| tag & 1 == 1)
    }

    fn tag(&self) -> Option<u128> {
        (self.token.0 >> 104 == TAGGED).then_some(self.token.0 >> 72)
    }

    pub fn reserves_same_bundle(&self, other: &Self) -> bool {
        matches!(self.phase, Phase::Reserved { .. })
            && self.phase == other.phase
            && self.token != other.token
    }
}

pub fn new_token(owner: &Owner, is_share: bool) -> io::Result<Token> {
    let tag = (SipHasher13::new().hash(owner.key().as_bytes()) >> 33) << 1 | u64::from(is_share);
    Ok(Token(TAGGED << 104 | u128::from(tag) << 72 | file::random()? >> 56))
}

/// The number under which the first release reserved a bundle, so that two releases that run side
/// by side see each other's reservations. That was Rust 1.95's hash of `Some(path)`, which is
/// spelled out here because another Rust may hash differently.
fn path_key(path: &Path) -> u64 {
    let (mut hasher, mut lengths) = (SipHasher13::new(), 0u64);
    hasher.write(&1u64.to_le_bytes());
    for name in path.iter().filter(|name| *name != "/") {
        hasher.write(name.as_encoded_bytes());
        lengths = lengths.wrapping_add(name.len() as u64).rotate_right(2);
    }
    hasher.write(&lengths.to_le_bytes());
    hasher.finish()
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

    #[test]
    fn a_bundle_has_the_key_that_the_first_release_gave_it() {
        assert_eq!(path_key(Path::new("/srv/bundle/config.json")), 7858143103453264084);
    }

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
