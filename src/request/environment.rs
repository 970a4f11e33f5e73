//! A container's variables, cleaned of what typing and quoting add to them.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::text::{self, Quoted};

#[derive(Default)]
pub struct Environment<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Environment<'a> {
    /// Takes `NAME=VALUE` entries. Of two with one name, the last wins.
    pub fn new(entries: impl IntoIterator<Item = &'a str>) -> Self {
        let pairs = entries.into_iter().filter_map(|entry| entry.split_once('='));
        Self(pairs.map(|(name, value)| (name, unquote(value))).collect())
    }

    /// The value, unless it is unset or empty.
    pub fn filled(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).copied().filter(|value| !value.is_empty())
    }

    /// The items between commas, or `None` if the variable is unset.
    pub fn list(&self, name: &str) -> Option<Vec<&'a str>> {
        self.0.get(name).copied().map(text::items)
    }

    /// A variable that is on or off. Unset is off.
    pub fn switch(&self, name: &str) -> Result<bool> {
        let value = self.filled(name).unwrap_or("0");
        match value.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" | "yes" | "on" | "enabled" => Ok(true),
            "0" | "f" | "false" | "no" | "off" | "disabled" => Ok(false),
            _ => {
                bail!("{name} is {}, but it takes `true` (or `enabled`) and `false`", Quoted(value))
            }
        }
    }

    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let pairs = self.0.iter().map(|(name, value)| (*name, *value));
        pairs.filter(move |(name, _)| name.starts_with(prefix))
    }

    /// The CUDA version of an image from before the `NVIDIA_*` variables existed.
    pub fn legacy_cuda(&self) -> Option<&'a str> {
        let modern = self.filled("NVIDIA_REQUIRE_CUDA").is_some();
        self.filled("CUDA_VERSION").filter(|_| !modern)
    }
}

/// Env files and Compose lists pass quotes on as part of the value.
fn unquote(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value).trim()
}
