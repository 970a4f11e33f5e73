//! The parts of the driver that a container can ask for.

use std::fmt;

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::format::text::Quoted;

/// A set of capabilities.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Vec<String>")]
pub struct Capabilities(u8);

impl Capabilities {
    pub const NONE: Self = Self(0);
    pub const COMPAT32: Self = Self(1);
    pub const COMPUTE: Self = Self(1 << 1);
    pub const DISPLAY: Self = Self(1 << 2);
    pub const GRAPHICS: Self = Self(1 << 3);
    pub const NGX: Self = Self(1 << 4);
    pub const UTILITY: Self = Self(1 << 5);
    pub const VIDEO: Self = Self(1 << 6);
    pub const ALL: Self = Self((1 << 7) - 1);
    pub const DEFAULT: Self = Self::COMPUTE.or(Self::UTILITY);
    /// Those that run CUDA: the video codecs are built on it.
    pub const CUDA: Self = Self::COMPUTE.or(Self::VIDEO);
    /// Those that draw.
    pub const DRAWING: Self = Self::GRAPHICS.or(Self::DISPLAY);

    const NAMES: [(&str, Self); 7] = [
        ("compat32", Self::COMPAT32),
        ("compute", Self::COMPUTE),
        ("display", Self::DISPLAY),
        ("graphics", Self::GRAPHICS),
        ("ngx", Self::NGX),
        ("utility", Self::UTILITY),
        ("video", Self::VIDEO),
    ];

    pub fn parse(items: &[impl AsRef<str>]) -> Result<Self> {
        let items = items.iter().map(|item| item.as_ref().trim());
        if items.clone().any(|item| item.eq_ignore_ascii_case("all")) {
            return Ok(Self::ALL);
        }
        items.into_iter().try_fold(Self::NONE, |set, item| {
            match Self::NAMES.iter().find(|n| n.0.eq_ignore_ascii_case(item)) {
                Some((_, one)) => Ok(set.or(*one)),
                None => bail!(
                    "the unknown capability {}; use `all`, or any of {}",
                    Quoted(item),
                    Self::ALL
                ),
            }
        })
    }

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn has_any(self, of: Self) -> bool {
        !self.and(of).is_empty()
    }
}

impl TryFrom<Vec<String>> for Capabilities {
    type Error = anyhow::Error;

    fn try_from(items: Vec<String>) -> Result<Self> {
        Self::parse(&items)
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let members = Self::NAMES.iter().filter(|name| self.has_any(name.1));
        match members.map(|name| name.0).collect::<Vec<_>>().as_slice() {
            [] => f.write_str("none"),
            names => f.write_str(&names.join(",")),
        }
    }
}
