//! The `[[quota]]` tables of the config.

use std::time::Duration;

use rungpu_linux::user::Lookup;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::Config;
use super::spelling::Written;
use crate::typed::{Owners, span};

/// One GPU, in the unit in which quotas and shares are added up.
pub const WHOLE: u64 = 1_000_000;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Quota {
    #[serde(deserialize_with = "owners")]
    pub owners: Owners,
    #[serde(default, deserialize_with = "gpus")]
    pub max_gpus: Option<u64>,
    #[serde(default, deserialize_with = "time")]
    pub max_time: Option<Written>,
    #[serde(default, deserialize_with = "time")]
    pub max_idle: Option<Written>,
}

/// What the quotas allow one owner.
#[derive(Clone, Copy, Default)]
pub struct Allowance {
    /// In parts of [`WHOLE`].
    pub gpus: Option<u64>,
    pub time: Option<Duration>,
    pub idle: Option<Duration>,
}

impl Config {
    /// The first table that matches applies. Of a user's own and the admin's, the stricter does.
    pub fn allowance_for(&self, owner: &str) -> Allowance {
        let tables = [&self.quota, &self.system_quota]
            .map(|tables| tables.iter().find(|quota| quota.owners.include(owner)));
        let tables = || tables.iter().flatten();
        Allowance {
            gpus: tables().filter_map(|quota| quota.max_gpus).min(),
            time: tables().filter_map(|quota| quota.max_time.as_ref()?.span()).min(),
            idle: tables().filter_map(|quota| quota.max_idle.as_ref()?.span()).min(),
        }
    }

    /// The lookups that could have put the owner in an earlier table than the one that applies.
    pub fn lookups_for(&self, owner: &str) -> Vec<(String, Lookup)> {
        let mut lookups = Vec::new();
        for quota in &self.quota {
            lookups.extend(quota.owners.lookups_for(owner));
            if quota.owners.include(owner) {
                break;
            }
        }
        lookups
    }

    pub fn limits_time(&self) -> bool {
        self.quota.iter().any(|quota| quota.max_time.is_some() || quota.max_idle.is_some())
    }

    /// The owners that the quotas name one by one.
    pub fn quota_names(&self) -> impl Iterator<Item = &str> {
        self.quota.iter().flat_map(|quota| quota.owners.names())
    }
}

/// A number of GPUs as a person writes it: `2`, `0.25`.
pub fn in_gpus(parts: u64) -> f64 {
    (parts as f64 / WHOLE as f64 * 1000.0).round() / 1000.0
}

/// A list of strings, or one string with commas in it.
fn owners<'de, D: Deserializer<'de>>(from: D) -> Result<Owners, D::Error> {
    let owners = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text.parse(),
        list => Owners::of_items(&Vec::<String>::deserialize(list).map_err(D::Error::custom)?),
    };
    owners.map_err(D::Error::custom)
}

fn gpus<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    match f64::deserialize(from) {
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "it is in range"
        )]
        Ok(gpus) if (0.0..=1e6).contains(&gpus) => Ok(Some((gpus * WHOLE as f64).round() as u64)),
        _ => Err(D::Error::custom("max-gpus is a number from 0 up, such as 2 or 0.5")),
    }
}

fn time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Written>, D::Error> {
    Written::read(from, span::limit).map(Some)
}
