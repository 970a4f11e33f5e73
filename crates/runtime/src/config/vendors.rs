//! The key `vendors`.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::gpu::Vendor;
use crate::text;

/// The key `vendors` of the config.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Vendors {
    /// The first that the host has. So the graphics in a processor never stand beside a card.
    #[default]
    Auto,
    /// At least one.
    These(Vec<Vendor>),
}

impl Vendors {
    /// Whether its GPUs need its name before their indexes.
    pub fn is_secondary(&self, vendor: Vendor) -> bool {
        matches!(self, Self::These(vendors) if vendors.iter().skip(1).any(|it| *it == vendor))
    }
}

/// `"auto"`, or names in a list or in one string.
impl<'de> Deserialize<'de> for Vendors {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let invalid =
            || D::Error::custom("vendors is \"auto\", or a list such as [\"nvidia\", \"amd\"]");
        let value = toml::Value::deserialize(from)?;
        let names = match &value {
            toml::Value::String(text) => text::items(text),
            toml::Value::Array(items) => {
                items.iter().map(toml::Value::as_str).collect::<Option<_>>().ok_or_else(invalid)?
            }
            _ => return Err(invalid()),
        };
        match names[..] {
            [] => return Err(invalid()),
            [name] if name.eq_ignore_ascii_case("auto") => return Ok(Self::Auto),
            _ => {}
        }
        let mut vendors = Vec::new();
        for name in names {
            let vendor = name.parse::<Vendor>().map_err(D::Error::custom)?;
            if !vendors.contains(&vendor) {
                vendors.push(vendor);
            }
        }
        Ok(Self::These(vendors))
    }
}
