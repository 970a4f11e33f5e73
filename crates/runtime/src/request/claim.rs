//! How a container wants to hold its GPUs: the `RUNGPU_*` variables.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::Environment;
use super::lease_key::LeaseKey;
use super::requirement::Requirement;
use crate::text::{self, Quoted};
use crate::typed::{Ambiguous, Size, owners, span};

pub const COUNT: &str = "RUNGPU_COUNT";
pub const LEASE: &str = "RUNGPU_LEASE";

pub const HOLD: &str = "RUNGPU_HOLD";
pub const MATCH: &str = "RUNGPU_MATCH";
pub const MEMORY: &str = "RUNGPU_MEMORY";
pub const OWNER: &str = "RUNGPU_OWNER";
pub const TIME: &str = "RUNGPU_TIME";
pub const WAIT: &str = "RUNGPU_WAIT";
/// The variables of ours that a container may have. It is only told the last two.
const VARIABLES: [&str; 10] =
    [COUNT, HOLD, LEASE, MATCH, MEMORY, OWNER, TIME, WAIT, "RUNGPU_ASSIGNED", "RUNGPU_CONFIG"];

#[derive(Clone, Debug, Default)]
pub struct Claim {
    pub count: Option<usize>,
    pub hold: Option<Hold>,
    pub wait: Option<Wait>,
    /// Which GPUs a count may take.
    pub matching: Option<Requirement>,
    /// The lease of a `rungpuctl run` to join.
    pub lease: Option<LeaseKey>,
    /// What it wants of each GPU, which others may then share.
    pub memory: Option<Size>,
    /// When its job is to be ended.
    pub time: Option<Duration>,
    /// The owner that it declares.
    pub owner: Option<String>,
    /// Why a new container is refused for how its variables are spelt. An existing one starts: a
    /// time like that sets no limit, and a condition means what it always did.
    pub ambiguities: Vec<String>,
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

impl Claim {
    pub fn read(env: &Environment) -> Result<Self> {
        let mut ambiguities = Vec::new();
        let matching = env.filled(MATCH).map(|text| Requirement::for_count(MATCH, text));
        let matching = matching.transpose()?;
        ambiguities.extend(matching.as_ref().and_then(Requirement::ambiguity));
        let time = match time_limit(env) {
            Err(error) if error.is::<Ambiguous>() => {
                ambiguities.push(format!("{error:#}"));
                None
            }
            time => time?,
        };
        // Everybody can read why a start has failed, so the secret is not quoted.
        let lease = env.filled(LEASE).map(str::parse).transpose();
        let claim = Self {
            count: variable(env, COUNT, parse_count)?,
            hold: variable(env, HOLD, str::parse)?,
            wait: variable(env, WAIT, str::parse)?,
            lease: lease.with_context(|| format!("{LEASE} cannot be read"))?,
            memory: variable(env, MEMORY, parse_share)?,
            owner: declared_owner(env)?,
            time,
            matching,
            ambiguities,
        };
        ensure!(
            claim.memory.is_none() || claim.hold.is_none_or(|hold| hold == Hold::Shared),
            "{MEMORY} asks for a share of a GPU, so {HOLD} can only be `shared`; drop one of them"
        );
        Ok(claim)
    }

    /// Whether it asks for GPUs even if no list names any.
    pub fn is_made(env: &Environment) -> bool {
        [COUNT, LEASE, MEMORY].iter().any(|name| env.filled(name).is_some())
    }

    /// How many GPUs are to be chosen. A share without a count is of one.
    pub fn number(&self) -> Option<usize> {
        self.count.or(self.memory.map(|_| 1))
    }

    /// Whether rungpu, rather than the list, says which GPUs these are.
    pub fn assigns(&self) -> bool {
        self.number().is_some() || self.lease.is_some()
    }

    pub fn is_empty(&self) -> bool {
        !self.assigns() && self.hold.is_none() && self.wait.is_none()
    }
}

pub fn time_limit(env: &Environment) -> Result<Option<Duration>> {
    variable(env, TIME, span::limit)
}

pub fn declared_owner(env: &Environment) -> Result<Option<String>> {
    variable(env, OWNER, owners::name)
}

fn variable<T>(env: &Environment, name: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    let Some(value) = env.filled(name) else { return Ok(None) };
    parse(value).map(Some).with_context(|| format!("{name} is {}", Quoted(value)))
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

pub fn parse_share(text: &str) -> Result<Size> {
    let size: Size = text.parse()?;
    ensure!(size.bytes() > 0, "a share is at least 1MiB");
    Ok(size)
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
        span::wait(text)
            .map(Self)
            .map_err(|why| anyhow!("a wait is `0`, `forever` or a span; {why}"))
    }
}
