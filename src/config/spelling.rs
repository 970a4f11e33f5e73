//! Values in the config that may not mean what their writer thought. None stops a container, and
//! `doctor` reports each.

use std::time::Duration;

use anyhow::Result;
use serde::Deserializer;
use serde::de::Error as _;

use super::Config;
use crate::linux::user::{self, Lookup};
use crate::text::{self, Quoted};
use crate::typed::Ambiguous;

/// A span of time that needs its unit.
#[derive(Clone, Debug, PartialEq)]
pub enum Written {
    Span(Duration),
    /// With its text.
    Ambiguous(String),
}

/// A finding, as a sentence.
pub enum Unclear {
    /// The value has no effect.
    Error(String),
    Warning(String),
}

impl Written {
    pub(super) fn read<'de, D: Deserializer<'de>>(
        from: D,
        parse: fn(&str) -> Result<Duration>,
    ) -> Result<Self, D::Error> {
        let text = super::text_of(from)?;
        match parse(&text) {
            Ok(span) => Ok(Self::Span(span)),
            Err(error) if error.is::<Ambiguous>() => Ok(Self::Ambiguous(text.trim().into())),
            Err(error) => Err(D::Error::custom(error)),
        }
    }

    pub fn span(&self) -> Option<Duration> {
        match self {
            Self::Span(span) => Some(*span),
            Self::Ambiguous(_) => None,
        }
    }

    /// `outcome` says what happens instead.
    fn finding(&self, key: &str, outcome: &str) -> Option<Unclear> {
        let Self::Ambiguous(text) = self else { return None };
        let choices = match text.strip_suffix('M').and_then(|it| text::number::<u32>(it.trim())) {
            Some(number) => {
                let days = u64::from(number) * 30;
                format!("`{key} = \"{number}m\"` for minutes, or `{key} = \"{days}d\"` for months")
            }
            None if text.ends_with('M') => "m for minutes, or the number of days".into(),
            None => {
                format!("`{key} = \"{text}h\"` for hours, or with m or s for minutes or seconds")
            }
        };
        Some(Unclear::Error(format!("{key} = {text} is ambiguous, so {outcome}; write {choices}")))
    }
}

impl Config {
    pub fn unclear_values(&self) -> Vec<Unclear> {
        let mut found = Vec::new();
        let warn_before = &self.allocator.warn_before;
        found.extend(warn_before.finding("warn-before", "jobs are warned 30 minutes ahead"));
        if let Some(number @ 1..) = self.allocator.pool.lone_number {
            found.push(Unclear::Warning(format!(
                "pool = {number} is one GPU, the one with that index; write `pool = [{number}]` if \
                 you mean that, or `pool = \"0-{}\"` for the first {number}",
                number - 1
            )));
        }
        for quota in &self.quota {
            for (key, limit) in [("max-time", &quota.max_time), ("max-idle", &quota.max_idle)] {
                found.extend(limit.as_ref().and_then(|it| it.finding(key, "it ends no job")));
            }
            found.extend(quota.owners.items().filter_map(nobody).map(Unclear::Warning));
        }
        found
    }
}

/// Why an item of `owners` matches nobody, if that is so.
fn nobody(item: &str) -> Option<String> {
    if let Some(group) = item.strip_prefix('@') {
        let is_missing = user::look_up_group(group) != Lookup::Found;
        return is_missing
            .then(|| format!("a quota names the group {group}, which this host does not have"));
    }
    if ["*", "unknown"].contains(&item) || user::look_up_user(item) == Lookup::Found {
        return None;
    }
    let advice = if item.contains([',', ' ']) {
        "put each name between quotes of its own, as in [\"alice\", \"bob\"]".into()
    } else if ["all", "any", "default", "everybody", "everyone"].contains(&&*item.to_lowercase()) {
        "write \"*\" for everybody".into()
    } else if user::look_up_group(item.trim_start_matches('%')) == Lookup::Found {
        format!("write \"@{}\" for the group", item.trim_start_matches('%'))
    } else {
        "that is in order only if containers declare this name in RUNGPU_OWNER".into()
    };
    Some(format!("the owner {} of a quota matches nobody on this host; {advice}", Quoted(item)))
}
