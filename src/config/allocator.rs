//! The `[allocator]` table of the config.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::request::{DeviceList, Hold, Request};
use crate::text;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Allocator {
    /// The GPUs that a count may take.
    #[serde(deserialize_with = "pool")]
    pub pool: DeviceList,
    pub default_hold: Hold,
    pub allow_holds: Vec<Hold>,
    /// The longest wait while an engine is waiting for us.
    #[serde(deserialize_with = "super::duration")]
    pub max_wait: Duration,
    /// Whether a count asks NVML which GPUs are computing.
    pub avoid_busy: bool,
}

impl Default for Allocator {
    fn default() -> Self {
        Self {
            pool: DeviceList::All,
            default_hold: Hold::Shared,
            allow_holds: Hold::ALL.into(),
            max_wait: Duration::from_secs(100),
            avoid_busy: false,
        }
    }
}

impl Allocator {
    pub fn hold_for(&self, request: &Request) -> Result<Hold> {
        let claim = &request.claim;
        let hold = match claim.hold {
            Some(hold) => hold,
            None if claim.count.is_some() => Hold::Exclusive,
            // The kubelet has allocated, perhaps in time slices. `all` is one of its own agents.
            None if request.under_kubernetes && claim.is_empty() => {
                return Ok(if request.devices == DeviceList::All {
                    Hold::Monitor
                } else {
                    Hold::Shared
                });
            }
            None => self.default_hold,
        };
        let allowed =
            self.allow_holds.iter().map(|hold| hold.name()).collect::<Vec<_>>().join(", ");
        ensure!(
            self.allow_holds.contains(&hold),
            "the hold would be {hold}, but this host allows only: {allowed} (allow-holds in \
             rungpu's config); set RUNGPU_HOLD"
        );
        Ok(hold)
    }
}

/// A list of indexes and names, or one string as `NVIDIA_VISIBLE_DEVICES` takes it.
fn pool<'de, D: Deserializer<'de>>(from: D) -> Result<DeviceList, D::Error> {
    let written = |value: &toml::Value| match value {
        toml::Value::String(text) => Ok(text.clone()),
        toml::Value::Integer(index) => Ok(index.to_string()),
        _ => Err(D::Error::custom("pool lists GPUs by index, UUID or bus id")),
    };
    let list = match toml::Value::deserialize(from)? {
        toml::Value::Array(items) => {
            items.iter().map(written).collect::<Result<Vec<_>, _>>()?.join(",")
        }
        single => written(&single)?,
    };
    DeviceList::parse("pool", &text::items(&list)).map_err(D::Error::custom)
}
