//! How GPUs are held, and for how long a request waits for them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

use crate::typed::span;

/// Holds work like a readers-writer lock for each GPU.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Hold {
    Exclusive,
    Shared,
    /// Blocks nobody, and is blocked by nobody.
    Monitor,
}

/// How long to wait for GPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait(pub Duration);

impl Hold {
    pub const ALL: [Self; 3] = [Self::Exclusive, Self::Shared, Self::Monitor];

    pub fn conflicts_with(self, other: Self) -> bool {
        [self, other].contains(&Self::Exclusive) && ![self, other].contains(&Self::Monitor)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
            Self::Monitor => "monitor",
        }
    }
}

impl FromStr for Hold {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let hold = Self::ALL.into_iter().find(|hold| hold.name().eq_ignore_ascii_case(text));
        hold.context("a hold is `exclusive`, `shared` or `monitor`")
    }
}

impl TryFrom<String> for Hold {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Wait {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        span::wait(text)
            .map(Self)
            .map_err(|why| anyhow!("a wait is `0`, `forever` or a span; {why}"))
    }
}
