//! From the driver that the host has to a [`Host`].

use std::path::Path;

use anyhow::Result;
use rungpu_linux::pci;

use super::deadline::Deadline;
use super::search::Search;
use super::source::Source;
use super::{cache, files, jetson, libraries, module, ordinary, table, wsl};
use crate::config::{Config, Platform};
use crate::driver::{Host, Refresh};

const PCI_VENDOR_ID: &str = "0x10de";

/// Whether the host has the driver in any of its kinds, or a card that lacks it.
pub fn is_present(config: &Config) -> bool {
    let traces = [module::PROC, wsl::NODE, jetson::RELEASE];
    config.platform != Platform::Auto
        || traces.iter().any(|path| Path::new(path).exists())
        || pci::has_card_of(PCI_VENDOR_ID)
}

pub fn discover(config: &Config, refresh: Refresh) -> Result<Host> {
    let source = Source::detect(config)?;
    cache::get_or_discover(config, refresh, &source, |search, spent| {
        let deadline = Deadline::new(config.nvml_timeout, spent);
        match &source {
            Source::Module(driver) => ordinary::discover(config, driver, search, deadline),
            Source::Wsl => wsl::discover(config, search, deadline),
            Source::Jetson => jetson::discover(config, search, deadline),
        }
    })
}

/// How many of the driver's programs and data files this config finds. It starts and loads nothing.
pub fn count_files(config: &Config) -> Result<usize> {
    // The other kinds of driver say themselves where their files are.
    let Source::Module(driver) = Source::detect(&config.without_loading())? else { return Ok(0) };
    let search = Search::new(config)?;
    let libraries = libraries::find(&search, &driver, table::companions())?;
    Ok(files::find(&search, &driver, &libraries, table::file_patterns()).len())
}
