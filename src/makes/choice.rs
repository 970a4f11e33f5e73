//! Which vendors a host serves, and which of them a request is for.

use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::{ALL, Vendor, by_name};
use crate::config::Config;
use crate::driver::{Host, Refresh};
use crate::logging::TO_USER;
use crate::request::{Claim, Container, DeviceList, LeaseKey, Reading, Selection, Selector};
use crate::select;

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

pub fn served(config: &Config) -> Vec<Vendor> {
    static FOUND: OnceLock<Vendor> = OnceLock::new();
    let find = || ALL.into_iter().find(|vendor| vendor.is_present(config)).unwrap_or_default();
    match &config.vendors {
        Vendors::Auto => vec![*FOUND.get_or_init(find)],
        Vendors::These(vendors) => vendors.clone(),
    }
}

/// The one that a bare count or index means.
pub fn first(config: &Config) -> Vendor {
    served(config).first().copied().unwrap_or_default()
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

fn served_titles(config: &Config) -> String {
    let titles = served(config).into_iter().map(|vendor| format!("{}'s", vendor.names().title));
    Vec::from_iter(titles).join(" and ")
}

/// The vendors whose GPUs a container may be asking for. For one that asks for none, this looks at
/// nothing on the host.
pub fn for_container(container: &Container, reading: Reading, config: &Config) -> Vec<Vendor> {
    if reading == Reading::Cdi {
        return by_nodes(container, config);
    }
    if let Some(of_run) = LeaseKey::vendor_in(&container.env) {
        return vec![of_run];
    }
    let policy = &config.policy;
    let named = ALL.into_iter().filter(|vendor| vendor.is_asked_for(container, policy));
    let (mut chosen, mut unserved): (Vec<Vendor>, Vec<Vendor>) =
        named.partition(|vendor| served(config).contains(vendor));
    if chosen.is_empty() {
        chosen.extend(unserved.extract_if(.., |vendor| vendor.names().variable_is_binding));
    }
    for vendor in unserved {
        let names = vendor.names();
        log::warn!(
            target: TO_USER,
            "ignoring {}: this host serves no {} GPU, but only {}",
            names.variable,
            names.title,
            served_titles(config)
        );
    }
    let has_bare_list = policy.device_variables.iter().any(|it| container.env.list(it).is_some());
    if chosen.is_empty() && (has_bare_list || Claim::is_made(&container.env)) {
        chosen.push(first(config));
    }
    chosen
}

/// For a container to which an engine has applied a CDI spec.
fn by_nodes(container: &Container, config: &Config) -> Vec<Vendor> {
    let mut vendors = served(config);
    vendors.retain(|vendor| container.has_gpu_nodes(*vendor));
    // Every make may have render nodes. But each spec sets only its own vendor's list to `void`.
    if vendors.len() > 1 && vendors.iter().any(|vendor| container.has_void_list(*vendor)) {
        vendors.retain(|vendor| container.has_void_list(*vendor));
    }
    if vendors.is_empty() { vec![first(config)] } else { vendors }
}

/// The vendor of the GPUs that a command names, and the selection among that vendor's. `usual` is
/// the one that `all` and a count mean.
pub fn for_list(
    mut selection: Selection,
    usual: Vendor,
    config: &Config,
) -> Result<(Vendor, Selection)> {
    let DeviceList::These(selectors) = &selection.devices else { return Ok((usual, selection)) };
    if let [Selector::AllOf(vendor)] = selectors[..] {
        selection.devices = DeviceList::All;
        return Ok((vendor, selection));
    }
    let mut vendors = Vec::new();
    for selector in selectors {
        vendors.push(of_selector(selector, config)?);
    }
    vendors.dedup();
    match vendors[..] {
        [] => Ok((usual, selection)),
        [vendor] => Ok((vendor, selection)),
        _ => bail!(
            "{} names GPUs of different makes, but one request gets those of only one",
            selection.origin
        ),
    }
}

fn of_selector(selector: &Selector, config: &Config) -> Result<Vendor> {
    match selector {
        Selector::IndexOf(vendor, _) | Selector::AllOf(vendor) => Ok(*vendor),
        Selector::Index(_) => Ok(first(config)),
        _ if served(config).len() == 1 => Ok(first(config)),
        _ => {
            let host = Host::load(config, Refresh::Never)?;
            Ok(select::vendor_of(selector, &host).unwrap_or(host.vendor))
        }
    }
}

/// `"auto"`, or names in a list or in one string.
impl<'de> Deserialize<'de> for Vendors {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let invalid =
            || D::Error::custom("vendors is \"auto\", or a list such as [\"nvidia\", \"amd\"]");
        let value = toml::Value::deserialize(from)?;
        let names = match &value {
            toml::Value::String(text) => crate::text::items(text),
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
            let vendor = by_name(name).map_err(D::Error::custom)?;
            if !vendors.contains(&vendor) {
                vendors.push(vendor);
            }
        }
        Ok(Self::These(vendors))
    }
}
