//! Doing what the first container after a boot would otherwise wait for.

use anyhow::{Context, Result};
use rungpu_linux::user;
use rungpu_runtime::config::{Config, Loaded};
use rungpu_runtime::driver::Refresh;
use rungpu_runtime::gpu::Vendor;
use rungpu_runtime::plan::Inputs;
use rungpu_runtime::request::{DeviceList, Request};
use rungpu_runtime::share::history;
use rungpu_runtime::share::lease::ledger::{Ledger, restrictions};
use rungpu_runtime::{makes, select};

use crate::fence::{self, Obstacle};
use crate::specs::{self, Shape};

pub fn warm(loaded: &Loaded) -> Result<()> {
    if loaded.error().is_some() && user::is_admin() {
        // A mistake in the config must not leave the fence down after a boot.
        Ledger::set_up().context("cannot set up the ledger")?;
        fence::update(loaded)?;
    }
    let config = loaded.strict()?;
    let mut vendors = makes::served(config).into_iter();
    let prepared = vendors.try_for_each(|vendor| prepare_devices(vendor, config));
    if !user::is_admin() {
        return prepared;
    }
    // A fault of one GPU's must keep the fence neither down nor up.
    let ledger = Ledger::set_up().context("cannot set up the ledger");
    let fenced = fence::update(loaded);
    prepared.and(ledger).and(fenced)?;
    if let Some(obstacle) = Obstacle::here(config).filter(|_| config.allocator.fence) {
        log::warn!("the config has fence = true, which cannot work because {}", obstacle.reason());
    }
    // After a reboot, this closes the jobs that were running before it.
    history::collect_if_root(&Ledger::open()?);
    refresh_cdi_specs(config)
}

/// Fills the cache, and makes every node with its link.
pub fn prepare_devices(vendor: Vendor, config: &Config) -> Result<()> {
    let host = makes::discover(vendor, config, Refresh::Always)?;
    host.warn_of_missing();
    if user::is_admin() {
        restrictions::rename_partitions(&host)?;
    }
    let request = Request::for_host(vendor, config.policy.allow_capabilities);
    let devices = select::named(&DeviceList::All, request.selection.origin, &host)?;
    let inputs = Inputs::new(&request, &host, config, &devices);
    makes::of(vendor).nodes(&inputs, config, false)?.link_for_systemd();
    Ok(())
}

fn refresh_cdi_specs(config: &Config) -> Result<()> {
    let dirs = &config.policy.cdi_spec_dirs;
    let kept = specs::kept_by_us(dirs);
    for vendor in makes::served(config) {
        let own = kept.iter().filter(|(_, its)| *its == vendor).map(|(path, _)| path.clone());
        let mut paths = Vec::from_iter(own);
        if vendor == Vendor::Nvidia {
            paths.extend(specs::nvidia::in_toolkits_place(dirs)?);
        }
        if paths.is_empty() {
            continue;
        }
        let spec = specs::generate(config, &Shape::usual(vendor))?;
        for path in paths {
            specs::ensure_no_clash(&spec, &path, dirs)?;
            specs::save(&spec, &path)?;
        }
    }
    Ok(())
}
