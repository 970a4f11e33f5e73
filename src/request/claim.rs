//! How a container wants to hold its GPUs: the `RUNGPU_*` variables.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Environment;
use super::requirement::Requirement;
use crate::text::{self, Quoted};

pub const COUNT: &str = "RUNGPU_COUNT";
pub const LEASE: &str = "RUNGPU_LEASE";

/// The variables of ours that a container may have. It is only told the last two.
const VARIABLES: [&str; 7] = [
    COUNT,
    "RUNGPU_HOLD",
    "RUNGPU_MATCH",
    "RUNGPU_WAIT",
    LEASE,
    "RUNGPU_ASSIGNED",
    "RUNGPU_CONFIG",
];

#[derive(Clone, Debug, Default)]
pub struct Claim {
    pub count: Option<usize>,
    pub hold: Option<Hold>,
    pub wait: Option<Wait>,
    /// Which GPUs a count may take.
    pub matching: Option<Requirement>,
    /// The lease of a `rungpuctl run` to join.
    pub lease: Option<Token>,
}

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

/// The random name of a lease.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Token(pub u128);

impl Claim {
    pub fn read(env: &Environment) -> Result<Self> {
        fn variable<T>(
            env: &Environment,
            name: &str,
            parse: fn(&str) -> Result<T>,
        ) -> Result<Option<T>> {
            let parse =
                |value| parse(value).with_context(|| format!("{name} is {}", Quoted(value)));
            env.filled(name).map(parse).transpose()
        }
        let matching =
            env.filled("RUNGPU_MATCH").map(|text| Requirement::for_count("RUNGPU_MATCH", text));
        let claim = Self {
            count: variable(env, COUNT, parse_count)?,
            hold: variable(env, "RUNGPU_HOLD", str::parse)?,
            wait: variable(env, "RUNGPU_WAIT", str::parse)?,
            lease: variable(env, LEASE, str::parse)?,
            matching: matching.transpose()?,
        };
        ensure!(
            claim.matching.is_none() || claim.count.is_some(),
            "RUNGPU_MATCH says which GPUs a count may take, but {COUNT} is not set"
        );
        Ok(claim)
    }

    /// Whether it asks for GPUs even if no list names any.
    pub fn is_made(env: &Environment) -> bool {
        env.filled(COUNT).or(env.filled(LEASE)).is_some()
    }

    /// Whether rungpu, rather than the list, says which GPUs these are.
    pub fn assigns(&self) -> bool {
        self.count.is_some() || self.lease.is_some()
    }

    pub fn is_empty(&self) -> bool {
        !self.assigns() && self.hold.is_none() && self.wait.is_none()
    }
}

/// A warning for each variable that looks like one of ours, and is not.
pub fn misspellings(env: &Environment) -> impl Iterator<Item = String> {
    let looks_ours =
        |name: &&str| name.get(..7).is_some_and(|start| start.eq_ignore_ascii_case("RUNGPU_"));
    let names = env.with_prefix("").map(|(name, _)| name).filter(looks_ours);
    names.filter(|name| !VARIABLES.contains(name)).take(8).map(|name| {
        let means_count = name.get(7..).is_some_and(|rest| rest.to_lowercase().contains("gpu"));
        let nearest = text::nearest(name, VARIABLES).filter(|_| !means_count).unwrap_or(COUNT);
        format!("ignoring the unknown variable {}; did you mean {nearest}?", Quoted(name))
    })
}

pub fn parse_count(text: &str) -> Result<usize> {
    text::number(text).filter(|&count| count > 0).context("a count is a whole number from 1 up")
}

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
        match text::duration(text) {
            Some(duration) => Ok(Self(duration)),
            None if text.eq_ignore_ascii_case("forever") => Ok(Self(Duration::MAX)),
            None => bail!("a wait is `0`, a time such as `90s` or `10m`, or `forever`"),
        }
    }
}

impl Token {
    pub fn parse(text: &str) -> Option<Self> {
        let well_formed = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(text, 16).ok().filter(|_| well_formed).map(Self)
    }
}

impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).context("a lease is the 32 digits that `rungpuctl run` sets")
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
