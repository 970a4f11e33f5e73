//! Which vendors a host serves.

use std::sync::OnceLock;

use anyhow::{Result, ensure};

use crate::config::{Config, Vendors};
use crate::gpu::Vendor;

/// A host without any GPU serves this one, whose discovery then says what is missing.
const FIRST: Vendor = Vendor::ALL[0];

pub fn served(config: &Config) -> Vec<Vendor> {
    static FOUND: OnceLock<Vendor> = OnceLock::new();
    let find = || {
        Vendor::ALL
            .into_iter()
            .find(|&vendor| super::of(vendor).is_present(config))
            .unwrap_or(FIRST)
    };
    match &config.vendors {
        Vendors::Auto => vec![*FOUND.get_or_init(find)],
        Vendors::These(vendors) => vendors.clone(),
    }
}

/// The one that a bare count or index means.
pub fn first(config: &Config) -> Vendor {
    served(config).first().copied().unwrap_or(FIRST)
}

pub fn ensure_served(vendor: Vendor, config: &Config) -> Result<()> {
    ensure!(
        served(config).contains(&vendor),
        "this host serves no {} GPU, but only {} (vendors in rungpu's config)",
        vendor.names().title,
        served_titles(config)
    );
    Ok(())
}

pub(super) fn served_titles(config: &Config) -> String {
    let titles = served(config).into_iter().map(|vendor| format!("{}'s", vendor.names().title));
    Vec::from_iter(titles).join(" and ")
}
