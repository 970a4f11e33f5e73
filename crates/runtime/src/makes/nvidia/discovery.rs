//! From the driver that the host has to a [`Host`].

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rungpu_linux::{pci, user};

use super::search::Search;
use super::source::Source;
use super::{cache, files, jetson, libraries, listing, missing, module, nvml, table, wsl};
use crate::config::{Config, Platform};
use crate::driver::{Host, Refresh};
use crate::gpu::Vendor;
use crate::version::Version;

const PCI_VENDOR_ID: &str = "0x10de";

/// When discovery stops waiting for the driver.
#[derive(Clone, Copy)]
pub struct Deadline {
    /// The whole time that the config allows.
    pub limit: Duration,
    /// The part of it that had gone by at `since`.
    spent: Duration,
    since: Instant,
}

impl Deadline {
    pub fn left(self) -> Duration {
        self.limit.saturating_sub(self.spent + self.since.elapsed())
    }
}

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
        let deadline = Deadline { limit: config.nvml_timeout, spent, since: Instant::now() };
        match &source {
            Source::Module(driver) => of_module(config, driver, search, deadline),
            Source::Wsl => wsl::discover(config, search, deadline),
            Source::Jetson => jetson::discover(config, search, deadline),
        }
    })
}

pub fn of_module(
    config: &Config,
    driver: &Version,
    search: &Search,
    deadline: Deadline,
) -> Result<Host> {
    let mut libraries = libraries::find(search, driver, table::companions())?;
    let mut files = files::find(search, driver, &libraries, table::file_patterns());
    files::add_configured(config, search, &mut libraries, &mut files)?;
    let report = nvml::ask(&libraries, nvml::describe, deadline)?;
    let mut others = listing::bus_ids();
    // NVML passes over a GPU whose node it cannot make, which would look like a lost one.
    let lacks_nodes = user::is_rootless() && !Path::new("/dev/nvidiactl").exists();
    ensure!(
        !lacks_nodes || others.is_empty() || !report.gpus.is_empty(),
        "the device node /dev/nvidiactl is missing, and only root can make it; run `nvidia-modprobe \
         -c 255` on the host, or `rungpuctl warm` as root"
    );
    others.retain(|other| report.gpus.iter().flatten().all(|gpu| gpu.bus_id != Some(*other)));
    let others = listing::describe(&others, deadline.left());
    let (gpus, missing) = missing::reconcile(report.gpus, others);
    Ok(Host {
        cuda: report.cuda,
        can_cap_memory: report.can_cap_memory,
        root: config.driver_root.clone(),
        gpus,
        missing,
        libraries,
        files,
        ..Host::new(Vendor::Nvidia, driver.clone())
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
