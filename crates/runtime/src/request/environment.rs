//! A container's variables, cleaned of what typing and quoting add to them.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::text::{self, Quoted};

#[derive(Clone, Debug, Default)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// Takes `NAME=VALUE` entries. Of two with one name, the last wins.
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::default().with(entries)
    }

    pub fn with(mut self, entries: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for entry in entries {
            let pair = entry.as_ref().split_once('=');
            self.0.extend(pair.map(|(name, value)| (name.into(), unquote(value).into())));
        }
        self
    }

    /// The value, unless it is unset or empty.
    pub fn filled(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The items between commas, or `None` if the variable is unset.
    pub fn list(&self, name: &str) -> Option<Vec<&str>> {
        self.0.get(name).map(String::as_str).map(text::items)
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

    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        pairs.filter(move |(name, _)| name.starts_with(prefix))
    }

    /// The CUDA version of an image from before the `NVIDIA_*` variables existed.
    pub fn legacy_cuda(&self) -> Option<&str> {
        let modern = self.filled("NVIDIA_REQUIRE_CUDA").is_some();
        self.filled("CUDA_VERSION").filter(|_| !modern)
    }
}

/// Env files and Compose lists pass quotes on as part of the value.
pub(super) fn unquote(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value).trim()
}
