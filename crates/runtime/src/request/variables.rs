//! The `RUNGPU_*` variables.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Environment;
use crate::text::{self, Quoted};
use crate::typed::{Size, owners, span};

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

pub fn time_limit(env: &Environment) -> Result<Option<Duration>> {
    variable(env, TIME, span::limit)
}

pub fn declared_owner(env: &Environment) -> Result<Option<String>> {
    variable(env, OWNER, owners::name)
}

pub(super) fn variable<T>(
    env: &Environment,
    name: &str,
    parse: fn(&str) -> Result<T>,
) -> Result<Option<T>> {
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

/// Whether a container asks for GPUs even if no list names any.
pub fn asks_without_list(env: &Environment) -> bool {
    [COUNT, LEASE, MEMORY].iter().any(|name| env.filled(name).is_some())
}
