//! Which vendor's GPUs a container or a command asks for, and what it asks of that vendor.

use anyhow::{Result, bail};

use super::discovery;
use super::served::{first, served, served_titles};
use crate::config::Config;
use crate::driver::Refresh;
use crate::gpu::Vendor;
use crate::logging::TO_USER;
use crate::request::{
    self, Container, DEVICE_FLAG, DeviceList, LeaseKey, Policy, Reading, Request, Selection,
    Selector,
};
use crate::select;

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
    let named =
        Vendor::ALL.into_iter().filter(|&vendor| super::of(vendor).is_asked_for(container, policy));
    let (mut chosen, mut unserved): (Vec<Vendor>, Vec<Vendor>) =
        named.partition(|vendor| served(config).contains(vendor));
    let is_insisted_on = |vendor: &mut Vendor| super::of(*vendor).is_insisted_on(container, policy);
    if chosen.is_empty() {
        chosen.extend(unserved.extract_if(.., is_insisted_on));
    }
    let has_bare_list = policy.device_variables.iter().any(|it| container.env.list(it).is_some());
    if chosen.is_empty() && (has_bare_list || request::asks_without_list(&container.env)) {
        let by_nodes = served(config).into_iter().find(|it| container.can_compute_on(*it));
        chosen.push(by_nodes.unwrap_or_else(|| first(config)));
    }
    for vendor in unserved {
        let has_other_gpus =
            !chosen.is_empty() || served(config).into_iter().any(|it| container.has_gpu_nodes(it));
        if !has_other_gpus {
            warn_of_unserved(vendor, config);
        }
    }
    chosen
}

fn warn_of_unserved(vendor: Vendor, config: &Config) {
    let names = vendor.names();
    log::warn!(
        target: TO_USER,
        "ignoring {}: this host serves no {} GPU, but only {}; to get those, set {}",
        names.variable,
        names.title,
        served_titles(config),
        first(config).names().variable
    );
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
            let host = discovery::discover_all(config, Refresh::Never)?;
            Ok(select::vendor_of(selector, &host).unwrap_or(host.vendor))
        }
    }
}

/// All that a container asks of a vendor. `None` if that is nothing.
pub fn read(
    vendor: Vendor,
    container: &Container,
    reading: Reading,
    policy: &Policy,
) -> Result<Option<Request>> {
    if container.is_sandbox() {
        return Ok(None);
    }
    let make = super::of(vendor);
    if reading == Reading::Nodes {
        let selection = Selection::read(DeviceList::NONE, DEVICE_FLAG, &container.env)?;
        return make.request_for(container, selection, reading, policy).map(Some);
    }
    if reading != Reading::Cdi {
        return make.read(container, reading, policy);
    }
    let selection = Selection::read(DeviceList::NONE, "the CDI spec", &container.env)?;
    let mut request = make.request_for(container, selection, reading, policy)?;
    // The spec has the channels among its nodes.
    request.nvidia.imex_channels.clear();
    request.nodes = container.nodes_on_host().map(Into::into).collect();
    Ok(Some(request))
}
