//! The devices that a count, or a joined lease, may give.

use anyhow::{Result, bail, ensure};

use super::requirements::{check, facts};
use super::{by_uuids, covers, named, without_missing};
use crate::config::Config;
use crate::driver::Host;
use crate::gpu::Device;
use crate::request::{DeviceList, OnUnmet, Request, Selection, Selector};

/// Those that the list admits, that are in the pool, and that meet the conditions.
pub fn candidates<'a>(
    selection: &Selection,
    request: &Request,
    count: usize,
    settings: &Config,
    host: &'a Host,
) -> Result<Vec<Device<'a>>> {
    let matching = selection.matching.as_ref();
    let admitted = named(&without_missing(&selection.devices, host), selection.origin, host)?;
    // CUDA cannot use a GPU whole while MIG is on.
    let parts = |device: Device<'a>| match (device.mig, &device.gpu.migs) {
        (None, Some(_)) => device.gpu.slices().collect(),
        _ => vec![device],
    };
    let mut found: Vec<Device> = admitted.into_iter().flat_map(parts).collect();
    found = host.devices().filter(|device| found.contains(device)).collect();
    let mut limits =
        Vec::from_iter((selection.devices != DeviceList::All).then_some(selection.origin));
    let mut narrow = |limit, found: &mut Vec<Device>, keep: &dyn Fn(&Device) -> bool| {
        let before = found.len();
        found.retain(keep);
        limits.extend((found.len() < before).then_some(limit));
    };

    // A share of a GPU that is named is no count.
    if selection.count.is_some() || selection.devices == DeviceList::All {
        let pool = if has_pool(settings) {
            "the pool in rungpu's config"
        } else {
            "the rule that a count takes a processor's graphics only if the pool names them"
        };
        narrow(pool, &mut found, &|device| is_in_pool(settings, device));
    }
    narrow("the size of the share", &mut found, &|device| {
        selection.memory.is_none_or(|share| device.memory().is_some_and(|it| share.fits_in(it)))
    });
    // Nobody who asks for a GPU expects a seventh of one, unless there are no others.
    let asks_for_mig = selection.devices.names_mig() || matching.is_some_and(|m| m.names_profile());
    if !asks_for_mig && found.iter().any(|device| device.mig.is_none()) {
        let rule = "the rule that a count takes MIG devices only if it names a profile";
        narrow(rule, &mut found, &|device| device.mig.is_none());
    }
    if let Some(matching) = matching {
        narrow(&matching.origin, &mut found, &|device| matching.holds(&facts(host, Some(*device))));
    }
    let meets = |device: &Device| check(&request.nvidia.requirements, host, &[*device]);
    let fit = found.iter().filter(|device| meets(device).is_ok()).count();
    if request.nvidia.on_unmet == OnUnmet::Refuse || fit >= count {
        found.first().filter(|_| fit == 0).map(meets).transpose()?;
        narrow("NVIDIA_REQUIRE_*", &mut found, &|device| meets(device).is_ok());
    }
    if found.len() < count {
        let plural = if count == 1 { "" } else { "s" };
        let lost = host.lost().count();
        let forbidden = host.missing.len() - lost;
        let mut missing = String::new();
        for (number, state) in [(lost, "lost"), (forbidden, "forbidden")] {
            if number > 0 {
                missing += &format!(", and {number} {state}");
            }
        }
        let limits = match limits.join(" and ").as_str() {
            "" => String::new(),
            limits => format!(" left after applying {limits}"),
        };
        bail!(
            "{count} GPU{plural} requested, but this host has {}{limits}{missing} (see `rungpuctl \
             list`)",
            found.len()
        );
    }
    Ok(found)
}

pub fn is_in_pool(config: &Config, device: &Device) -> bool {
    if has_pool(config) {
        config.allocator.pools().all(|pool| covers(pool, device))
    } else {
        !device.gpu.is_beside_a_card
    }
}

fn has_pool(config: &Config) -> bool {
    config.allocator.pools().any(|pool| *pool != DeviceList::All)
}

/// The devices of a `rungpuctl run` that a container can get: all, or those that its list names.
pub fn within_lease<'a>(
    selection: &Selection,
    request: &Request,
    uuids: &[String],
    host: &'a Host,
) -> Result<Vec<Device<'a>>> {
    let leased = by_uuids(uuids, host)?;
    let devices = match &selection.devices {
        DeviceList::All => leased.clone(),
        DeviceList::These(list) if counts_from_zero(list, leased.len()) => leased.clone(),
        list => named(list, selection.origin, host)?,
    };
    // Under CDI, `all` arrives as a list of every GPU.
    let is_choice = request.has_nodes() && leased.iter().all(|device| devices.contains(device));
    let devices = if is_choice { leased.clone() } else { devices };
    let fix = match request.given {
        Some(_) => "ask for `all`, with the nodes of all GPUs or of none,",
        None => "ask for `all`",
    };
    ensure!(
        devices.iter().all(|device| leased.contains(device)),
        "{} names {}, but RUNGPU_LEASE holds {}; {fix} to get those",
        selection.origin,
        Device::list(&devices),
        Device::list(&leased)
    );
    if let Some(count) = selection.count.filter(|count| *count > devices.len()) {
        bail!(
            "{count} GPUs requested, but the lease in RUNGPU_LEASE gives this container {}; give \
             `rungpuctl run` a larger count, or drop this container's",
            devices.len()
        );
    }
    Ok(devices)
}

/// Whether it is the list by which a confined job knows all of that many GPUs.
fn counts_from_zero(list: &[Selector], count: usize) -> bool {
    list.len() == count && (0..).zip(list).all(|(index, it)| *it == Selector::Index(index))
}
