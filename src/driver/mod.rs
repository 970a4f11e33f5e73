//! Finding the driver: its GPUs, files and device nodes. Only this module knows NVML.

mod cache;
pub mod cuda;
mod files;
mod libraries;
pub mod listing;
mod missing;
pub mod module;
pub mod nodes;
mod nvml;
mod search;
pub mod table;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use files::{DriverFile, Kind};
pub use libraries::{Library, Mismatch};

use crate::config::Config;
use crate::gpu::{Device, Gpu, MissingGpu};
use crate::version::Version;
use search::Search;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Host {
    /// The version of the loaded kernel module, and so of every library here.
    pub driver: Version,
    /// The newest CUDA that the driver supports.
    pub cuda: Option<Version>,
    pub root: PathBuf,
    pub gpus: Vec<Gpu>,
    pub missing: Vec<MissingGpu>,
    pub libraries: Vec<Library>,
    pub files: Vec<DriverFile>,
}

/// When an earlier answer of NVML will not do, though nothing that we can see has changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Refresh {
    /// The shim has checked the cache a moment ago, so not even that is looked for.
    JustChecked,
    Never,
    /// For a collector that asks every few seconds. Without persistence mode each question would
    /// start the GPUs and stop them again.
    UnlessItStartsGpus,
    /// The request covers whatever MIG devices there are.
    IfMigIsOn,
    /// The request names MIG devices, or a person wants to know.
    Always,
}

impl Host {
    pub fn load(config: &Config, refresh: Refresh) -> Result<Self> {
        let driver = module::version(config)?;
        cache::get_or_discover(config, refresh, &driver, |search, waited| {
            Self::discover(config, &driver, search, waited)
        })
    }

    fn discover(
        config: &Config,
        driver: &Version,
        search: &Search,
        waited: Duration,
    ) -> Result<Self> {
        module::refuse_other_platforms()?;
        let mut libraries = libraries::find(search, driver, table::companions())?;
        let mut files = files::find(search, driver, &libraries, table::file_patterns())?;
        for path in &config.files.add {
            files::add(search, path, &mut libraries, &mut files).with_context(|| {
                format!("cannot add {} (`add` in rungpu's config)", path.display())
            })?;
        }
        let begun = Instant::now();
        let report = nvml::ask(&libraries, config.nvml_timeout, waited)?;
        let mut others = listing::bus_ids();
        others.retain(|other| report.gpus.iter().flatten().all(|gpu| gpu.bus_id != *other));
        let left = config.nvml_timeout.saturating_sub(waited + begun.elapsed());
        let (gpus, missing) = missing::reconcile(report.gpus, listing::describe(&others, left));
        Ok(Self {
            driver: driver.clone(),
            cuda: report.cuda,
            root: config.driver_root.clone(),
            gpus,
            missing,
            libraries,
            files,
        })
    }

    /// What the driver last said in this boot, however stale. It is only for showing.
    pub fn last_known() -> Self {
        let mut host = cache::last_known().unwrap_or_default();
        host.gpus.iter_mut().for_each(|gpu| gpu.pids.clear());
        host
    }

    /// For whoever asks for all GPUs, and gets fewer than the host has.
    pub fn warn_of_missing(&self) {
        for gpu in &self.missing {
            log::warn!("leaving out GPU {}, which is {}: {}", gpu.index, gpu.state(), gpu.reason());
        }
    }

    pub fn lost(&self) -> impl Iterator<Item = &MissingGpu> {
        self.missing.iter().filter(|gpu| gpu.is_lost())
    }

    /// Every GPU, each followed by its MIG devices.
    pub fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.gpus.iter().flat_map(|gpu| [gpu.whole()].into_iter().chain(gpu.slices()))
    }
}
