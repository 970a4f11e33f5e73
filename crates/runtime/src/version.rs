//! Dotted version numbers.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text;

/// A version such as `535.104.05`.
///
/// It keeps its spelling, because file names have the leading zeros, and compares as numbers,
/// with missing components as zero.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Version(String);

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let valid = text.split('.').all(|n| text::number::<u32>(n).is_some());
        valid.then(|| Self(text.to_owned()))
    }

    pub fn new(major: i32, minor: i32) -> Self {
        Self(format!("{major}.{minor}"))
    }

    pub fn major(&self) -> u32 {
        self.components().next().unwrap_or(0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn components(&self) -> impl Iterator<Item = u32> {
        self.0.split('.').map(|part| part.parse().unwrap_or(0))
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        let length = self.components().count().max(other.components().count());
        let [left, right] = [self, other].map(|version| {
            let zeros = std::iter::repeat(0);
            version.components().chain(zeros).take(length)
        });
        left.cmp(right)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Version {}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_digits_and_dots_are_a_version() {
        for text in ["", "1.", ".1", "+1", "1.x", "12.4-rc1", "99999999999"] {
            assert_eq!(Version::parse(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn versions_compare_as_padded_numbers(
            a in [0..12u32, 0..12],
            b in [0..12u32, 0..12, 0..2],
        ) {
            let short = Version::parse(&format!("{}.{:02}", a[0], a[1])).unwrap();
            let long = Version::parse(&format!("{}.{}.{}", b[0], b[1], b[2])).unwrap();
            prop_assert_eq!(short.cmp(&long), [a[0], a[1], 0].cmp(&b));
        }
    }
}
